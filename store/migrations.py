"""What earlier releases stored, brought to today's form as it is read. No stored file changes.

Most versions only add fields, whose defaults stand for their absence, and need nothing here.
tests/stored has an example of every version.
"""

import time
from collections.abc import Collection, Mapping
from datetime import date
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.hashing import WHOLE_AS_FLOAT
from bigfair.core.ragged import Array
from bigfair.core.uris import split_secret
from bigfair.store.tables import TIME

Source = TypeVar("Source")

# Runs up to format 3 hold these settings. Those of a recipe are given as they are when off.
_RECIPES = {
    "window": 0,
    "backward_share": 1,
    "group_by_user": False,
    "drop_to_cold": False,
    "student_loss": "distillation",
    "cold_weight": 1,
}
_RETIRED_SETTINGS = {*_RECIPES, "encoder_lr", "popularity_mix"}


def events_with_whole_ids(table: pa.Table) -> pa.Table:
    """The histories and open events of a dataset of format 1 kept an id 7.0 apart from 7."""
    for place, name in enumerate(table.column_names):
        if name in ("user_id", "impression_id", "news_ids"):
            # Articles stand one to a line, and an id that we made ends in an instant.
            is_list = name == "news_ids"
            pattern = f"(?m)^{WHOLE_AS_FLOAT}()$" if is_list else rf"^{WHOLE_AS_FLOAT}(@\d+)?$"
            whole = pc.replace_substring_regex(table[name], pattern, r"\1\2")
            table = table.set_column(place, name, whole)
    return table


def news_with_whole_ids(news: pa.Table) -> pa.Table:
    """Likewise an article 7.0 becomes 7, at the same index, unless there is a 7 already."""
    ids = news["news_id"].combine_chunks()
    whole = pc.replace_substring_regex(ids, f"^{WHOLE_AS_FLOAT}$", r"\1")
    return news.set_column(1, "news_id", pc.if_else(pc.is_in(whole, ids), ids, whole))


def ingestion_reopened(
    day: int, before: dict[str, Any], present: Collection[str]
) -> dict[str, Any]:
    """A stray event moved a dataset of format 1 on to its own day for good.

    The days from `day` on are open again, so the `present` files that hold any are read again.
    """
    no_longer_late = sum(
        rows
        for key, source in before["sources"].items()
        for each, rows in source["rows_by_day"].items()
        if key in present and day <= each < before["settled"]
    )
    return before | {
        "end": day,
        "settled": day,
        "late_rows": max(before["late_rows"] - no_longer_late, 0),
        "current_news": {each: file for each, file in before["current_news"].items() if each < day},
    }


def sources_without_secrets(sources: dict[str, Source]) -> dict[str, Source]:
    """Datasets of formats 1 and 2 kept them in the names, and listed a file again for each token.

    Stored events refer to a source by its place, so such repeats stay, under other names.
    """
    names = [split_secret(name)[0] for name in sources]
    last = {name: place for place, name in enumerate(names)}
    return {
        name if last[name] == place else f"{name} ({place})": source
        for place, (name, source) in enumerate(zip(names, sources.values(), strict=True))
    }


def settings_without_secret(settings: dict[str, Any]) -> dict[str, Any]:
    """Runs of formats 1 and 2 kept the one in a warm start's URI."""
    source = settings.get("init_from")
    return settings | {"init_from": split_secret(source)[0]} if source else settings


def settings_in_use(settings: dict[str, Any]) -> dict[str, Any]:
    """A run's, without those that no longer exist."""
    return {name: value for name, value in settings.items() if name not in _RETIRED_SETTINGS}


def retired_recipe(settings: dict[str, Any]) -> list[str]:
    """The approximations and remedies that a run began with, and that no longer exist."""
    return [name for name, off in _RECIPES.items() if settings.get(name, off) != off]


def predates_remedy(settings: dict[str, Any]) -> bool:
    """Whether a run began when no preset scored by cosine or averaged its weights."""
    return "cosine_scale" not in settings


def state_with_one_optimizer(index: dict[str, Any]) -> dict[str, Any]:
    """Up to format 3, a run might update its encoder once for several steps, with its own counters.

    Those hold the loss scale, and their fewer updates only make Adam more careful.
    """
    encoder = index.get("encoder") or {}
    return index | encoder if encoder.get("updates") else index


def news_with_dates(news: pa.Table, day_after_logs: date | None) -> pa.Table:
    """Models of format 1 have no dates, and those of format 2 do not say which the user gave.

    A time after the end of the logs cannot be a first view.
    """
    if "published" not in news.column_names:
        news = news.append_column("published", pa.nulls(len(news), TIME))
    if "is_dated" in news.column_names:
        return news
    end = np.datetime64(day_after_logs or time.time_ns() // 1_000, "us")
    return news.append_column("is_dated", [news["published"].to_numpy() >= end])


def snapshot_with_visits(arrays: Mapping[str, Array]) -> Mapping[str, Array]:
    """A service's state of format 1 has the minute of each report, and not its event's time."""
    if "readers/keys" not in arrays:
        return arrays
    cells_and_times = np.frombuffer(arrays["readers/reports"].tobytes(), "<i8").reshape(-1, 2)
    retimed = cells_and_times * [1, 60 * 10**6] - [0, int(arrays["delay"][0]) * 10**6]
    visits = {f"visits/{name}": arrays[f"readers/{name}"] for name in ("keys", "ends")}
    return {**arrays, **visits, "visits/reports": retimed.astype("<i8").ravel().view(np.uint8)}


def spellings_of(user_id: str) -> list[str]:
    """Up to its format 3, a service's state kept the reader 7.0 apart from 7."""
    return [user_id, f"{user_id}.0"] if user_id.isdecimal() else [user_id]
