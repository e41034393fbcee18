"""A simulated log whose clicks fall as 1/position, under a ranker that never changes."""

import numpy as np
import pyarrow as pa

from bigfair.jobs.simulator.live import PLACES, Readers
from bigfair.jobs.simulator.world import DAY, PAST_DAYS, START, TOPICS, World

DAYS, ARTICLES_A_DAY, CURRENT = 5, 40, 30


def simulated(lists, seed, skill=0.0):
    """The events, with each one's hidden `merit`, and the news.

    The ranker has a whim for each article, and adds `skill` times the logarithm of its merit.
    """
    chance = np.random.default_rng(seed)
    world = World(lists // 10, ARTICLES_A_DAY * (PAST_DAYS + DAYS), DAYS, seed)
    readers, whims = Readers(world, seed), chance.normal(size=len(world.titles))
    rows = []
    for number, time in enumerate(np.sort(START + chance.integers(DAYS * DAY, size=lists))):
        reader = chance.integers(world.users)
        current = np.flatnonzero(world.published <= time)[-CURRENT:]
        shown = chance.choice(current, PLACES, replace=False)
        merits = readers.attraction(reader, shown, time)
        order = np.argsort(-whims[shown] - skill * np.log(merits))
        for position, (news, merit) in enumerate(zip(shown[order], merits[order], strict=True), 1):
            clicked = chance.random() < merit / position
            rows.append((f"U{reader}", f"I{number}", time, f"N{news}", clicked, position, merit))
    names = ["user_id", "impression_id", "time", "news_id", "clicked", "position", "merit"]
    news = {
        "news_id": [f"N{number}" for number in range(len(world.titles))],
        "title": world.titles,
        "category": [list(TOPICS)[topic][0] for topic in world.topics],
    }
    return pa.table([pa.array(column) for column in zip(*rows, strict=True)], names), pa.table(news)
