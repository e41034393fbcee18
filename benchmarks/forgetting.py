"""`forget` on a simulated store, and on one with ten times the readers.

python benchmarks/forgetting.py FOLDER [READERS]

A store is a dataset of `etl events`, a run with made-up scores, and the events as a service's log.
One reader in a hundred is forgotten, so nearly every file is written again.
"""

import shutil
import sys
import time
from datetime import date
from pathlib import Path
from statistics import median

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bigfair import api
from bigfair.core.console import print_table
from bigfair.store import Dataset, tables
from bigfair.store.location import Location
from bigfair.store.scores import row_groups
from bigfair.store.service import ServiceLog
from evaluation import stand_in_run, with_scores

REPEATS, CHECKPOINTS = 3, 5
PLACES = ("dataset", "run", "log")


def build(folder: Path, readers: int) -> None:
    logs = api.simulate(folder / "logs", users=readers, format="events", days=14)
    store, news = folder / "store", logs / "news.parquet"
    dataset = api.etl_events(
        logs / "events", news, store / "dataset", since="2019-11-09", test_days=7, tokenizer="words"
    )
    run = stand_in_run(Location.of(store / "run"), dataset)
    run.update()
    groups = row_groups(dataset.location, dataset.parts("test"))
    for step in range(1, CHECKPOINTS + 1):
        table = run.scores(dataset.identity("test"), step)
        scored = (with_scores(group.read(tables.SCORE_KEYS), step) for group in groups)
        table.complete([table.add(each) for each in scored], None)
    log = ServiceLog(Location.of(store / "log"))
    for number, file in enumerate(sorted((logs / "events").rglob("*.parquet"))):
        log.add_events(f"{number}-0", date(2019, 11, 9), pq.read_table(file))
    users = pc.unique(dataset.samples().to_table(["user_id"])[0]).drop_null()
    pq.write_table(pa.table({"user_id": users[::100]}), folder / "users.parquet")


def seconds_to_forget(folder: Path) -> list[float]:
    """In each place of a fresh copy."""
    shutil.rmtree(folder / "copy", ignore_errors=True)
    shutil.copytree(folder / "store", folder / "copy")
    seconds = []
    for place in PLACES:
        started = time.perf_counter()
        assert api.forget(folder / "copy" / place, folder / "users.parquet").found
        seconds.append(time.perf_counter() - started)
    return [*seconds, sum(seconds)]


def main(root: Path, readers: int) -> None:
    folders = {size: root / str(size) for size in (readers, 10 * readers)}
    for size, folder in folders.items():
        if not (folder / "users.parquet").exists():
            build(folder, size)
    # In turns, so that a busy machine slows both alike.
    turns = [[seconds_to_forget(folder) for folder in folders.values()] for _ in range(REPEATS)]
    figures = []
    for folder, own in zip(folders.values(), zip(*turns, strict=True), strict=True):
        parts = Dataset.open(folder / "store/dataset").manifest.parts
        impressions = sum(part.impressions.rows for part in parts)
        figures.append([impressions, *map(median, zip(*own, strict=True))])
    rows = [[f"{count:,}", *(f"{each:.2f}" for each in rest)] for count, *rest in figures]
    ratios = [f"× {large / small:.1f}" for small, large in zip(*figures, strict=True)]
    print_table("Seconds to forget", ["Impressions", *PLACES, "all"], [*rows, ratios])


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 2_000)
