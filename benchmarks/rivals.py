"""The sites that a publisher could run instead of bigfair, for simulated readers."""

from collections import defaultdict, deque

import numpy as np

from bigfair.jobs.simulator.live import PLACES, Readers
from bigfair.jobs.simulator.world import START

HOUR = 3_600


class Newest:
    """No site shows what the reader has clicked, or what editors have put on the page."""

    def __init__(self, readers: Readers) -> None:
        self.readers, self.world = readers, readers.world

    def publish(self, articles) -> None:
        """It looks at the world's dates."""

    def front_page(self, reader: int, time: int, beside: list[int]) -> list[int]:
        out = np.flatnonzero(self.world.published <= time)[::-1]
        newest_first = out[~np.isin(out, [*self.readers.clicks.get(reader, []), *beside])]
        return self.choose(newest_first, PLACES - len(beside), reader, time).tolist()

    def choose(self, articles, places: int, reader: int, time: int):
        return articles[:places]

    def hear(self, reader: int, time: int, shown, clicked) -> None:
        """It learns nothing."""


class MostRead(Newest):
    """Clicks that halve every six hours. Three places in ten go to the newest stories."""

    def __init__(self, readers: Readers) -> None:
        super().__init__(readers)
        self._heat = np.zeros(len(self.world.titles))

    def choose(self, articles, places: int, reader: int, time: int):
        hottest = articles[np.argsort(-self._heat[articles], kind="stable")][: places * 7 // 10]
        return np.array(list(dict.fromkeys([*hottest, *articles[:places]]))[:places])

    def hear(self, reader: int, time: int, shown, clicked) -> None:
        self._heat[shown] += clicked * 2 ** ((time - START) / (6 * HOUR))


class Rates(Newest):
    """The product of three factors, each (clicks + k) / (expected clicks + k): for the story's age,
    for the story, and for this reader and category.

    It is told the true chance of a look at each place. Others' events reach it ten minutes late.
    """

    STEPS = 12  # of age, each twice as long as the last

    def __init__(self, readers: Readers, subjects=None) -> None:
        super().__init__(readers)
        names = self.world.categories if subjects is None else subjects
        self._subjects = np.unique(names, return_inverse=True)[1]
        # Each has clicks, and expected clicks.
        self._ages = np.array([np.ones(self.STEPS), 4 * 2.0 ** np.arange(self.STEPS)])
        self._stories = np.full((2, len(names)), 4.0)
        self._tastes = defaultdict(lambda: np.ones((2, self._subjects.max() + 1)))
        self._on_their_way = deque()

    def _cells(self, articles, reader: int, time: int):
        steps = np.log2(1 + (time - self.world.published[articles]) / HOUR).astype(int)
        return [
            (self._ages, steps.clip(max=self.STEPS - 1)),
            (self._stories, articles),
            (self._tastes[reader], self._subjects[articles]),
        ]

    def choose(self, articles, places: int, reader: int, time: int):
        while self._on_their_way and self._on_their_way[0][0] <= time:
            np.add.at(*self._on_their_way.popleft()[1:])
        rates = np.prod([np.divide(*t[:, at]) for t, at in self._cells(articles, reader, time)], 0)
        return articles[np.argsort(-rates, kind="stable")[:places]]

    def hear(self, reader: int, time: int, shown, clicked) -> None:
        cells = self._cells(np.array(shown), reader, time)
        factors = [np.divide(*table[:, at]) for table, at in cells]
        expected = self.readers.habits.looks[: len(shown)] * np.prod(factors, 0)
        for (table, at), factor in zip(cells, factors, strict=True):
            update = table.T, at, np.column_stack([clicked, expected / factor])
            if table is self._tastes[reader]:
                np.add.at(*update)
            else:
                self._on_their_way.append((time + 600, *update))


class BestPossible(Newest):
    """It knows every hidden interest."""

    def choose(self, articles, places: int, reader: int, time: int):
        return articles[np.argsort(-self.readers.attraction(reader, articles, time))[:places]]
