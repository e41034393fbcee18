"""A dataset's impressions as the requests and events of a live service."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bigfair.store import Dataset
from bigfair.store.run import Run, default_step
from bigfair.store.scores import row_groups
from bigfair.store.tables import IMPRESSIONS

Impression = dict[str, Any]


def impressions_in(dataset: Dataset, split: str) -> list[Impression]:
    """In order of time, with news ids, and with each one's page and context."""
    ids, rows = dataset.read_news(["news_id"])["news_id"].to_pylist(), []
    for group in row_groups(dataset.location, dataset.parts(split)):
        own, pages = group.read(IMPRESSIONS.names).to_pylist(), group.pages()
        segments = group.segments(dataset.manifest.segments).to_pydict()
        for number, row in enumerate(own):
            row |= {name: [ids[index] for index in row[name]] for name in ("history", "candidates")}
            row["page"] = None if pages is None else pages[number].as_py()
            row["context"] = {name: values[number] for name, values in segments.items()}
        rows += own
    return sorted(rows, key=lambda row: row["time"])


def first_test_day(run: Run) -> list[Impression]:
    """With the scores that `score` gave."""
    dataset = run.dataset()
    stored = run.scores(dataset.identity("test"), default_step(run)).read().to_pylist()
    scores = {(row["source_row"], row["impression_id"]): row["scores"] for row in stored}
    rows = impressions_in(dataset, "test")
    return [
        row | {"scores": scores[row["source_row"], row["impression_id"]]}
        for row in rows
        if row["time"].date() == rows[0]["time"].date()
    ]


def earlier_that_day(dataset: Dataset, first: Impression) -> list[dict[str, Any]]:
    """The events of other splits on the first test day, which a live service would have seen."""
    rows = (row for split in ("train", "valid") for row in impressions_in(dataset, split))
    return [e for row in rows if row["time"].date() >= first["time"].date() for e in events_of(row)]


def without_the_test(dataset: Dataset, out: Path) -> Path:
    """A copy, as it was before the test split's first impression."""
    copy = Dataset.open(shutil.copytree(dataset.location.path, out))
    manifest, popularity = copy.manifest, copy.require_popularity()
    parts = [part for part in manifest.parts if part.split != "test"]
    last = max(part.day_number for part in parts)
    days = {day: each for day, each in popularity.days.items() if day <= last}
    # Without its stored reports, an export counts the last day again, and leaves the test's out.
    earlier = popularity.model_copy(update={"days": days, "reports": {}})
    changes = {"parts": parts, "popularity": earlier}
    manifest.model_copy(update=changes).write(copy.location / "manifest.json")
    return out


def events_of(impression: Impression) -> list[dict[str, Any]]:
    shared = {name: impression[name] for name in ("user_id", "impression_id", "page", "context")}
    return [
        {
            "news_id": news_id,
            "time": impression["time"].isoformat(),
            "clicked": bool(label),
            **shared,
        }
        for news_id, label in zip(impression["candidates"], impression["labels"], strict=True)
    ]


def question_of(impression: Impression) -> dict[str, Any]:
    asked = {
        name: impression[name] for name in ("history", "candidates", "user_id", "page", "context")
    }
    return asked | {"time": impression["time"].isoformat(), "top": len(impression["candidates"])}


def replay(day: list[Impression], replicas: list) -> Iterator[list[float]]:
    """Each impression is asked of one replica, and then told to the next."""
    for number, impression in enumerate(day):
        asked, told = (replicas[(number + turn) % len(replicas)] for turn in (0, 1))
        answer = asked.call("POST", "/recommend", question_of(impression))
        told.call("POST", "/events", {"events": events_of(impression)})
        scores = {each["news_id"]: each["score"] for each in answer["recommendations"]}
        yield [scores[news_id] for news_id in impression["candidates"]]
