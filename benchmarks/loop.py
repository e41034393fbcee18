"""Ten days of simulated readers, on bigfair and on its rivals. Each site learns only from its own lists.

python benchmarks/loop.py FOLDER [--world NAME...] [--seed N...] [--site NAME...] [--titles news.tsv]

`starter` serves the starter model throughout, in this process. `nights` adds a real night after each
day, with default settings. `service` does that through `bigfair serve`, with two workers and a
kill -9. `--titles` takes the titles and categories of the 16 largest subcategories of MIND's file.
"""

import argparse
import csv
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bigfair import Recommender, api
from bigfair.core.console import print_table
from bigfair.core.errors import BigfairError
from bigfair.jobs.simulator.live import HABITS, PLACES, Readers, ServiceSite, Visit
from bigfair.jobs.simulator.world import DAY, PAST_DAYS, START, World
from bigfair.store.model import ModelFolder
from bigfair.tests.tools.live_service import Service, eventually
from rivals import BestPossible, MostRead, Newest, Rates

COLD = 5
RIVALS = {"newest": Newest, "most read": MostRead, "rates": Rates, "best possible": BestPossible}
NIGHT = 'events = "{0}/log/events"\nnews = "{0}/log/news"\nstore = "{0}/store"\nkeep_nights = 2\n'


def news_of(world: World, articles) -> pa.Table:
    return pa.table(
        {
            "news_id": [f"N{each + 1}" for each in articles],
            "title": [world.titles[each] for each in articles],
            "category": [world.categories[each] for each in articles],
            "published": pa.array(world.published[articles], pa.timestamp("s", "UTC")),
        }
    )


class InProcess:
    """A `Recommender` that remembers histories and writes a log, as the service does."""

    def __init__(self, folder: Path, readers: Readers) -> None:
        self._folder, self._readers, self._events = folder, readers, []
        self._recommender = Recommender.load(folder / "store/production")

    def publish(self, articles) -> None:
        news = news_of(self._readers.world, articles).to_pydict()
        ids = news["news_id"]
        titles, categories, dates = (
            dict(zip(ids, news[name], strict=True)) for name in ("title", "category", "published")
        )
        self._recommender.add_news(titles, categories, published=dates)

    def interests_of(self, reader: int) -> list[str]:
        return []

    def front_page(self, reader: int, time: int, beside: list[int]) -> list[int]:
        self._ranking = self._recommender.recommend(
            [f"N{each + 1}" for each in self._readers.clicks.get(reader, [])],
            user_id=f"U{reader + 1}",
            time=time,
            interests=self.interests_of(reader),
            top=PLACES - len(beside),
            exclude=[f"N{each + 1}" for each in beside],
        )
        return [int(each.news_id[1:]) - 1 for each in self._ranking]

    def hear(self, reader: int, time: int, shown, clicked) -> None:
        ids = {each.news_id: self._ranking.request_id for each in self._ranking}
        events = [
            {"user_id": f"U{reader + 1}", "time": time, "news_id": f"N{each + 1}", "clicked": was}
            | {"position": place, "impression_id": ids.get(f"N{each + 1}", f"E{reader}-{time}")}
            for place, (each, was) in enumerate(zip(shown, clicked.tolist(), strict=True), 1)
        ]
        self._recommender.observe(events)
        self._events += events

    def end_day(self) -> None:
        world, day = self._readers.world, self._readers.day
        news = news_of(world, np.flatnonzero(world.published < START + day * DAY))
        known = pq.read_table(self._folder / "log/news")["news_id"] if day > 1 else pa.array([""])
        news = news.filter(~np.isin(news["news_id"], known))
        for name, table in {"events": pa.Table.from_pylist(self._events), "news": news}.items():
            (self._folder / "log" / name).mkdir(parents=True, exist_ok=True)
            pq.write_table(table, self._folder / "log" / name / f"{day}.parquet")
        self._events = []

    def follow(self, model: ModelFolder) -> None:
        if model.record.identity != (earlier := self._recommender).record.identity:
            self._recommender = Recommender(model)
            self._recommender.use_observations(earlier.counter.observed)


