"""The chance of a click, learned from each view as it comes. It is a product of factors:

    chance = site × age × place × story × this reader's liking for the category

Each factor is (clicks + k) / (expected clicks + k), and a view adds to its expected clicks the
product of the other factors. So a story gets no credit for a high place, or for having been shown
to the readers who like its kind. Being shown earns it nothing: only what readers then did counts.
"""

import itertools
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bigfair.core.hashing import key_of
from bigfair.core.ragged import Array
from bigfair.signals.live.limits import RecentReports

# What is kept of each of a reader's latest views. Its expected clicks are those of an average reader.
SEEN = np.dtype(
    [("key", "<i8"), ("expected", "<f4"), ("category", "<u2"), ("place", "u1"), ("clicked", "?")]
)
NOTHING_SEEN = np.zeros(0, SEEN)
MOST_SEEN, MOST_STORIES = 256, 50_000
MOST_VIEWS_OF_A_READER = 5  # of one story. Their first click on it is the last that counts.

# Each k is how many clicks it takes to move a factor halfway from its start.
_SITE_K, _AGE_K, _PLACE_K, _CATEGORY_K = 4, 4, 20, 2
# The more a site's stories differ, the lower a story's k. The one that has predicted best holds.
_STORY_KS, _FIRST_LIKELIHOODS = (0.5, 1, 2, 4), (-6, -2, 0, -1)
# Past so many clicks and expected ones, old evidence makes room, so that a factor follows a change.
_MEMORY_OF_A_STORY, _MEMORY = 400, 4_000

# Ages are learned at these hours, up to six weeks. The last stands for stories without a date.
_STEPS_TO_DOUBLE, _STEPS = 1.5, 16
_HOURS = np.append(2 ** (np.arange(_STEPS) / _STEPS_TO_DOUBLE) - 1, 24)
_START_BY_AGE = (0.25 / (1 + _HOURS / 12)).tolist()
# Our lists' places come first, and then others'. Each begins with the unknown position.
_POSITIONS = 32
_START_BY_PLACE = 2 * [0.5, *(np.arange(1, _POSITIONS) ** -0.5).tolist()]
_LATEST_CLICKS = 200
# Of logged-out readers' latest views, one story may have so many, and twice those of the next story.
_FREE_VIEWS, _LATEST_VIEWS = 100, 4_000

Tally = list[float]  # clicks, and expected clicks


class View(NamedTuple):
    """A click that is sent after its view is no second view."""

    key: int
    category: int
    hours: float  # since the story was published; NaN if that is not known
    position: int  # 0 if it is not known
    is_ours: bool
    is_view: bool
    is_click: bool


def category_key(category: str | None) -> int:
    return key_of((category or "").casefold()) % 2**16


def were_ours(seen: Array) -> Array:
    ours: Array = seen["place"] < _POSITIONS
    return ours


