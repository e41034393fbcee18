"""The ETL on simulated logs of MIND-large's size and of a tenth of it, with the same articles.

python benchmarks/etl_scale.py mind|events FOLDER
"""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from bigfair.core.console import print_table
from bigfair.store import Dataset
from bigfair.tests.tools.measure import HEADER, Cost, measure

BIGFAIR = [sys.executable, "-m", "bigfair.cli"]
ARTICLES = 161_013


def simulate(logs: Path, users: int, *flags: object) -> Path:
    measure(*BIGFAIR, "simulate", "--out", logs, "--users", users, *flags)
    return logs


def etl(label: str, out: Path, *arguments: object, anew: bool = True) -> list[str]:
    if anew:
        shutil.rmtree(out, ignore_errors=True)
    cost = measure(*BIGFAIR, "etl", *arguments, "--out", out)
    return row(label, out, cost)


def row(label: str, dataset: Path, cost: Cost) -> list[str]:
    impressions = sum(part.impressions.rows for part in Dataset.open(dataset).manifest.parts)
    return [label, f"{impressions:,}", *cost.cells()]


def mind(folder: Path) -> Iterator[list[str]]:
    for users in (100_000, 1_000_000):
        logs = simulate(folder / f"mind-logs-{users}", users, "--articles", ARTICLES)
        out = folder / f"mind-{users}"
        yield etl("etl mind", out, "mind", "--train", logs / "train", "--test", logs / "dev")
    baseline = Path(__file__).with_name("pandas_etl.py")
    yield row("plain pandas", out, measure(sys.executable, baseline, logs, folder / "pandas"))


def events(folder: Path) -> Iterator[list[str]]:
    def command(users: int, articles: int) -> list[object]:
        flags = ["--format", "events", "--days", 31, "--articles", articles]
        logs = simulate(folder / f"event-logs-{users}", users, *flags)
        tables = ["--events", logs / "events", "--news", logs / "news.parquet"]
        return ["events", *tables, "--since", "2019-11-09"]

    out = folder / "events"
    yield etl("start-up: next to no data", out, *command(100, 500))
    yield etl("31 days", out, *command(22_500, ARTICLES))
    yield etl("31 days", out, *(large := command(225_000, ARTICLES)))
    yield etl("30 days", out, *large, "--until", "2019-12-09")
    yield etl("and one more day", out, *large, anew=False)


if __name__ == "__main__":
    rows = list({"mind": mind, "events": events}[sys.argv[1]](Path(sys.argv[2])))
    print_table("ETL on simulated logs", ["Job", "Impressions", *HEADER], rows)
