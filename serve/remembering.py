"""`remember`: a dataset's histories into a service's state, so that its veterans are not cold."""

import itertools
from collections.abc import Iterator

import numpy as np

from bigfair.core.ragged import Array, starts_of_runs
from bigfair.serve.state.histories import Histories, History
from bigfair.store import Dataset, tables
from bigfair.store.manifest import Part

_READERS_AT_ONCE = 500  # so that a running service's writes get their turn
_COLUMNS = ["user_id", "time", "history", "history_length", "candidates", "labels"]


def load_histories(dataset: Dataset, histories: Histories) -> int:
    """Each reader's latest impression, with its clicks. Returns how many readers there were."""
    ids = dataset.read_news(["news_id"])["news_id"].to_numpy()
    seen: set[int] = set()  # hashes, which take a third of the memory
    for part in sorted(dataset.manifest.parts, key=lambda part: part.day, reverse=True):
        latest = _latest_of_each(dataset, part, ids, seen)
        while some := dict(itertools.islice(latest, _READERS_AT_ONCE)):
            histories.load(some)
    return len(seen)


def _latest_of_each(
    dataset: Dataset, part: Part, ids: Array, seen: set[int]
) -> Iterator[tuple[str, History]]:
    table = tables.read_table(dataset.location, part.impressions, _COLUMNS)
    table = table.filter(table["user_id"].is_valid())
    table = table.sort_by([("user_id", "ascending"), ("time", "descending")])
    table = table.set_column(1, "time", table["time"].cast(tables.TIME).cast("int64"))
    for batch in table.filter(starts_of_runs(table["user_id"])).to_batches(_READERS_AT_ONCE):
        for row in batch.to_pylist():
            if (key := hash(row["user_id"])) not in seen:
                seen.add(key)
                clicks = list(itertools.compress(row["candidates"], row["labels"] or ()))
                history = ids[np.array(row["history"] + clicks, int)].tolist()
                length = row["history_length"] + len(clicks)
                yield row["user_id"], History.given(history, length, until=row["time"])
