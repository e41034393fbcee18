"""A made-up site with planted habits, for tests of the ranker.

Phones prefer sport and desktops food, each reader has a topic, a story that was passed over is
seldom clicked later that day, and stories last about a day.
"""

import math
import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import pandas as pd

from bigfair import api
from bigfair.jobs.simulator.world import TOPICS

START, DAYS = datetime(2024, 3, 1, tzinfo=UTC), 5
CATEGORIES = {"sports": "quarterback", "food": "pasta", "politics": "senator"}
FLAGS = ["--ranker", "--context", "device", "--max-steps", 20, "--eval-every", 10]

_WORDS = sorted({w for _, about in TOPICS.values() for w in about.replace("|", " ").split()})
_LIKED_ON = {"phone": "sports", "desktop": "food"}


def news():
    chance = random.Random(0)
    rows = []
    for number in range(30 * (DAYS + 1)):
        category, word = list(CATEGORIES.items())[number % 3]
        title = " ".join([word, *chance.sample(_WORDS, 5)])
        rows.append([f"N{number}", title, category, START + timedelta(days=number / 30 - 1)])
    return pd.DataFrame(rows, columns=["news_id", "title", "category", "published"])


def events():
    """A row for each view."""
    chance, seen, rows, stories = random.Random(1), Counter(), [], list(news().itertuples())
    merit = {story.news_id: chance.gauss(0, 1) for story in stories}
    visits = sorted(chance.uniform(0, DAYS - 0.05) for _ in range(800))
    for visit, days in enumerate(visits):
        user, device = int(150 * chance.random() ** 2), chance.choice(["phone", "desktop", None])
        began, page = START + timedelta(seconds=int(86_400 * days)), None
        live = [s for s in stories if timedelta(0) < began - s.published < timedelta(days=1)]
        for turn in range(3):
            time, shown = began + timedelta(seconds=100 * turn), chance.sample(live, 8)
            odds = [
                math.exp(
                    merit[story.news_id]
                    + 1.5 * (story.category == _LIKED_ON.get(device))
                    + 1.5 * (story.Index % 3 == user % 3)
                    - 2.5 * bool(seen[user, time.date(), story.news_id])
                )
                for story in shown
            ]
            [clicked] = chance.choices(shown, odds)
            seen.update((user, time.date(), story.news_id) for story in shown)
            alike = [f"U{user}", f"I{visit}-{turn}", time, device, page]
            rows += [[story.news_id, story is clicked, *alike] for story in shown]
            page = clicked.news_id
    names = ["news_id", "clicked", "user_id", "impression_id", "time", "device", "page"]
    return pd.DataFrame(rows, columns=names)


def build(folder, views, backbone, **options):
    folder.mkdir(exist_ok=True)
    tables = [folder / "events.parquet", folder / "news.parquet"]
    for file, table in zip(tables, (views, news()), strict=True):
        table.to_parquet(file)
    usual = {"test_days": 1, "accept_day": "all", "segment": ["device"], "tokenizer": str(backbone)}
    api.etl_events(*tables, folder / "dataset", **usual | options)
    return folder / "dataset"
