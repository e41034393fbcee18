"""Two experiments on simulated readers, through a real service, each judged daily until it decides.

python benchmarks/live_experiment.py FOLDER [READERS]

In one, a model that is trained on the site's past meets a starter model. In the other, each
of the two has one weight changed: the starter ignores histories, and the trained model trusts a
thin one far too much.
"""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from safetensors.numpy import load, save

from bigfair import api
from bigfair.core.console import print_table
from bigfair.core.errors import GateError
from bigfair.core.hashing import digest_of
from bigfair.jobs.simulator.live import PLACES, Readers, ServiceSite
from bigfair.jobs.simulator.world import DAY, PAST_DAYS, START, TOPICS, World
from bigfair.store.location import Location
from bigfair.store.model import MODEL_FILE, WEIGHTS_FILE, ModelFolder
from bigfair.store.production import changing_production
from bigfair.tests.tools.live_service import Service, eventually

SEED, ARTICLES_A_DAY, DAYS_BEFORE, DAYS = 0, 60, 10, 3
BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
NEWEST = 100
# Added to the log of interest's weight, these multiply 1, log(1 + n) - 3 and 1 / (1 + n) for n clicks.
IGNORING_HISTORIES, OVERTRUSTING_THIN_ONES = (-20, 0, 0), (0, 0, 14)


class EarlierSite:
    """It gives readers a past: five stories that suit them and five new ones, in random order."""

    def __init__(self, readers: Readers) -> None:
        self._readers, self._chance, self.views = readers, np.random.default_rng(SEED), []

    def publish(self, articles) -> None:
        """It looks at the world's dates."""

    def front_page(self, reader: int, time: int, beside) -> list[int]:
        newest = np.flatnonzero(self._readers.world.published <= time)[-NEWEST:]
        best_first = newest[np.argsort(-self._readers.attraction(reader, newest, time))]
        best, rest = np.split(best_first, [PLACES // 2])
        drawn = self._chance.choice(rest, PLACES // 2, replace=False)
        return self._chance.permutation([*best, *drawn]).tolist()

    def hear(self, reader: int, time: int, shown, clicked) -> None:
        shared = {"user_id": f"U{reader + 1}", "impression_id": f"{reader}-{time}", "time": time}
        for article, was in zip(shown, clicked.tolist(), strict=True):
            self.views.append(shared | {"news_id": f"N{article + 1}", "clicked": was})


def starter_and_trained(folder: Path, world: World, views: list[dict]):
    news, events = folder / "news.parquet", folder / "events.parquet"
    if not events.exists():
        categories = [category for category, _ in TOPICS]
        articles = pd.DataFrame(
            {
                "news_id": [f"N{each + 1}" for each in range(len(world.titles))],
                "title": world.titles,
                "category": [categories[topic] for topic in world.topics],
                "published": pd.to_datetime(world.published, unit="s", utc=True),
            }
        )
        folder.mkdir(exist_ok=True)
        articles[world.published < START + DAYS_BEFORE * DAY].to_parquet(news)
        pd.DataFrame(views).to_parquet(events)
    if not (folder / "trained" / MODEL_FILE).exists():
        dataset = api.etl_events(events, news, folder / "dataset", test_days=1, tokenizer=BACKBONE)
        run = api.train(dataset, folder / "run", preset="laptop", ranker=True, epochs=1, seed=SEED)
        api.export(news=news, backbone=BACKBONE, out=folder / "starter")
        api.export(run, folder / "trained")
    return folder / "starter", folder / "trained"


def with_interest_changed(model: Path, change: tuple[int, int, int], out: Path) -> Path:
    shutil.copytree(model, out, dirs_exist_ok=True)
    weights, record = load((model / WEIGHTS_FILE).read_bytes()), ModelFolder.open(model).record
    weights["popularity.by_history"][0] += np.array(change, np.float32)
    (out / WEIGHTS_FILE).write_bytes(content := save(weights))
    source = record.source | {"weights": digest_of(content)}
    digests = record.digests | {WEIGHTS_FILE: digest_of(content)}
    record.model_copy(update={"source": source, "digests": digests}).write(
        Location.of(out / MODEL_FILE)
    )
    return out


def logged(log: Path) -> int:
    return sum(pq.read_metadata(file).num_rows for file in log.glob("events/*/*.parquet"))


def judged(log: Path, report: Path):
    try:
        return api.experiment(log / "events", control="control", out=report).figures
    except GateError as held:
        return held.result.figures


def row_of(result) -> list[str]:
    [arm] = result.arms
    lifts = [
        f"{each.lift:+.0%} ({each.interval[0]:+.0%} to {each.interval[1]:+.0%})"
        if each.interval
        else "-"
        for each in (arm.overall, arm.cold, arm.heavy)
    ]
    return [f"{result.control_arm.users:,} / {arm.users:,}", *lifts, result.decision]


def run_experiment(folder: Path, control: Path, candidate: Path, readers: Readers, views):
    """A row for each day's look."""
    shutil.rmtree(here := folder / f"experiment-{candidate.name}", ignore_errors=True)
    production, log, state = here / "production", here / "log", here / "state.db"
    api.promote(control, to=production)
    api.promote(candidate, to=production, share=0.5)
    with changing_production(Location.of(production)) as record:  # so that the draw is seeded
        record.experiment = replace(record.experiment, id=f"{candidate.name}-{SEED}")
    api.remember(folder / "dataset", state)
    with Service(production, "--state", state, "--remember", "--log", log) as service:
        site = ServiceSite(service.ready().url, readers.world)
        # A starter has no counts of its own, and must not begin blind.
        latest = [each for each in views if each["time"] >= START + (DAYS_BEFORE - 1) * DAY]
        sent = sum(
            service.call("POST", "/events", {"events": latest[first : first + 5_000]})["taken"]
            for first in range(0, len(latest), 5_000)
        )
        for day in range(1, DAYS + 1):
            sent += sum(len(visit.shown) for visit in readers.play_day(site))
            eventually(lambda sent=sent: logged(log) >= sent, 400)
            result = judged(log, here / "report")
            row = [f"{candidate.name} against {control.name}", str(day), *row_of(result)]
            print(*row, sep=" | ", flush=True)
            yield row
            if result.decision != "wait":
                return


def main(folder: Path, users: int = 2_500) -> None:
    days = DAYS_BEFORE + DAYS
    world = World(users, ARTICLES_A_DAY * (PAST_DAYS + days), days, SEED)
    earlier = EarlierSite(readers := Readers(world, SEED))
    for _ in range(DAYS_BEFORE):
        readers.play_day(earlier)
    starter, trained = starter_and_trained(folder, world, earlier.views)
    impersonal = with_interest_changed(starter, IGNORING_HISTORIES, folder / "impersonal")
    overtrusting = with_interest_changed(trained, OVERTRUSTING_THIN_ONES, folder / "overtrusting")
    rows = []
    for control, candidate in ((impersonal, overtrusting), (starter, trained)):
        same_readers = Readers(world, SEED, readers.progress)
        rows += run_experiment(folder, control, candidate, same_readers, earlier.views)
    header = ["Experiment", "Day", "Readers", "All", "Cold", "Heavy", "Decision"]
    print_table("Lift in clicks for each impression", header, rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), *map(int, sys.argv[2:]))
