"""`evaluate` with its report, on simulated scores, against a scikit-learn loop over impressions.

python benchmarks/evaluation.py FOLDER
"""

import sys
import time

import numpy as np
import pyarrow as pa
from sklearn.metrics import roc_auc_score

from bigfair.core.console import print_table
from bigfair.core.ragged import Ragged
from bigfair.store import Dataset, tables
from bigfair.store.dataset import publish
from bigfair.store.location import Location
from bigfair.store.manifest import EPOCH, Manifest, Part
from bigfair.store.run import RUN, Checkpoint, DatasetVersion, Run, RunRecord
from bigfair.store.scores import row_groups
from bigfair.tests.tools.measure import HEADER, measure

IMPRESSIONS, USERS, ARTICLES, CHECKPOINTS, LOOPED = 2_400_000, 700_000, 161_013, 5, 5_000
SEGMENTS = {"device": 3, "paying": 2, "region": 20}  # with how many values each has
IMPRESSIONS_PER_FILE = 50_000


def simulated(first: int) -> pa.Table:
    """One file of impressions, with MIND's lengths: about 37 candidates and 1.5 clicks."""
    rng, rows = np.random.default_rng(first), np.arange(first, first + IMPRESSIONS_PER_FILE)
    users = rows * USERS // IMPRESSIONS
    sizes = rng.lognormal(np.log(26), 0.9, len(rows)).clip(2, 300).astype(int)
    candidates = Ragged(rng.integers(ARTICLES, size=sizes.sum()), sizes)
    clicked = (candidates.places == 0) | (rng.random(sizes.sum()) < 0.5 / 37)
    past = rng.lognormal(np.log(22), 1.03, USERS).astype(int).clip(max=50)[users]
    columns = {
        "impression_id": rows,
        "user_id": users,
        "time": rows * 10**5,
        "history": Ragged(rng.integers(ARTICLES, size=past.sum()), past).to_arrow(),
        "history_length": past,
        "cold": past <= 5,
        "candidates": candidates.to_arrow(),
        "labels": Ragged(clicked.astype(np.int8), sizes).to_arrow(),
        "source_row": rows,
    }
    return pa.table(columns).cast(tables.IMPRESSIONS)


def with_scores(impressions: pa.Table, step: int) -> pa.Table:
    labels = Ragged.from_arrow(impressions["labels"])
    rng = np.random.default_rng([impressions["source_row"][0].as_py(), step])
    scores = Ragged(rng.normal(0.1 * step * labels.values).astype(np.float32), labels.lengths)
    return impressions.select(tables.SCORE_KEYS).append_column("scores", scores.to_arrow())


def stand_in_dataset(folder: Location, impressions: int) -> Dataset:
    """A test split with its segments, articles with no titles, and nothing else."""
    counts = dict.fromkeys(
        ["clicks", "cold_impressions", "anonymous_impressions", "history_clicks"], 0
    )
    parts = []
    for first in range(0, impressions, IMPRESSIONS_PER_FILE):
        shown = simulated(first)
        users = shown["user_id"].cast(pa.int64()).to_numpy()
        values = pa.table({name: (users % n).astype(str) for name, n in SEGMENTS.items()})
        files = {
            "impressions": tables.write_table(folder, "impressions", shown),
            "segments": tables.write_table(folder, "segments", values),
        }
        parts.append(Part(day=EPOCH, split="test", samples=None, labelled=1, **files, **counts))
    news = pa.table(dict.fromkeys(["news_index", "news_id"], np.arange(ARTICLES)))
    manifest = Manifest(
        version=1,
        settings={},
        cold_threshold=5,
        articles=0,
        news=[tables.write_table(folder, "news", tables.conformed(news, tables.NEWS))],
        token_tables=[],
        parts=parts,
        users={},
        rejected={},
        rejected_files=[],
        noted={},
        segments=list(SEGMENTS),
    )
    return publish(folder, manifest)


def stand_in_run(folder: Location, dataset: Dataset) -> Run:
    unknown = {"settings": {}, "architecture": {}, "versions": {}, "tokenizer_fingerprint": ""}
    return Run(folder, RunRecord(dataset=DatasetVersion.of(dataset), **unknown))


def scored_run(folder: Location) -> Run:
    if RUN.is_one(folder / "run"):
        return Run.open(folder / "run")
    dataset, steps = stand_in_dataset(folder / "dataset", IMPRESSIONS), range(1, CHECKPOINTS + 1)
    run = stand_in_run(folder / "run", dataset)
    groups = row_groups(dataset.location, dataset.parts("test"))
    for step in steps:
        table = run.scores(dataset.identity("test"), step)
        files = [table.add(with_scores(group.read(tables.SCORE_KEYS), step)) for group in groups]
        table.complete(files, IMPRESSIONS)
    checkpoints = [Checkpoint(step=step, overall=None, heavy=None, cold=None) for step in steps]
    run.update(checkpoints=checkpoints, status="finished")
    return run


def looped_metrics(labels: np.ndarray, scores: np.ndarray) -> list[float]:
    """The official scorer's way: scikit-learn for AUC, and a sort for the others."""
    ranked, ranks = labels[np.argsort(-scores)], np.arange(1, len(labels) + 1)
    gains, best = (each / np.log2(ranks + 1) for each in (ranked, np.sort(labels)[::-1]))
    ndcgs = [gains[:k].sum() / best[:k].sum() for k in (5, 10)]
    return [roc_auc_score(labels, scores), (ranked / ranks).sum() / labels.sum(), *ndcgs]


def main(folder: Location) -> None:
    run = scored_run(folder)
    flags = ["--out", folder / "report", *(f"--by={name}" for name in SEGMENTS)]
    cost = measure(sys.executable, "-m", "bigfair.cli", "evaluate", run.location, *flags)
    some = with_scores(simulated(0), 1).slice(0, LOOPED).to_pandas()
    started = time.perf_counter()
    for labels, scores in zip(some.labels, some.scores, strict=True):
        if not labels.all():
            looped_metrics(labels, scores)
    loop, ours = (time.perf_counter() - started) / LOOPED, cost.seconds / IMPRESSIONS / CHECKPOINTS
    print_table(
        f"{IMPRESSIONS:,} impressions × {CHECKPOINTS} checkpoints, with start-up, three segments and report",
        [*HEADER, "µs an impression", "The loop's", "Times as fast"],
        [[*cost.cells(), f"{1e6 * ours:.1f}", f"{1e6 * loop:.0f}", f"{loop / ours:.0f}"]],
    )


if __name__ == "__main__":
    main(Location.of(sys.argv[1]))
