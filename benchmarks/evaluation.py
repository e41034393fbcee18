"""`evaluate` with its report, on simulated scores, against a scikit-learn loop over impressions.

python benchmarks/evaluation.py FOLDER
"""

import sys
import time
from datetime import date

import numpy as np
import pyarrow as pa
from measure import HEADER, measure
from sklearn.metrics import roc_auc_score

from bigfair.core.console import print_table
from bigfair.core.ragged import Ragged
from bigfair.store import Dataset, tables
from bigfair.store.dataset import publish
from bigfair.store.location import Location
from bigfair.store.manifest import Manifest, Part
from bigfair.store.run import Checkpoint, DatasetVersion, Run, RunRecord

IMPRESSIONS, USERS, CHECKPOINTS, LOOPED = 2_400_000, 700_000, 5, 5_000


def simulated(first: int, step: int) -> pa.Table:
    """One file of scores, as `score` writes it: about 37 candidates and 1.5 clicks an impression."""
    rng, rows = (
        np.random.default_rng(first),
        np.arange(first, IMPRESSIONS)[: tables.ROWS_PER_ROW_GROUP],
    )
    users = rows * USERS // IMPRESSIONS
    sizes = rng.lognormal(np.log(26), 0.9, len(rows)).clip(2, 300).astype(int)
    draws = Ragged(rng.random(sizes.sum()), sizes)
    labels = (draws.places == 0) | (draws.values < 0.5 / 37)
    scores = np.random.default_rng([first, step]).normal(0.1 * step * labels).astype(np.float32)
    lists = [Ragged(values, sizes).to_arrow() for values in (labels.astype(np.int8), scores)]
    return pa.table([rows, users, rows, users % 55, *lists], tables.SCORES.names)


def stand_in_dataset(folder: Location, files: list[tables.DataFile]) -> Dataset:
    """A test split, and nothing else."""
    counts = dict.fromkeys(
        ["clicks", "cold_impressions", "anonymous_impressions", "history_clicks"], 0
    )
    parts = [
        Part(day=date.min, split="test", impressions=file, samples=None, labelled=1, **counts)
        for file in files
    ]
    empty = {
        "news": [],
        "token_tables": [],
        "rejected_files": [],
        "users": {},
        "rejected": {},
        "noted": {},
    }
    return publish(
        folder,
        Manifest(version=1, settings={}, cold_threshold=5, articles=0, parts=parts, **empty),
    )


def stand_in_run(folder: Location, dataset: Dataset) -> Run:
    unknown = {"settings": {}, "architecture": {}, "versions": {}, "tokenizer_fingerprint": ""}
    return Run(folder, RunRecord(dataset=DatasetVersion.of(dataset), **unknown))


def scored_run(folder: Location) -> Run:
    unread = tables.DataFile(path="none", rows=IMPRESSIONS, group_rows=1)
    dataset, steps = stand_in_dataset(folder / "dataset", [unread]), range(1, CHECKPOINTS + 1)
    run = stand_in_run(folder / "run", dataset)
    checkpoints = [Checkpoint(step=step, overall=None, heavy=None, cold=None) for step in steps]
    run.update(checkpoints=checkpoints, status="finished")
    for step in run.unscored_steps(dataset.identity("test")):
        table, starts = (
            run.scores(dataset.identity("test"), step),
            range(0, IMPRESSIONS, tables.ROWS_PER_ROW_GROUP),
        )
        table.complete([table.add(simulated(first, step)) for first in starts], IMPRESSIONS)
    return run


def looped_metrics(labels: np.ndarray, scores: np.ndarray) -> list[float]:
    """The official scorer's way: scikit-learn for AUC, and a sort for the others."""
    ranked, ranks = labels[np.argsort(-scores)], np.arange(1, len(labels) + 1)
    gains, best = (each / np.log2(ranks + 1) for each in (ranked, np.sort(labels)[::-1]))
    ndcgs = [gains[:k].sum() / best[:k].sum() for k in (5, 10)]
    return [roc_auc_score(labels, scores), (ranked / ranks).sum() / labels.sum(), *ndcgs]


def main(folder: Location) -> None:
    run = scored_run(folder)
    cost = measure(
        sys.executable, "-m", "bigfair.cli", "evaluate", run.location, "--out", folder / "report"
    )
    some = simulated(0, 1).slice(0, LOOPED).to_pandas()
    started = time.perf_counter()
    for labels, scores in zip(some.labels, some.scores, strict=True):
        if not labels.all():
            looped_metrics(labels, scores)
    loop, ours = (time.perf_counter() - started) / LOOPED, cost.seconds / IMPRESSIONS / CHECKPOINTS
    print_table(
        f"{IMPRESSIONS:,} impressions × {CHECKPOINTS} checkpoints, with start-up, intervals and report",
        [*HEADER, "µs an impression", "The loop's", "Times as fast"],
        [[*cost.cells(), f"{1e6 * ours:.1f}", f"{1e6 * loop:.0f}", f"{loop / ours:.0f}"]],
    )


if __name__ == "__main__":
    main(Location.of(sys.argv[1]))
