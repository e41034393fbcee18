"""How a service's articles differ from an export's, and what its editors have ruled."""

import itertools
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, TypeVar

from typing_extensions import TypedDict

from bigfair.store.documents import Record

MOST_ADDED = 100_000

Value = TypeVar("Value")


class Correction(TypedDict, total=False):
    title: str
    abstract: str | None
    category: str | None
    tags: list[str] | None
    data: str | None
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
    tags: list[str] | None = None
    data: str | None = None  # a JSON object

    def corrected(self, correction: Correction) -> "StoryFields":
        is_dated = bool(correction.get("published", self.is_dated))
        return self.model_copy(update={**correction, "is_dated": is_dated})

    @property
    def texts(self) -> Correction:
        texts = Correction(title=self.title, abstract=self.abstract, category=self.category)
        return texts | {"tags": self.tags, "data": self.data}

    def as_correction(self) -> Correction:
        return self.texts | {"published": self.published} if self.is_dated else self.texts


class Edits(Record):
    """They apply to any model. Each map is in order of editing.

    Only `added` drops its oldest when it is full, since by then exports have them.
    """

    added: dict[str, StoryFields] = {}
    removed: dict[str, None] = {}
    corrected: dict[str, Correction] = {}  # for an export's article, unless `added` has the id
    rules: dict[str, Rule] = {}
    times: dict[str, int] = {}  # the microsecond of each id's last change

    def then(self, later: "Edits", now: int) -> "Edits":
        """Fields are merged here, in the log's order, so that two editors never undo each other."""
        added, corrected = dict(later.added), dict[str, Correction]()
        for news_id, correction in later.corrected.items():
            corrected[news_id] = self.corrected.get(news_id, {}) | correction
            if news_id in self.added:
                added.setdefault(news_id, self.added[news_id].corrected(correction))
        for news_id, story in later.added.items():
            is_edited = news_id in self.corrected or news_id in self.removed
            if is_edited or self.added.get(news_id, story) != story:
                corrected[news_id] = story.as_correction()
        rules = {each: self.rules.get(each, {}) | rule for each, rule in later.rules.items()}
        # A block that is lifted stays a rule, since an export may have the block.
        in_force = {i: rule for i, rule in rules.items() if any(rule.values()) or "blocked" in rule}
        after = Edits.model_construct(
            added=_latest(self.added, (), added, MOST_ADDED),
            removed=_latest(self.removed, later.added, later.removed),
            corrected=_latest(self.corrected, (), corrected),
            rules=_latest(self.rules, rules, in_force),
        )
        changed = (each for each in later.ids() if after._of(each) != self._of(each))
        times = {each: max(now, self.times.get(each, 0) + 1) for each in changed}
        return after.model_copy(update={"times": _latest(self.times, (), times)})

    def later_than(self, other: "Edits") -> "Edits":
        """All that these hold of the ids that were changed later here."""
        ids = {each for each, time in self.times.items() if time > other.times.get(each, 0)}
        maps: Any = {name: {i: v for i, v in each.items() if i in ids} for name, each in self}
        return Edits.model_construct(**maps)

    def with_restored(self, lost: "Edits") -> "Edits":
        """`lost` are edits that the store once had. They undo none that came after them."""
        later = lost.later_than(self)
        maps: Any = {
            name: _latest(own, later.times, theirs, MOST_ADDED if name == "added" else None)
            for (name, own), (_, theirs) in zip(self, later, strict=True)
        }
        return Edits.model_construct(**maps)

    def ids(self) -> list[str]:
        return [*self.added, *self.removed, *self.corrected, *self.rules]

    def _of(self, news_id: str) -> tuple[object, ...]:
        maps = self.added, self.corrected, self.rules
        return news_id in self.removed, *(each.get(news_id) for each in maps)

    def differences(self, other: "Edits") -> list[str]:
        """The ids whose articles may differ. Those that were edited last here come last."""
        ids = [
            *_differences(self.removed, other.removed),
            *_differences(self.corrected, other.corrected),
            *_differences(self.added, other.added),
        ]
        return list(dict.fromkeys(reversed(ids)))[::-1]


def _latest(
    earlier: dict[str, Value],
    dropped: Iterable[str],
    later: Mapping[str, Value],
    most: int | None = None,
) -> dict[str, Value]:
    if not (known := [each for each in (*dropped, *later) if each in earlier]) and not later:
        return earlier
    joined = earlier.copy()
    for news_id in known:
        joined.pop(news_id, None)
    joined.update(later)
    for news_id in list(itertools.islice(joined, max(len(joined) - most, 0) if most else 0)):
        del joined[news_id]
    return joined


def _differences(ours: Mapping[str, object], theirs: Mapping[str, object]) -> list[str]:
    if ours is theirs:
        return []
    changed = [each for each in ours if each not in theirs or theirs[each] is not ours[each]]
    return [news_id for news_id in theirs if news_id not in ours] + changed