class ClickRates:
    """Requests read it without a lock. Replicas that hear the same batches in order agree."""

    def __init__(self) -> None:
        self.readers = RecentReports("seen", most_of_one=MOST_SEEN)
        self.own_skips = 0  # in our own lists, less their clicks; so 0 if clicks alone are reported
        self.latest_clicks: deque[int] = deque(maxlen=_LATEST_CLICKS)
        self._logged_out_views = Counter[int]()  # by story
        self._site: Tally = [0.0, 0.0]
        self._ages: list[Tally] = [[0.0, 0.0] for _ in _START_BY_AGE]
        self._places: list[Tally] = [[0.0, 0.0] for _ in _START_BY_PLACE]
        self._stories: OrderedDict[int, Tally] = OrderedDict()
        self._likelihoods: list[float] = list(_FIRST_LIKELIHOODS)  # their logarithms, for each k

    @property
    def is_empty(self) -> bool:
        return not self._stories

    @property
    def _story_k(self) -> float:
        likelihoods = self._likelihoods
        return _STORY_KS[likelihoods.index(max(likelihoods))]

    def by_age(self, hours: Array) -> Array:
        """An average story's chance in the first place."""
        rates = np.log([self._at_step(step) for step in range(_STEPS + 1)])
        between = np.interp(_STEPS_TO_DOUBLE * np.log2(1 + hours), range(_STEPS), rates[:-1])
        chances: Array = np.exp(np.where(np.isnan(hours), rates[-1], between))
        return _factor(self._site, _SITE_K) * chances

    def of_stories(self, keys: Array) -> tuple[Array, Array]:
        """Each one's clicks + k, and its expected clicks + k."""
        tallies = map(self._stories.get, keys.tolist(), itertools.repeat((0, 0)))
        both = self._story_k + np.fromiter(itertools.chain.from_iterable(tallies), float)
        return both[::2], both[1::2]

    def look_at(self, position: int, is_ours: bool) -> float:
        return self._look(_place(position, is_ours))

    def seen_by(self, reader: int | None) -> Array:
        return NOTHING_SEEN if reader is None else self.readers.of(reader).view(SEEN).ravel()

    def hear(self, views: Iterable[tuple[int | None, View]]) -> None:
        """Each comes with its reader's key, or with None for one who is logged out."""
        by_reader: dict[int | None, list[View]] = defaultdict(list)
        for reader, view in views:
            by_reader[reader].append(view)
        for reader, own in by_reader.items():
            if reader is None:
                for view in self._without_a_flood(own):
                    self._learn(view, _place(view.position, view.is_ours), liking=1)
            elif len(seen := self._hear_reader(own, self.seen_by(reader))):
                self.readers.add(reader, seen.view("<i8").reshape(-1, 2).tolist())

    def _without_a_flood(self, views: list[View]) -> list[View]:
        """Real views come in lists. So many of one story alone are a robot's, and would sink it."""
        counts = self._logged_out_views
        counts.update(view.key for view in views)
        (key, most), (_, second), *_ = [*counts.most_common(2), (0, 0)]
        surplus = max(most - _FREE_VIEWS - 2 * second, 0)
        dropped = set([n for n, view in enumerate(views) if view.key == key][::-1][:surplus])
        counts[key] -= len(dropped)
        if counts.total() > _LATEST_VIEWS:
            self._logged_out_views = Counter({key: n // 2 for key, n in counts.items() if n > 1})
        return [view for number, view in enumerate(views) if number not in dropped]

    def _hear_reader(self, views: Sequence[View], before: Array) -> Array:
        categories = np.array([view.category for view in views])[:, None] == before["category"]
        clicks, expected = (categories @ before[n].astype(float) for n in ("clicked", "expected"))
        likings = (clicks + _CATEGORY_K) / (expected + _CATEGORY_K)
        keys = before["key"].tolist()
        times, places = Counter(keys), dict(zip(keys, before["place"].tolist(), strict=True))
        read, seen = set(before["key"][before["clicked"]].tolist()), []
        for view, liking in zip(views, likings.tolist(), strict=True):
            is_worn_out = times[view.key] >= MOST_VIEWS_OF_A_READER and not view.is_click
            if view.key in read or is_worn_out:
                continue
            if view.is_view or view.key not in places:
                places[view.key] = _place(view.position, view.is_ours)
            chance = self._learn(view, places[view.key], liking)
            seen.append((view.key, chance, view.category, places[view.key], view.is_click))
            times[view.key] += 1
            if view.is_click:
                read.add(view.key)
        return np.array(seen, SEEN)

    def _learn(self, view: View, place: int, liking: float) -> float:
        """Returns the clicks that were expected of an average reader."""
        story, steps = self._story(view.key), _steps_around(view.hours)
        by_age = math.prod(self._at_step(step) ** share for step, share in steps)
        chance, k = _factor(self._site, _SITE_K) * by_age * self._look(place), self._story_k
        self._judge_each_k(story, chance * liking, view)
        chance = min(chance * _factor(story, k), 1) if view.is_view else 0
        expected = chance * liking
        _add(story, k, view.is_click, expected, _MEMORY_OF_A_STORY)
        _add(self._site, _SITE_K, view.is_click, expected)
        _add(self._places[place], _PLACE_K, view.is_click, expected)
        for step, share in steps:
            _add(self._ages[step], _AGE_K, share * view.is_click, share * expected)
        if place < _POSITIONS:
            self.own_skips = max(self.own_skips + view.is_view - 2 * view.is_click, 0)
        if view.is_click:
            self.latest_clicks.append(view.key)
        return chance

    def _judge_each_k(self, story: Tally, others: float, view: View) -> None:
        """By Poisson's likelihood. `others` is the product of the other factors."""
        kept, chances = 1 - view.is_click / _MEMORY, [others * _factor(story, k) for k in _STORY_KS]
        self._likelihoods = [
            kept * so_far + (math.log(chance) if view.is_click else 0) - view.is_view * chance
            for so_far, chance in zip(self._likelihoods, chances, strict=True)
        ]

    def _story(self, key: int) -> Tally:
        story = self._stories.setdefault(key, [0.0, 0.0])
        self._stories.move_to_end(key)
        if len(self._stories) > MOST_STORIES:
            self._stories.popitem(last=False)
        return story

    def _at_step(self, step: int) -> float:
        return float(_START_BY_AGE[step] * _factor(self._ages[step], _AGE_K))

    def _look(self, place: int) -> float:
        return float(_START_BY_PLACE[place] * _factor(self._places[place], _PLACE_K))

    def to_arrays(self) -> dict[str, Array]:
        """All but the readers' own views."""
        return {
            "rates/shared": np.array([self._site, *self._ages, *self._places]),
            "rates/likelihoods": np.array(self._likelihoods, float),
            "rates/keys": np.fromiter(self._stories, np.int64),
            "rates/stories": np.array(list(self._stories.values())).reshape(-1, 2),
            "rates/latest_clicks": np.array(self.latest_clicks, np.int64),
            "rates/own_skips": np.array([self.own_skips]),
            "rates/logged_out": np.array(list(self._logged_out_views.items()), np.int64),
        }

    def start_from(self, arrays: Mapping[str, Array]) -> None:
        """Take over what `to_arrays` gave, unless something has been heard."""
        if self.is_empty and "rates/shared" in arrays:
            self._site, *shared = arrays["rates/shared"].tolist()
            self._ages, self._places = shared[: _STEPS + 1], shared[_STEPS + 1 :]
            keys, stories = arrays["rates/keys"].tolist(), arrays["rates/stories"].tolist()
            self._stories = OrderedDict(zip(keys, stories, strict=True))
            self._likelihoods = arrays["rates/likelihoods"].tolist()
            self.latest_clicks.extend(arrays["rates/latest_clicks"].tolist())
            self.own_skips = int(arrays["rates/own_skips"][0])
            views = arrays.get("rates/logged_out", np.zeros(0)).tolist()
            self._logged_out_views = Counter(dict(views))


def _factor(tally: Tally, k: float) -> float:
    return (tally[0] + k) / (tally[1] + k)


def _add(tally: Tally, k: float, clicks: float, expected: float, memory: float = _MEMORY) -> None:
    """`expected` includes this tally's own factor, which is taken out again."""
    clicks, expected = tally[0] + clicks, tally[1] + expected / _factor(tally, k)
    kept = memory / max(clicks + expected, memory)
    tally[:] = kept * clicks, kept * expected


def _place(position: int, is_ours: bool) -> int:
    return min(position, _POSITIONS - 1) + (0 if is_ours else _POSITIONS)


def _steps_around(hours: float) -> list[tuple[int, float]]:
    """The steps on both sides of an age, each with its share."""
    if math.isnan(hours):
        return [(_STEPS, 1)]
    at = min(_STEPS_TO_DOUBLE * math.log2(1 + max(hours, 0)), _STEPS - 1)
    below = min(int(at), _STEPS - 2)
    return [(below, below + 1 - at), (below + 1, at - below)]
