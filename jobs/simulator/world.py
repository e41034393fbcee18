"""The simulated world of fading articles and users with interests, and the logs that it leaves.

Its constants match MIND's published statistics. None was chosen by how a model does on it.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.random import Generator

from bigfair.core.errors import InputError, refuse_changes
from bigfair.core.ragged import Array, Ragged
from bigfair.etl.health import SIMULATION_FILE
from bigfair.store.documents import Document
from bigfair.store.location import Location, Place, local_folder
from bigfair.store.ownership import FolderKind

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


def write_titles(topics: Array, rng: Generator) -> list[str]:
    words = [(who.split("|"), what.split("|")) for who, what in TOPICS.values()]
    verbs, endings = _VERBS.split("|"), _ENDINGS.split("|")
    titles = []
    for topic, draws in zip(topics, rng.integers(2**16, size=(len(topics), 4)), strict=True):
        who, what = words[topic]
        parts = zip((who, verbs, what, endings), draws, strict=True)
        subject, verb, matter, ending = (options[draw % len(options)] for options, draw in parts)
        titles.append(f"{subject} {verb} the {matter} {ending}".strip())
    return titles


def draw_taste(users: int, rng: Generator) -> Array:
    """[users, topics]: how much each likes each, as log-odds."""
    return np.log(rng.dirichlet([INTEREST_CONCENTRATION] * len(TOPICS), users) + 0.01)


class Block(NamedTuple):
    """Some users: their clicks before the logs begin, and their impressions in the logs."""

    first_user: int
    histories: Ragged
    users: Array  # This and the next two are by impression.
    times: Array
    candidates: Ragged
    clicked: Array  # by candidate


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
        return map(self._block, range(0, self.users, USERS_PER_BLOCK))

    def _block(self, first_user: int) -> Block:
        rng = np.random.default_rng([self._seed, 1, first_user])
        taste = draw_taste(min(USERS_PER_BLOCK, self.users - first_user), rng)
        histories = self._histories(taste, rng)
        extra = max(IMPRESSIONS_PER_USER_AND_WEEK * self.days / 7 - 1, 0)
        users = np.repeat(np.arange(len(taste)), rng.geometric(1 / (1 + extra), len(taste)))
        times = START + rng.integers(self.days * DAY, size=len(users))
        sizes = rng.lognormal(np.log(MEDIAN_CANDIDATES), CANDIDATE_SPREAD, len(users))
        candidates = self._slates(times, sizes.clip(2, MOST_CANDIDATES).astype(int), rng)
        desire = self._desire(taste, users[candidates.rows], candidates.values, rng)
        clicks = 1 + rng.poisson(EXTRA_CLICKS_PER_CANDIDATE * candidates.lengths)
        rank = np.empty(len(desire), int)
        rank[np.lexsort((-desire, candidates.rows))] = candidates.places
        clicked = rank < clicks[candidates.rows]
        return Block(first_user, histories, users, times, candidates, clicked)

    def _histories(self, taste: Array, rng: Generator) -> Ragged:
        users = len(taste)
        lengths = np.rint(rng.lognormal(np.log(MEDIAN_HISTORY), HISTORY_SPREAD, users)).astype(int)
        lengths = np.where(rng.random(users) < EMPTY_HISTORY_SHARE, 0, lengths.clip(max=800))
        owners = np.repeat(np.arange(users), lengths)
        # Each past click is the user's pick among a few articles of that time.
        offered = self._current(rng.integers(START - PAST_DAYS * DAY, START, (len(owners), 8)), rng)
        picks = self._desire(taste, owners[:, None], offered, rng).argmax(1)
        clicks = offered[np.arange(len(owners)), picks]
        return Ragged(clicks[np.lexsort((clicks, owners))], lengths)

    def _slates(self, times: Array, sizes: Array, rng: Generator) -> Ragged:
        """Distinct candidates for each time. Twice as many are drawn, since draws repeat."""
        drawn = Ragged(self._current(np.repeat(times, 2 * sizes), rng), 2 * sizes)
        first = np.zeros(len(drawn.values), bool)
        first[np.unique(drawn.rows * len(self.titles) + drawn.values, return_index=True)[1]] = True
        distinct = drawn.where(first)
        return distinct.where(distinct.places < sizes[distinct.rows])

    def _current(self, times: Array, rng: Generator) -> Array:
        """An article published before each time. Fresh and appealing ones come up most."""
        reach = rng.gamma(2, MEAN_ARTICLE_LIFE, times.shape)
        newest = (np.searchsorted(self.published, times) - 1).clip(0)
        oldest = np.minimum(np.searchsorted(self.published, times - reach), newest)
        low = np.where(oldest > 0, self._exposure[oldest - 1], 0)
        articles: Array = np.searchsorted(self._exposure, rng.uniform(low, self._exposure[newest]))
        return articles

    def _desire(self, taste: Array, users: Array, articles: Array, rng: Generator) -> Array:
        chance = rng.gumbel(size=articles.shape)
        desire: Array = taste[users, self.topics[articles]] + 0.5 * self.appeal[articles] + chance
        return desire


class Simulation(Document):
    format: str
    users: int
    articles: int
    days: int
    seed: int
    sizes: dict[str, int] = {}  # of its files

    def world(self) -> World:
        return World(self.users, self.articles, self.days, self.seed)


SIMULATION = FolderKind(
    name="simulation",
    paths=(
        r"(simulation|readers)\.json|news\.parquet",
        r"(train|dev)/(news|behaviors)\.tsv",
        r"events/(before|\d{4}-\d\d-\d\d)\.parquet",
    ),
    is_one=lambda folder: Simulation.read_if_whole(folder / SIMULATION_FILE) is not None,
)


def write_simulation(asked: Simulation, out: Place) -> Path:
    """Write the logs, unless they are there already."""
    writers = {"mind": _write_mind, "events": _write_events, "live": _write_live}
    if asked.format not in writers:
        raise InputError(f"there is no format {asked.format!r}. Choose mind, events or live.")
    location = Location.of(folder := local_folder(out, "the simulator's output"))
    if stored := Simulation.read_if_whole(location / SIMULATION_FILE):
        refuse_changes(location, dict(stored), dict(asked, sizes=stored.sizes))
        for path, size in stored.sizes.items():
            if not (file := location / path).is_file() or file.size() != size:
                raise InputError(f"{file} is missing or has been changed. Choose another --out.")
        return folder
    with SIMULATION.claim(location):
        SIMULATION.clear(location)
        writers[asked.format](asked.world(), folder)
        sizes = {path: (location / path).size() for path in SIMULATION.own_files(location)}
        asked.model_copy(update={"sizes": sizes}).write(location / SIMULATION_FILE)
    return folder


def _ids(prefix: str, numbers: Array) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers + 1).cast(pa.string()), "")


def _joined(words: pa.Array, lengths: Array) -> pa.Array:
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, words), " ")


def _write_mind(world: World, out: Path) -> None:
    """The last day is `dev`. As in MIND, histories end where the logs begin."""
    topics = list(TOPICS)
    news = "".join(
        "\t".join([f"N{index + 1}", *topics[topic], title, "", "", "[]", "[]\n"])
        for index, (topic, title) in enumerate(zip(world.topics, world.titles, strict=True))
    )
    written = {"train": 0, "dev": 0}  # rows
    for split in written:
        (out / split).mkdir(exist_ok=True)
        (out / split / "news.tsv").write_text(news)
    for block in world.blocks():
        rows, is_late = _behavior_rows(block), block.times >= START + (world.days - 1) * DAY
        for split, own in (("train", rows.filter(~is_late)), ("dev", rows.filter(is_late))):
            with (out / split / "behaviors.tsv").open("a" if written[split] else "w") as file:
                numbered = enumerate(own.to_pylist(), written[split] + 1)
                file.writelines(f"{number}\t{row}\n" for number, row in numbered)
            written[split] += len(own)


def _behavior_rows(block: Block) -> pa.Array:
    histories = _joined(_ids("N", block.histories.values), block.histories.lengths)
    labels = pa.array(block.clicked.astype(np.int8)).cast(pa.string())
    candidates = pc.binary_join_element_wise(_ids("N", block.candidates.values), labels, "-")
    times = pc.strftime(pa.array(block.times, pa.timestamp("s")), "%m/%d/%Y %I:%M:%S %p")
    return pc.binary_join_element_wise(
        _ids("U", block.first_user + block.users),
        pc.replace_substring_regex(times, r"(^|[/ ])0", r"\1"),
        histories.take(block.users),
        _joined(candidates, block.candidates.lengths),
        "\t",
    )


def _write_events(world: World, out: Path) -> None:
    """One file of events for each day. Earlier clicks are in `before.parquet`."""
    pq.write_table(_news(world), out / "news.parquet")
    (out / "events").mkdir(exist_ok=True)
    writers: dict[str, pq.ParquetWriter] = {}
    impressions = 0
    for block in world.blocks():
        events = _event_rows(world, block, impressions)
        impressions += len(block.histories.values) + len(block.users)
        days = (events["time"].cast(pa.int64()).to_numpy() // DAY).clip(START // DAY - 1)
        for day in np.unique(days):
            name = str(np.datetime64(int(day), "D")) if day >= START // DAY else "before"
            if name not in writers:
                writers[name] = pq.ParquetWriter(out / f"events/{name}.parquet", events.schema)
            writers[name].write_table(events.filter(days == day))
    for writer in writers.values():
        writer.close()


def _event_rows(world: World, block: Block, first_id: int) -> pa.Table:
    past, rows = block.histories, block.candidates.rows
    # A past click comes soon after its article. The seconds keep a history in its order.
    past_times = np.minimum(world.published[past.values], START - 1_000) + past.places
    numbers = np.append(np.arange(len(past.values)), len(past.values) + rows)
    columns = {
        "impression_id": _ids("I", first_id + numbers),
        "user_id": _ids("U", block.first_user + np.append(past.rows, block.users[rows])),
        "time": pa.array(np.append(past_times, block.times[rows]), pa.timestamp("s", "UTC")),
        "news_id": _ids("N", np.append(past.values, block.candidates.values)),
        "clicked": np.append(np.ones(len(past.values), bool), block.clicked),
    }
    return pa.table(columns)


def _write_live(world: World, out: Path) -> None:
    """The articles that are out when the site opens."""
    published = pa.array(world.published, pa.timestamp("s", "UTC"))
    news = _news(world).append_column("published", published)
    pq.write_table(news.filter(world.published < START), out / "news.parquet")


def _news(world: World) -> pa.Table:
    ids = _ids("N", np.arange(len(world.titles)))
    return pa.table({"news_id": ids, "title": world.titles, "category": world.categories})
