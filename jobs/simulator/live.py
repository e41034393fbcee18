"""Simulated readers of a live site, who click by their hidden interests and by position.

The constants were fixed before any recommender was tried on them. None comes from real data.
"""

import json
import os
import urllib.error
import urllib.request
from collections.abc import Sequence
from datetime import UTC, date, datetime
from typing import Any, NamedTuple, Protocol

import numpy as np

from bigfair.core.errors import BigfairError, InputError
from bigfair.core.hashing import uniform
from bigfair.core.ragged import Array
from bigfair.etl.health import SIMULATION_FILE
from bigfair.jobs.simulator.world import (
    DAY,
    MEAN_ARTICLE_LIFE,
    SIMULATION,
    START,
    Simulation,
    World,
    draw_taste,
)
from bigfair.store.documents import Document
from bigfair.store.location import Location

PLACES = 10
SHARE_THERE_AT_FIRST = 1 / 3  # The others arrive evenly over the days.
MEDIAN_VISITS_A_DAY, VISIT_SPREAD = 1.0, 0.8
# After a day with a click, and after a day of visits with none.
CHANCE_TO_LEAVE = {True: 0.03, False: 0.15}


class Habits(NamedTuple):
    """A kind of site. A click's log-odds are eagerness + taste + appeal - age / life."""

    articles_a_day: int
    life: float  # in seconds
    eagerness: float
    weight_of_taste: float
    weight_of_appeal: float
    looks: Array  # the chance, for each place
    scrolls: bool = False  # If so, a reader looks at all places down to some depth.
    editors_places: tuple[int, ...] = ()  # from 0


_DEPTHS = np.arange(PLACES)
GENERAL = Habits(60, MEAN_ARTICLE_LIFE, 1.5, 1.0, 0.5, (1.0 + _DEPTHS) ** -0.7)
HABITS = {
    "general": GENERAL,
    "breaking": Habits(100, DAY / 3, -1.0, 0.5, 1.2, 0.75**_DEPTHS, scrolls=True),
    "edited": Habits(30, 2 * DAY, 1.0, 1.3, 0.8, 0.9**_DEPTHS, True, (0, 2, 4, 6, 8)),
}


class Site(Protocol):
    """Readers and articles are numbers, and times are seconds since 1970."""

    def publish(self, articles: Array) -> None: ...

    def front_page(self, reader: int, time: int, beside: list[int]) -> Sequence[int]:
        """Stories for the places that editors leave. `beside` are theirs."""

    def hear(self, reader: int, time: int, shown: Sequence[int], clicked: Array) -> None:
        """Of the whole page that holds the stories that it gave last."""


class Progress(Document):
    days_played: int = 0
    clicks: dict[int, list[int]] = {}  # by reader
    gone: list[int] = []
    is_within_a_day: bool = False


class Visit(NamedTuple):
    earlier_clicks: int
    shown: Sequence[int]
    clicks: int


class Readers:
    """Every site meets the same visits and the same luck, so two differ only by their lists."""

    def __init__(
        self, world: World, seed: int, progress: Progress | None = None, habits: Habits = GENERAL
    ) -> None:
        rng, progress = np.random.default_rng([seed, 2]), progress or Progress()
        self.world, self.habits, self._seed = world, habits, seed
        self.taste = draw_taste(world.users, rng)
        self._rates = rng.lognormal(np.log(MEDIAN_VISITS_A_DAY), VISIT_SPREAD, world.users)
        is_early = rng.random(world.users) < SHARE_THERE_AT_FIRST
        self._first_days = np.where(is_early, 0, rng.integers(world.days, size=world.users))
        # Editors see an article's appeal with an error as large as appeal's own spread.
        self._judged = (world.appeal + rng.normal(size=len(world.appeal))) / 2
        self.day, self._gone = progress.days_played, set(progress.gone)
        self.clicks = {reader: list(own) for reader, own in progress.clicks.items()}

    @property
    def progress(self) -> Progress:
        return Progress(days_played=self.day, clicks=self.clicks, gone=sorted(self._gone))

    def attraction(self, reader: int, articles: Array, time: int) -> Array:
        """The hidden truth: each one's chance of a click, if the reader looks at it."""
        world, habits = self.world, self.habits
        age = (time - world.published[articles]) / habits.life
        liking = habits.weight_of_taste * self.taste[reader, world.topics[articles]]
        liking += habits.weight_of_appeal * world.appeal[articles]
        is_open = (age >= 0) & ~np.isin(articles, self.clicks.get(reader, []))
        chances: Array = is_open / (1 + np.exp((age - liking - habits.eagerness).clip(max=50)))
        return chances

    def play_day(self, site: Site) -> list[Visit]:
        begin, published = START + self.day * DAY, self.world.published
        site.publish(np.flatnonzero((published >= begin) & (published < begin + DAY)))
        visits, has_clicked = [], dict[int, bool]()
        for time, reader in self._visits(begin):
            shown = self._page(site, reader, time)
            articles, own = np.array(shown, int), self.clicks.setdefault(reader, [])
            looks = self.habits.looks[: len(shown)]
            if self.habits.scrolls:
                looks = looks > uniform(self._seed, reader, time)
            chances = looks * self.attraction(reader, articles, time)
            clicked = uniform(self._seed, reader, time, articles) < chances
            site.hear(reader, time, shown, clicked)
            visits.append(Visit(len(own), shown, int(clicked.sum())))
            own += articles[clicked].tolist()
            has_clicked[reader] = has_clicked.get(reader, False) or bool(clicked.any())
        for reader, was_pleased in has_clicked.items():
            if uniform(self._seed, reader, self.day)[0] < CHANCE_TO_LEAVE[was_pleased]:
                self._gone.add(reader)
        self.day += 1
        return visits

    def _page(self, site: Site, reader: int, time: int) -> list[int]:
        """Editors show everyone the same stories: those that they think best just now."""
        habits, published = self.habits, self.world.published
        merit = habits.weight_of_appeal * self._judged + published / habits.life
        picks = np.argsort(-merit[published <= time])[: len(habits.editors_places)].tolist()
        page = list(site.front_page(reader, time, picks))
        for place, pick in zip(habits.editors_places, picks, strict=True):
            page.insert(place, pick)
        return page

    def _visits(self, begin: int) -> list[tuple[int, int]]:
        rng = np.random.default_rng([self._seed, 3, self.day])
        counts = rng.poisson(self._rates) * (self._first_days <= self.day)
        readers = np.repeat(np.arange(self.world.users), counts)
        times = begin + rng.integers(DAY, size=len(readers))
        visits = sorted(zip(times.tolist(), readers.tolist(), strict=True))
        return [(time, reader) for time, reader in visits if reader not in self._gone]


