"""Simulated audits, one for each kind of news that a report has to give."""

import numpy as np
import pandas as pd

from bigfair import api
from bigfair.evaluate.results import HeldOut

ARTICLES = 100


def scores(users=1600, cold=1.0, heavy=1.0, tv=None, crowding=0.0, seed=0):
    """Two impressions of eight articles for each reader. A skill is how far a click's score stands out."""
    impression, place = np.divmod(np.arange(16 * users), 8)
    user = impression // 2
    history = np.where(user % 4 == 0, user % 6, 6 + user % 70)
    device = np.array(["desktop", "mobile", "mobile", "tablet", "tv"])[user % 5]
    news = (
        np.random.default_rng(0).integers(ARTICLES, size=2 * users)[impression] + 37 * place
    ) % ARTICLES
    skill = np.where(history <= 5, cold, heavy)
    if tv is not None:
        skill = np.where(device == "tv", tv, skill)
    noise = np.random.default_rng([seed, 1]).normal(size=len(user))
    return pd.DataFrame(
        {
            "impression_id": impression,
            "user_id": user,
            "news_id": news,
            "title": [f"Story number {each}" for each in news],
            "score": noise + skill * (place == 0) + crowding * (news < 10),
            "clicked": 1 * (place == 0),
            "history_length": history,
            "device": device,
            "country": [f"C{each}" for each in user // 5 % 40],
        }
    )


def audit(folder, new, old=None, **options):
    """Its result, whatever the gates say. The report is in `folder`/report."""
    folder.mkdir(exist_ok=True)
    new.to_parquet(folder / "new.parquet")
    if old is not None:
        old.to_parquet(folder / "production.parquet")
        options["baseline"] = folder / "production.parquet"
    try:
        return api.audit(scores=folder / "new.parquet", **options)
    except api.BigfairError as error:
        if not getattr(error, "result", None):
            raise
        return error.result


def trained(skills, judged, for_cold=None, users=800):
    """As if a run without a ranker had steps 10, 20… with these cold and heavy skills."""
    evaluation = api.audit(scores=[scores(users, *each) for each in skills]).evaluation
    run = evaluation.candidate
    run.name, run.files, run.settings, run.selected_step = "run", [], {"drop_ratio": 0}, judged
    for checkpoint in run.checkpoints:
        checkpoint.step *= 10
    run.best_overall_step, run.best_cold_step = 10 * run.best_overall_step, 10 * run.best_cold_step
    run.held_out = HeldOut(best_overall_step=judged, best_cold_step=for_cold, heavy_loss=0.0123)
    return evaluation


# The new model's scores, the baseline's, and the options.
CASES = {
    "ship": ({}, {"cold": 0.6, "heavy": 0.7}, {"max_auc_drop": 0.005, "by": "device"}),
    "hold": (
        {"cold": 0.3, "heavy": 0.5, "crowding": 5},
        {},
        {
            "max_auc_drop": 0.005,
            "max_segment_drop": 0.01,
            "min_cold_auc": 0.7,
            "by": ["device", "country"],
        },
    ),
    "warned": (
        {"cold": 0.25, "heavy": 0.9, "tv": 0, "crowding": 5},
        {},
        {"min_cold_auc": 0.5, "max_auc_drop": 1, "by": ["device", "country"]},
    ),
    "no gate": ({"cold": 0.6}, None, {}),
    "thin": (
        {"users": 140, "cold": 1.2, "heavy": 1.1},
        {"users": 140},
        {"max_auc_drop": 0.02, "by": "device"},
    ),
}


def audit_of(case, folder, **more):
    new, old, options = CASES[case]
    baseline = None if old is None else scores(**old, seed=1)
    return audit(folder, scores(**new), baseline, **options | more)
