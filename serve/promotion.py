"""`promote`: put a model in production once it has loaded and answered, or go back one."""

import numpy as np

from bigfair.core.errors import InputError
from bigfair.serve.ranking.recommender import Recommender
from bigfair.store.location import Location
from bigfair.store.model import ModelFolder
from bigfair.store.production import changing_promotions


def load_and_try(folder: ModelFolder) -> Recommender:
    recommender = Recommender(folder)
    history = [each.news_id for each in recommender.recommend(top=3)]
    scores = [each.score for each in recommender.recommend(history)]
    numbers = scores, recommender.catalogue.columns.vectors, recommender.embed_news(["A trial"])
    if not all(np.isfinite(each).all() for each in numbers):
        raise InputError(f"{folder.location} gives scores that are not finite. Export another run.")
    return recommender


def promote(model: ModelFolder, production: Location) -> None:
    load_and_try(model)
    with changing_promotions(production) as models:
        if not models or models[-1].resolved() != model.location.resolved():
            models.append(model.location)


def go_back(production: Location) -> Location:
    """The model that is then in production."""
    with changing_promotions(production) as models:
        if len(models) < 2:
            raise InputError(f"{production} has no earlier model to go back to.")
        models.pop()
        load_and_try(ModelFolder.open(models[-1]))
        return models[-1]
