"""`promote`: put a model in production once it has loaded and answered, or go back one."""

import numpy as np

from bigfair.core.errors import InputError, unreadable
from bigfair.serve.ranking.recommender import Recommender
from bigfair.store.location import Location
from bigfair.store.model import NEWS_FILE, ModelFolder
from bigfair.store.production import changing_production

_TRIED_TITLES = 8
_ROUNDING = 0.002


def load_and_try(folder: ModelFolder) -> Recommender:
    recommender = Recommender(folder)
    history = [each.news_id for each in recommender.recommend(top=3)]
    scores = [each.score for each in recommender.recommend(history)]
    numbers = scores, recommender.catalogue.columns.vectors, recommender.embed_news(["A trial"])
    if not all(np.isfinite(each).all() for each in numbers):
        raise InputError(f"{folder.location} gives scores that are not finite. Export another run.")
    return recommender


def _require_own_vectors(folder: ModelFolder, recommender: Recommender) -> None:
    """Tables of formats 1 and 2 carry no stamp. But another network's vectors are far from ours."""
    catalogue = recommender.catalogue
    rows = np.flatnonzero(catalogue.has_article)[:_TRIED_TITLES]
    if recommender.encoders.reads_abstracts or not len(rows):
        return
    columns = catalogue.columns
    ours = recommender.embed_news(columns.titles[rows].tolist(), columns.categories[rows].tolist())
    if np.linalg.norm(ours - columns.vectors[rows]) > _ROUNDING * np.linalg.norm(ours):
        raise unreadable(folder.location / NEWS_FILE, "it belongs to another export")


def promote(model: ModelFolder, folder: Location) -> None:
    _require_own_vectors(model, load_and_try(model))
    with changing_production(folder) as production:
        production.promote(model.location)


def go_back(folder: Location) -> Location:
    """The model that is then in production."""
    with changing_production(folder) as production:
        if len(production.models) < 2:
            raise InputError(f"{folder} has no earlier model to go back to.")
        production.go_back()
        load_and_try(ModelFolder.open(production.models[-1]))
        return production.models[-1]
