"""What `interests` does for a newcomer, with a starter model.

python benchmarks/interests.py titles FOLDER news.tsv     the share of a first page, on MIND's titles
python benchmarks/interests.py worlds FOLDER [SEED...]    simulated readers' clicks

The constants of `recommend/interests.py` were chosen on `FOR_TUNING`, and on seeds 0, 1 and 9.
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bigfair import Recommender, api
from bigfair.core.console import print_table
from bigfair.jobs.simulator.live import HABITS, Readers
from bigfair.jobs.simulator.world import DAY, PAST_DAYS, START, TOPICS, World
from loop import InProcess, news_of

# Each was worded before any result was seen.
WORDINGS = {
    "football_nfl": "pro football",
    "newspolitics": "politics",
    "weathertopstories": "the weather",
    "newscrime": "crime",
    "baseball_mlb": "baseball",
    "newsworld": "world news",
    "football_ncaa": "college football",
    "basketball_nba": "pro basketball",
    "newsscienceandtechnology": "science and technology",
    "autosnews": "cars",
    "travelarticle": "travel",
    "finance-companies": "big companies",
    "lifestyleroyals": "the royal family",
    "recipes": "cooking",
    "finance-real-estate": "buying a house",
    "basketball_ncaa": "college basketball",
    "medical": "medicine",
    "mma": "martial arts fights",
    "icehockey_nhl": "ice hockey",
    "golf": "golf",
}
FOR_TUNING = {
    "racing": "motor racing",
    "nutrition": "healthy eating",
    "restaurantsandnews": "restaurants",
    "weightloss": "losing weight",
    "musicnews": "music",
    "movienews": "films",
    "lifestylehomeandgarden": "home and garden",
    "markets": "the stock market",
    "gaming": "video games",
    "tvnews": "TV shows",
    "travelnews": "airlines and airports",
    "health-news": "health",
    "newstrends": "food trends",
    "autosenthusiasts": "classic cars",
    "traveltripideas": "holiday ideas",
    "tipsandtricks": "kitchen tips",
}
USERS, DAYS, VISITS = 200, 4, 5


def starter(folder: Path, news: pa.Table) -> Path:
    if not (folder / "store/production").exists():
        folder.mkdir(parents=True, exist_ok=True)
        pq.write_table(news, folder / "news.parquet")
        model = api.export(news=folder / "news.parquet", out=folder / "starter")
        api.promote(model, to=folder / "store/production")
    return folder


def on_titles(folder: Path, file: str, wordings: dict[str, str] = WORDINGS) -> None:
    """The articles that have a subcategory, dated at random over a week. The model gets only titles."""
    with open(file, newline="") as lines:
        rows = [row[:4] for row in csv.reader(lines, "excel-tab", quoting=csv.QUOTE_NONE) if row[2]]
    ids, categories, subcategories, titles = map(np.array, zip(*rows, strict=True))
    dates = START - np.random.default_rng(0).integers(7 * DAY, size=len(ids))
    news = pa.table({"news_id": ids, "title": titles, "published": dates})
    recommender, shares = Recommender.load(starter(folder / "titles", news) / "starter"), {}
    for subcategory, words in wordings.items():
        plain, named = (
            np.isin(
                ids, [each.news_id for each in recommender.recommend(time=START, interests=own)]
            )
            for own in ([], [words])
        )
        is_it = subcategories == subcategory
        is_akin = categories == categories[is_it][0]
        shares[f"{words} ({subcategory})"] = (
            is_it[plain].mean(),
            is_it[named].mean(),
            is_akin[named].mean(),
        )
    shares["Mean"] = np.mean(list(shares.values()), 0)
    table = [[name, *(f"{each:.0%}" for each in own)] for name, own in shares.items()]
    header = ["Interest", "Without it", "With it", "In its category"]
    print_table(f"The subcategory's share of ten stories, among {len(ids):,}", header, table)


class Naming(InProcess):
    """Each reader names one topic. It keeps the clicks that are expected of each of their visits."""

    def __init__(self, folder: Path, readers: Readers, topics) -> None:
        super().__init__(folder, readers)
        self._topics, self.expected = topics, defaultdict(list)

    def interests_of(self, reader: int) -> list[str]:
        return [] if self._topics is None else [list(TOPICS)[self._topics[reader]][1]]

    def hear(self, reader: int, time: int, shown, clicked) -> None:
        chances = self._readers.attraction(reader, np.array(shown), time)
        self.expected[reader].append(chances @ self._readers.habits.looks[: len(shown)])
        super().hear(reader, time, shown, clicked)


def clicks_in(folder: Path, name: str, seed: int, way: str):
    """[readers, 2]: on their first visit, and on their first few."""
    world = World(USERS, HABITS[name].articles_a_day * (PAST_DAYS + DAYS), DAYS, seed)
    own = starter(
        folder / f"{name}-{seed}", news_of(world, np.flatnonzero(world.published < START))
    )
    readers = Readers(world, seed, habits=HABITS[name])
    by_taste = np.argsort(-readers.taste)
    wrong = np.random.default_rng(seed).integers(len(TOPICS) // 2, len(TOPICS), USERS)
    topics = {"none": None, "true": by_taste[:, 0], "wrong": by_taste[range(USERS), wrong]}
    site = Naming(own, readers, topics[way])
    for _ in range(DAYS):
        readers.play_day(site)
    return np.array([[e[0], sum(e[:VISITS])] for _, e in sorted(site.expected.items())])


def in_worlds(folder: Path, *seeds: str) -> None:
    """A true interest is the reader's favourite topic, and a wrong one is from their lower half."""
    rows = []
    for name in HABITS:
        none, *named = (
            np.concatenate([clicks_in(folder, name, int(seed), way) for seed in seeds or "0"])
            for way in ("none", "true", "wrong")
        )
        for column, visits in enumerate(["The first", f"The first {VISITS}"]):
            usual = none[:, column].mean()
            gains = [(each - none)[:, column] / usual for each in named]
            told = [f"{g.mean():+.0%} ± {1.96 * g.std() / np.sqrt(len(g)):.0%}" for g in gains]
            rows.append([name, visits, f"{usual:.2f}", *told])
    header = ["World", "Visits", "Clicks without", "A true interest", "A wrong one"]
    print_table(f"Expected clicks of {len(none):,} newcomers in each (simulated)", header, rows)


if __name__ == "__main__":
    {"titles": on_titles, "worlds": in_worlds}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
