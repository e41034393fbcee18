"""The simulated world: articles that fade, users with interests, and what they see and click.

Its constants match MIND's published statistics. None was chosen by how a model does on it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bigfair.core.ragged import Array, Ragged

DAY = 86_400
START = 1_573_257_600  # 2019-11-09 00:00 UTC, in seconds
PAST_DAYS = 7  # histories hold articles from this long before the logs begin
USERS_PER_BLOCK = 10_000

IMPRESSIONS_PER_USER_AND_WEEK = 2.23
MEDIAN_HISTORY, HISTORY_SPREAD, EMPTY_HISTORY_SHARE = 22.0, 1.03, 0.02
MEDIAN_CANDIDATES, CANDIDATE_SPREAD, MOST_CANDIDATES = 26.0, 0.9, 300
EXTRA_CLICKS_PER_CANDIDATE = 0.5 / 37
MEAN_ARTICLE_LIFE = 0.7 * DAY
INTEREST_CONCENTRATION = 0.25

# Titles give their topic away. For each (category, subcategory): who is in the news, and what about.
TOPICS = {
    ("sports", "football"): (
        "Quarterback|Football coach|Rookie receiver|Linebacker",
        "playoff game|late touchdown|draft pick|knee injury|defensive line",
    ),
    ("sports", "baseball"): (
        "Pitcher|Baseball manager|Star shortstop|Veteran catcher",
        "home run record|ninth inning|spring training|bullpen trade|batting title",
    ),
    ("finance", "markets"): (
        "Investor|Central bank|Hedge fund|Wall Street analyst",
        "stock rally|interest rate cut|bond market|earnings report|dividend plan",
    ),
    ("finance", "housing"): (
        "Mortgage lender|Home buyer|Landlord|Real estate agent",
        "rent increase|housing shortage|property tax|down payment|condo sale",
    ),
    ("news", "politics"): (
        "Senator|Governor|Party leader|Presidential candidate",
        "election campaign|budget vote|ballot measure|primary debate|new bill",
    ),
    ("news", "crime"): (
        "Police chief|Detective|Prosecutor|Jury",
        "robbery arrest|murder trial|fraud case|prison sentence|stolen goods",
    ),
    ("weather", "storms"): (
        "Forecaster|Weather service|Meteorologist|Storm chaser",
        "hurricane warning|heavy snow|flash flood|heat wave|tornado season",
    ),
    ("health", "medicine"): (
        "Doctor|Surgeon|Hospital|Nurse",
        "cancer treatment|flu vaccine|heart disease|drug trial|blood test",
    ),
    ("health", "fitness"): (
        "Personal trainer|Yoga teacher|Gym owner|Marathon runner",
        "morning workout|weight loss|strength routine|stretching habit|protein diet",
    ),
    ("food", "recipes"): (
        "Chef|Baker|Home cook|Restaurant critic",
        "pasta recipe|chocolate cake|roast chicken|holiday dinner|vegetable soup",
    ),
    ("travel", "trips"): (
        "Airline|Tour guide|Cruise line|Backpacker",
        "beach resort|cheap flight|island vacation|hotel stay|mountain trail",
    ),
    ("autos", "cars"): (
        "Carmaker|Mechanic|Test driver|Car dealer",
        "electric sedan|pickup truck|engine recall|classic coupe|fuel economy",
    ),
    ("entertainment", "movies"): (
        "Film director|Actress|Movie studio|Screenwriter",
        "box office hit|superhero sequel|new trailer|awards night|horror remake",
    ),
    ("entertainment", "music"): (
        "Singer|Rock band|Rapper|Guitarist",
        "debut album|concert tour|hit single|music festival|country ballad",
    ),
    ("technology", "gadgets"): (
        "Phone maker|Software engineer|Chip designer|Tech startup",
        "laptop battery|smartphone camera|app update|data breach|video game console",
    ),
    ("lifestyle", "pets"): (
        "Veterinarian|Dog trainer|Animal shelter|Cat owner",
        "rescued puppy|lost kitten|pet adoption|dog park|pet food",
    ),
}
_VERBS = "explains|defends|questions|reveals|praises|doubts|looks back on|speaks out about"
_ENDINGS = (
    "|this week|after a long wait|for the first time|in a rare interview|and what comes next"
    "|as questions grow|ahead of the weekend|despite the critics|in five simple points"
)


def write_titles(topics: Array, rng: np.random.Generator) -> list[str]:
    words = [(who.split("|"), what.split("|")) for who, what in TOPICS.values()]
    verbs, endings = _VERBS.split("|"), _ENDINGS.split("|")
    titles = []
    for topic, draws in zip(topics, rng.integers(2**16, size=(len(topics), 4)), strict=True):
        who, what = words[topic]
        subject, verb, matter, ending = (
            options[draw % len(options)]
            for options, draw in zip((who, verbs, what, endings), draws, strict=True)
        )
        titles.append(f"{subject} {verb} the {matter} {ending}".strip())
    return titles


@dataclass(frozen=True)
class Impressions:
    users: Array
    times: Array
    candidates: Ragged
    clicked: Array


@dataclass(frozen=True)
class Block:
    """Some users: their clicks before the logs begin, and their impressions in the logs."""

    first_user: int
    histories: Ragged
    impressions: Impressions


class World:
    def __init__(self, users: int, articles: int, days: int, seed: int) -> None:
        rng = np.random.default_rng([seed, 0])
        self.users, self.days, self._seed = users, days, seed
        self.published = START + np.sort(rng.integers(-PAST_DAYS * DAY, days * DAY, articles))
        self.topics = rng.integers(len(TOPICS), size=articles)
        self.categories = np.array([category for category, _ in TOPICS])[self.topics].tolist()
        self.titles = write_titles(self.topics, rng)
        self.appeal = rng.normal(size=articles)
        self._exposure = np.cumsum(np.exp(self.appeal))

    def blocks(self) -> Iterator[Block]:
        for first in range(0, self.users, USERS_PER_BLOCK):
            rng = np.random.default_rng([self._seed, 1, first])
            users = min(USERS_PER_BLOCK, self.users - first)
            interests = rng.dirichlet([INTEREST_CONCENTRATION] * len(TOPICS), users)
            taste = np.log(interests + 0.01)
            yield Block(first, self._histories(taste, rng), self._impressions(taste, rng))

    def _histories(self, taste: Array, rng: np.random.Generator) -> Ragged:
        users = len(taste)
        lengths = np.rint(rng.lognormal(np.log(MEDIAN_HISTORY), HISTORY_SPREAD, users)).astype(int)
        lengths = np.where(rng.random(users) < EMPTY_HISTORY_SHARE, 0, lengths.clip(max=800))
        owners = np.repeat(np.arange(users), lengths)
        # Each past click is the user's pick among a few articles of that time.
        offered = self._current(rng.integers(START - PAST_DAYS * DAY, START, (len(owners), 8)), rng)
        picks = self._desire(taste, owners[:, None], offered, rng).argmax(1)
        clicks = offered[np.arange(len(owners)), picks]
        return Ragged(clicks[np.lexsort((clicks, owners))], lengths)

    def _impressions(self, taste: Array, rng: np.random.Generator) -> Impressions:
        extra = max(IMPRESSIONS_PER_USER_AND_WEEK * self.days / 7 - 1, 0)
        users = np.repeat(np.arange(len(taste)), rng.geometric(1 / (1 + extra), len(taste)))
        times = START + rng.integers(self.days * DAY, size=len(users))
        sizes = rng.lognormal(np.log(MEDIAN_CANDIDATES), CANDIDATE_SPREAD, len(users))
        candidates = self._slates(times, sizes.clip(2, MOST_CANDIDATES).astype(int), rng)
        desire = self._desire(taste, users[candidates.rows], candidates.values, rng)
        clicks = 1 + rng.poisson(EXTRA_CLICKS_PER_CANDIDATE * candidates.lengths)
        rank = np.empty(len(desire), int)
        by_desire = np.lexsort((-desire, candidates.rows))
        rank[by_desire] = candidates.places
        return Impressions(users, times, candidates, rank < clicks[candidates.rows])

    def _slates(self, times: Array, sizes: Array, rng: np.random.Generator) -> Ragged:
        """Distinct candidates for each time. Twice as many are drawn, since draws repeat."""
        drawn = Ragged(self._current(np.repeat(times, 2 * sizes), rng), 2 * sizes)
        first = np.zeros(len(drawn.values), bool)
        first[np.unique(drawn.rows * len(self.titles) + drawn.values, return_index=True)[1]] = True
        distinct = drawn.where(first)
        return distinct.where(distinct.places < sizes[distinct.rows])

    def _current(self, times: Array, rng: np.random.Generator) -> Array:
        """An article published before each time. Fresh and appealing ones come up most."""
        reach = rng.gamma(2, MEAN_ARTICLE_LIFE, times.shape)
        newest = (np.searchsorted(self.published, times) - 1).clip(0)
        oldest = np.minimum(np.searchsorted(self.published, times - reach), newest)
        low = np.where(oldest > 0, self._exposure[oldest - 1], 0)
        articles: Array = np.searchsorted(self._exposure, rng.uniform(low, self._exposure[newest]))
        return articles

    def _desire(
        self, taste: Array, users: Array, articles: Array, rng: np.random.Generator
    ) -> Array:
        chance = rng.gumbel(size=articles.shape)
        desire: Array = taste[users, self.topics[articles]] + 0.5 * self.appeal[articles] + chance
        return desire
