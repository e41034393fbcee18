"""One log for all that readers do, with a column that tells views from clicks and from the rest."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.inputs.rows import Rows
from bigfair.inputs.values import names_of

# Rows with one impression id belong together, and a click belongs to a view, within this time.
PATIENCE = 6 * 3_600 * 10**6
OTHER_TYPE = "events of another type"

_MOST_NAMED = 20


@dataclass(frozen=True)
class EventTypes:
    views: Sequence[str]
    clicks: Sequence[str]

    @classmethod
    def of(cls, views: Sequence[str], clicks: Sequence[str]) -> "EventTypes":
        """Letter case does not count."""
        types = cls(*(sorted({each.strip().lower() for each in some}) for some in (views, clicks)))
        if both := set(types.views) & set(types.clicks):
            raise InputError(f"{min(both)} is both a --view-event and a --click-event. Choose one.")
        return types

    def __bool__(self) -> bool:
        return bool(self.views or self.clicks)

    def sort(self, rows: Rows) -> tuple[pa.Array, pa.Array, Counter[str]]:
        """Whether each row is a view, whether it is a click, and a count of the other sound rows."""
        types = types_of(rows)
        is_view, is_click = (
            pc.is_in(types, pa.array(some, pa.string())) for some in (self.views, self.clicks)
        )
        others = types.filter(pc.and_not(rows.reasons.is_null(), pc.or_(is_view, is_click)))
        counts = dict(
            zip(*(each.to_pylist() for each in pc.value_counts(others).flatten()), strict=True)
        )
        if len(counts) > _MOST_NAMED:
            return is_view, is_click, Counter({f"{OTHER_TYPE}, left out": len(others)})
        named = {f"{OTHER_TYPE} ({name or 'none':.40}), left out": n for name, n in counts.items()}
        return is_view, is_click, Counter(named)


def types_of(rows: Rows) -> pa.Array:
    return pc.utf8_lower(pc.utf8_trim_whitespace(names_of(rows, "event")))
