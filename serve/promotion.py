"""`promote`: put a model in production once it has loaded and answered, for all or some, or go back."""

import numpy as np

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError, unreadable
from bigfair.recommend.recommender import Recommender
from bigfair.recommend.replay import require_no_worse
from bigfair.store import Dataset
from bigfair.store.location import Location, Place
from bigfair.store.model import NEWS_FILE, ModelFolder
from bigfair.store.production import CANDIDATE, CONTROL, Production, changing_production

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
    """Refuse another export's news table. Older ones have no stamp, so encode some titles again."""
    catalogue = recommender.catalogue
    rows = np.flatnonzero(catalogue.has_article)[:_TRIED_TITLES]
    if recommender.encoders.reads_abstracts or not len(rows):
        return
    columns = catalogue.columns
    texts = columns.titles[rows].tolist(), columns.categories[rows].tolist(), [None] * len(rows)
    ours = recommender.encoders.news(*texts).numpy()
    if np.linalg.norm(ours - columns.vectors[rows]) > _ROUNDING * np.linalg.norm(ours):
        raise unreadable(folder.location / NEWS_FILE, "it belongs to another export")


def promote(
    model: ModelFolder, folder: Location, share: float | None, dataset: Place | None
) -> None:
    """With a share, it becomes the candidate of an experiment."""
    test_days = Dataset.open(dataset) if dataset else None
    has_control = Production.read(folder).model  # before the claim, which would make the folder
    if share and not has_control:
        raise InputError(
            f"{folder} has no model in production, which an experiment needs as its control.\n"
            "Promote one without --share first."
        )
    _require_own_vectors(model, load_and_try(model))
    if test_days and has_control:
        require_no_worse(Recommender(model), Recommender(ModelFolder.open(folder)), test_days)
    if share:
        _begin_experiment(model, folder, share)
    else:
        with changing_production(folder) as production:
            if (tested := production.experiment) and tested.candidate == model.location.resolved():
                tested.require_tested(CANDIDATE, model.record.first_identity)
            production.promote(model.location)


def _begin_experiment(model: ModelFolder, folder: Location, share: float) -> None:
    with changing_production(folder) as production:
        earlier = production.experiment
        arms = {CONTROL: ModelFolder.open(folder), CANDIDATE: model}
        identities = {arm: each.record.first_identity for arm, each in arms.items()}
        experiment = production.begin_experiment(model.location, share, identities)
    if earlier and earlier != experiment:
        warn(f"this ends experiment {earlier.id}. Readers are drawn anew, and its count restarts.")
    if experiment.candidate == production.model:
        warn(f"{model.location} is the control too, so both arms get the same model.")
    note(f"Experiment {experiment.id} runs until the next `promote` without --share.")


def go_back(folder: Location) -> Location:
    """Returns the model that is in production afterwards."""
    with changing_production(folder) as production:
        if not (model := production.go_back()):
            raise InputError(f"{folder} has no earlier model to go back to.")
        load_and_try(ModelFolder.open(model))
        return model