class OverHttp(ServiceSite):
    def __init__(self, folder: Path, readers: Readers, cleanup: ExitStack) -> None:
        options = "--remember", "--log", folder / "log", "--workers", 2
        self._service = cleanup.enter_context(Service(folder / "store/production", *options))
        self._folder, self._readers, self._views, self._lists = folder, readers, 0, 0
        super().__init__(self._service.ready().url, readers.world)

    def hear(self, reader: int, time: int, shown, clicked) -> None:
        super().hear(reader, time, shown, clicked)
        self._views, self._lists = self._views + len(shown), self._lists + 1
        if self._lists == 3 * self._readers.world.users:  # in the middle of the run
            self._service.kill()
            self._url = self._service.start().ready().url

    def end_day(self) -> None:
        def logged() -> int:
            files = self._folder.glob("log/events/*/*.parquet")
            return sum(pq.read_metadata(file).num_rows for file in files)

        eventually(lambda: logged() == self._views, 400)

    def follow(self, model: ModelFolder) -> None:
        eventually(lambda: all(self._service.model() == model.record.identity for _ in range(20)))


def run_night(folder: Path, day: date) -> None:
    """A night that is held back leaves production as it is."""
    file = folder / f"night-{day}.txt"
    with file.open("w", buffering=1) as told, redirect_stdout(told), redirect_stderr(told):
        try:
            api.nightly(folder / "night.toml", day=day)
        except BigfairError as error:
            print(error)


def on_bigfair(way: str, folder: Path, readers: Readers) -> list[list[Visit]]:
    world, production, days = readers.world, folder / "store/production", []
    pq.write_table(news_of(world, np.flatnonzero(world.published < START)), folder / "news.parquet")
    (folder / "night.toml").write_text(NIGHT.format(folder))
    api.promote(api.export(news=folder / "news.parquet", out=folder / "starter"), to=production)
    with ExitStack() as cleanup:
        site = (
            OverHttp(folder, readers, cleanup) if way == "service" else InProcess(folder, readers)
        )
        while len(days := [*days, readers.play_day(site)]) < world.days:
            if way == "starter":
                continue
            site.end_day()
            tomorrow = datetime.fromtimestamp(START + readers.day * DAY, UTC).date()
            run_night(folder, tomorrow)
            site.follow(model := ModelFolder.open(production))
            print(f"{folder.name}: {tomorrow} is served by {model.location.name}", flush=True)
    return days


def with_real_titles(world: World, file: Path, seed: int) -> None:
    titles = defaultdict(list)
    with file.open(newline="") as lines:
        for _, category, subcategory, title, *_ in csv.reader(
            lines, "excel-tab", quoting=csv.QUOTE_NONE
        ):
            titles[category, subcategory].append(title)
    largest = sorted(titles, key=lambda topic: -len(titles[topic]))[: world.topics.max() + 1]
    drawn = [iter(np.random.default_rng(seed).permutation(titles[each])) for each in largest]
    world.titles = [str(next(drawn[topic])) for topic in world.topics]
    world.categories = [largest[topic][0] for topic in world.topics]


def figures(days: list[list[Visit]]) -> list[str]:
    visits = [visit for day in days for visit in day]
    cold, heavy = ([v.clicks for v in visits if (v.earlier_clicks <= COLD) == c] for c in (1, 0))
    shown = Counter(article for visit in days[-1] for article in visit.shown)
    return [
        f"{sum(cold) + sum(heavy):,}",
        *(f"{np.mean(each or [0]):.3f}" for each in (cold, heavy)),
        f"{sum(count for _, count in shown.most_common(10)) / shown.total():.0%}",
        " ".join(f"{np.mean([visit.clicks for visit in day]):.2f}" for day in days),
    ]


def main(folder: Path, worlds, seeds, sites, titles: Path | None, users: int, days: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    header = ["Site", "Clicks", "Cold", "Heavy", "Top ten's share", "For each list, by day"]
    for name, seed in ((name, seed) for seed in seeds for name in worlds):
        world = World(users, HABITS[name].articles_a_day * (PAST_DAYS + days), days, seed)
        if titles:
            with_real_titles(world, titles, seed)
        rows = []
        for way in sites:
            readers = Readers(world, seed, habits=HABITS[name])
            if way in RIVALS:
                site = RIVALS[way](readers)
                played = [readers.play_day(site) for _ in range(days)]
            else:
                own = tempfile.mkdtemp(prefix=f"{name}-{seed}-{way}-", dir=folder)
                played = on_bigfair(way, Path(own), readers)
            rows.append([way, *figures(played)])
        print_table(f"The {name} world, seed {seed} (simulated)", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=lambda text: Path(text).absolute())
    add("--world", dest="worlds", nargs="+", choices=HABITS, default=list(HABITS))
    add("--seed", dest="seeds", nargs="+", type=int, default=[0])
    everyone = [*RIVALS, "starter", "nights"]
    add("--site", dest="sites", nargs="+", choices=[*everyone, "service"], default=everyone)
    add("--titles", type=Path)
    add("--users", type=int, default=1_500)
    add("--days", type=int, default=10)
    main(**vars(parser.parse_args()))
