"""How a service's articles differ from an export's, and what its editors have ruled."""

import itertools
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TypeVar

from typing_extensions import TypedDict

from bigfair.store.records import Record

MOST_EDITS = 100_000  # of each kind

Value = TypeVar("Value")


class Correction(TypedDict, total=False):
    title: str
    abstract: str | None
    category: str | None
    published: datetime | None


class Rule(TypedDict, total=False):
    blocked: bool | None
    pin: int | None
    pin_until: datetime | None


class StoryFields(Record):
    title: str
    abstract: str | None
    category: str | None
    published: datetime | None
    is_dated: bool  # whether the publisher gave that time, which is then an embargo

    def corrected(self, correction: Correction) -> "StoryFields":
        is_dated = bool(correction.get("published", self.is_dated))
        return self.model_copy(update={**correction, "is_dated": is_dated})


class Edits(Record):
    """They apply to any model. Each map is in order of editing, and drops its oldest when full."""

    added: dict[str, StoryFields] = {}
    removed: dict[str, None] = {}
    corrected: dict[str, Correction] = {}  # of articles that came with an export
    rules: dict[str, Rule] = {}

    def then(self, later: "Edits") -> "Edits":
        """Fields are merged here, in the log's order, so that two editors never undo each other."""
        replaced = [*later.added, *later.removed]
        added, corrected = dict(later.added), dict[str, Correction]()
        for news_id, correction in later.corrected.items():
            if news_id in self.added:
                added[news_id] = self.added[news_id].corrected(correction)
            else:
                corrected[news_id] = self.corrected.get(news_id, {}) | correction
        rules = {each: self.rules.get(each, {}) | rule for each, rule in later.rules.items()}
        in_force = {news_id: rule for news_id, rule in rules.items() if any(rule.values())}
        return Edits.model_construct(
            added=_latest(self.added, replaced, added),
            removed=_latest(self.removed, replaced, later.removed),
            corrected=_latest(self.corrected, replaced, corrected),
            rules=_latest(self.rules, rules, in_force),
        )

    def differences(self, other: "Edits") -> list[str]:
        """The ids whose articles may differ. Those that were edited last here come last."""
        ids = [
            *_differences(self.removed, other.removed),
            *_differences(self.corrected, other.corrected),
            *_differences(self.added, other.added),
        ]
        return list(dict.fromkeys(reversed(ids)))[::-1]


def _latest(
    earlier: dict[str, Value], dropped: Iterable[str], later: Mapping[str, Value]
) -> dict[str, Value]:
    if not (known := [each for each in (*dropped, *later) if each in earlier]) and not later:
        return earlier
    joined = earlier.copy()
    for news_id in known:
        joined.pop(news_id, None)
    joined.update(later)
    for news_id in list(itertools.islice(joined, max(len(joined) - MOST_EDITS, 0))):
        del joined[news_id]
    return joined


def _differences(ours: Mapping[str, object], theirs: Mapping[str, object]) -> list[str]:
    if ours is theirs:
        return []
    changed = [each for each in ours if each not in theirs or theirs[each] is not ours[each]]
    return [news_id for news_id in theirs if news_id not in ours] + changed