_NEWS_AT_ONCE = 1_000
_SECONDS_FOR_AN_ANSWER = 120


class ServiceSite:
    def __init__(self, url: str, world: World) -> None:
        if not url.startswith(("http://", "https://")):
            raise InputError("--service takes an address such as http://127.0.0.1:8000.")
        self._url, self._world = url.rstrip("/"), world
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._request_id, self._listed = "", list[int]()

    def require_memory(self) -> None:
        """Without it, every reader would get a newcomer's list."""
        self._call("GET", "/users/U1")

    def publish(self, articles: Array) -> None:
        """At midnight. Each is under embargo until its time."""
        world = self._world
        news = [
            {"news_id": f"N{each + 1}", "title": world.titles[each]}
            | {"category": world.categories[each], "published": int(world.published[each])}
            for each in articles
        ]
        for first in range(0, len(news), _NEWS_AT_ONCE):
            self._call("PUT", "/news", news=news[first : first + _NEWS_AT_ONCE])

    def front_page(self, reader: int, time: int, beside: list[int]) -> Sequence[int]:
        choice = {"top": PLACES - len(beside), "exclude": [f"N{each + 1}" for each in beside]}
        answer = self._call("POST", "/recommend", user_id=f"U{reader + 1}", time=time, **choice)
        ids = [each["news_id"] for each in answer["recommendations"]]
        numbers = [int(each[1:]) - 1 for each in ids if each[:1] == "N" and each[1:].isdecimal()]
        if len(numbers) < len(ids) or not all(0 <= n < len(self._world.titles) for n in numbers):
            raise InputError(
                f"{self._url} recommends articles that are not this simulation's.\n"
                "Serve a model of its news.parquet, with a new --state."
            )
        self._request_id, self._listed = answer["request_id"], numbers
        return numbers

    def hear(self, reader: int, time: int, shown: Sequence[int], clicked: Array) -> None:
        shared = {"user_id": f"U{reader + 1}", "time": time}
        ids = {True: self._request_id, False: f"editors {reader} {time}"}
        pairs = zip(shown, clicked.tolist(), strict=True)
        events = [
            shared
            | {"news_id": f"N{each + 1}", "clicked": was, "position": position}
            | {"impression_id": ids[each in self._listed]}
            for position, (each, was) in enumerate(pairs, 1)
        ]
        self._call("POST", "/events", events=events)

    def _call(self, method: str, path: str, **body: object) -> Any:
        token = os.environ.get("BIGFAIR_TOKEN", "").strip()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
        request = urllib.request.Request(
            self._url + path, json.dumps(body).encode(), headers, method=method
        )
        try:
            with self._opener.open(request, timeout=_SECONDS_FOR_AN_ANSWER) as answer:
                return json.load(answer)
        except (OSError, ValueError) as error:
            raise BigfairError(
                f"{method} {self._url}{path}: {error}.\n"
                "Check that `bigfair serve --remember` runs there, and that BIGFAIR_TOKEN is its token."
            ) from error


def play_next_day(folder: Location, service: str) -> tuple[date, list[Visit]]:
    """The folder keeps what each reader has read, and who has left."""
    stored, file = Simulation.read(folder / SIMULATION_FILE), folder / "readers.json"
    with SIMULATION.claim(folder):
        progress = Progress.read(file) if file.exists() else Progress()
        if progress.days_played == stored.days:
            raise InputError(
                f"all {stored.days} days of {folder} are played. Choose another --out."
            )
        if progress.is_within_a_day:
            raise InputError(
                f"a day of {folder} was cut off, and its service would hear it twice.\n"
                "Begin anew, with another --out and another --state."
            )
        (site := ServiceSite(service, world := stored.world())).require_memory()
        progress.model_copy(update={"is_within_a_day": True}).write(file)
        readers = Readers(world, stored.seed, progress)
        day = datetime.fromtimestamp(START + readers.day * DAY, UTC).date()
        visits = readers.play_day(site)
        readers.progress.write(file)
    return day, visits
