"""From readers' events to sums over readers, for each arm and group.

`events/impressions.py` says what an impression is and which clicks are its own, as for the ETL.
Here is only which impressions count for an experiment.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from bigfair.core.hashing import mix
from bigfair.core.metrics import HEAVY_AND_COLD, is_cold
from bigfair.core.ragged import Array, Ragged, as_array
from bigfair.evaluate.experiment.log import IGNORED, NO_LENGTH, Scope
from bigfair.evaluate.experiment.statistics import Sums
from bigfair.evaluate.plan import UNKNOWN, refuse_too_many_values
from bigfair.events.impressions import Entries, Joined, among, differs, join, last_marked
from bigfair.inputs.roles import segment_role
from bigfair.inputs.rows import DUPLICATES, MIXED, one_value_each
from bigfair.signals.totals import MICROSECONDS_PER_DAY

# For readers with no history_length, by their clicks in the log before they entered.
COUNTED_HEAVY, COUNTED_COLD = "counted heavy", "counted cold"
NO_ARM = "impressions with no arm, left out"
IN_SEVERAL_ARMS = "readers in more than one arm, left out"

_BUCKETS = (*HEAVY_AND_COLD, COUNTED_HEAVY, COUNTED_COLD)
_CLICKS_OF_NOBODY = "clicks with no reader on nothing that was shown, left out"
_OF_AN_ENTRY = ["user", "impression", "time", "click_alone", "clicked"]
_NEVER = 2**62

ByArm = dict[str, Sums]
SumsByGroup = dict[str, ByArm]


class Tally(BaseModel):
    """Sums over some readers, by group and arm. Tallies of different readers can be added."""

    buckets: SumsByGroup = {}
    later: SumsByGroup = {}  # the same readers, with only their clicks after their first 24 hours
    segments: dict[str, SumsByGroup] = {}
    in_several_arms: int = 0  # readers who are counted all the same
    unjoined: Counter[str] = Counter()  # by arm, clicks on what was shown that join no impression
    noted: Counter[str] = Counter()
    days: set[int] = set()  # on which impressions were counted
    began: int = _NEVER  # the first impression's time
    ended: int = 0  # and the last one's
    first_click: int = _NEVER  # in the whole log

    @classmethod
    def of(cls, parts: Iterable["Tally"]) -> "Tally":
        total = cls()
        for part in parts:
            _add_sums(total.buckets, part.buckets)
            _add_sums(total.later, part.later)
            for name, cells in part.segments.items():
                _add_sums(total.segments.setdefault(name, {}), cells)
                refuse_too_many_values(name, len(total.segments[name]))
            total.in_several_arms += part.in_several_arms
            total.unjoined += part.unjoined
            total.noted += part.noted
            total.days |= part.days
            total.began, total.ended = min(total.began, part.began), max(total.ended, part.ended)
            total.first_click = min(total.first_click, part.first_click)
        return total

    @property
    def total(self) -> Sums:
        return Sums.of(added(self.buckets.values()).values())


def added(groups: Iterable[ByArm]) -> ByArm:
    """An arm with no readers has zeros."""
    total = defaultdict[str, Sums](Sums)
    for group in groups:
        for arm, sums in group.items():
            total[arm] = Sums.of([total[arm], sums])
    return total


def _add_sums(cells: SumsByGroup, others: SumsByGroup) -> None:
    for group, by_arm in others.items():
        cells[group] = added([cells.get(group, {}), by_arm])


def tally_events(events: pa.Table, scope: Scope) -> Tally:
    """The table must hold all events of each of its readers, in any order."""
    if not pc.any(events["is_event"]).as_py():
        return Tally()
    # The later keys only break ties, so that the files' order does not matter.
    keys = ["user", "time", "is_event", "click_alone", "history_length", "arm", "experiment"]
    events = events.sort_by([(n, "ascending") for n in (*keys, *map(segment_role, scope.segments))])
    events = _with_our_arms(events, scope).filter(events["is_event"])
    user, ids, time, alone, clicked = map(np.asarray, events.select(_OF_AN_ENTRY).columns)
    news = Ragged(_numbered(events["news"]), np.ones(len(events), np.int64))
    rows = join(Entries(user, ids, time, alone, news, clicked), scope.view_gap)
    events = events.take(rows.entry)
    reader, views = np.cumsum(differs(user[rows.entry])) - 1, rows.views
    heads, noted = _counted_impressions(events, rows, scope)
    # A row that comes again with another arm or experiment is no duplicate.
    told = mix(rows.event, _numbered(events["arm"]), _numbered(events["experiment"]))
    noted[DUPLICATES] = int((~differs(np.sort(told))).sum())

    clicks, was_shown, click_times = rows.clicks(views)
    is_known = ~np.asarray(events["logged_out"])[clicks]
    noted[_CLICKS_OF_NOBODY] = int((~is_known & ~was_shown).sum())
    clicks, was_shown, click_times = clicks[is_known], was_shown[is_known], click_times[is_known]
    noted["clicks on nothing that was shown, which count as history only"] = int((~was_shown).sum())
    first_click = int(click_times.min(initial=_NEVER))
    strays = np.unique(reader[heads[np.asarray(events["strays"])[heads]]])
    if not scope.keeps_strays:
        heads, noted[IN_SEVERAL_ARMS] = heads[~among(reader[heads], strays)], len(strays)
    if not len(heads):
        return Tally(noted=+noted, first_click=first_click)

    # A reader enters the experiment with their first impression that is counted.
    in_order = heads[np.lexsort((rows.entry[heads], reader[heads]))]
    entries = in_order[differs(reader[in_order])]
    entered_at = np.zeros(reader[-1] + 1, np.int64)
    entered_at[reader[entries]] = rows.time[entries]
    is_counted = among(rows.impression[clicks], rows.impression[heads])
    is_before_entry = click_times < entered_at[reader[clicks]]
    earned = clicks[was_shown & is_counted]
    earned = earned[np.unique(rows.pair[earned], return_index=True)[1]]
    later = earned[rows.time[earned] >= entered_at[reader[earned]] + MICROSECONDS_PER_DAY]
    # One for each reader and article that was seen, and that earned no click.
    pair = reader * (int(rows.news.max()) + 1) + rows.news
    seen = views[among(rows.impression[views], rows.impression[heads])]
    astray = clicks[~was_shown & ~is_before_entry]
    astray = astray[np.unique(pair[astray], return_index=True)[1]]
    unjoined = astray[among(pair[astray], pair[seen]) & ~among(pair[astray], pair[earned])]

    def by_reader(some: Array) -> Array:
        counts: Array = np.bincount(reader[some], minlength=reader[-1] + 1)[reader[entries]]
        return counts

    logged = np.asarray(events["history_length"])[entries]
    is_unlogged = logged == NO_LENGTH
    history = np.where(is_unlogged, by_reader(clicks[~is_counted & is_before_entry]), logged)
    buckets = pa.array(_BUCKETS).take(2 * is_unlogged + is_cold(history, scope.cold_threshold))
    arms, terms = events["our_arm"].take(entries), Sums.terms(by_reader(heads), by_reader(earned))
    segments = {}
    for name in scope.segments:
        values = _values_at(entries, views, rows.impression, events[segment_role(name)])
        segments[name] = _sums_by_group(values, arms, terms)
        mixed = f"readers whose first impression has several values of {name}, taken as {MIXED}"
        noted[mixed] = pc.equal(values, MIXED).true_count
    return Tally(
        buckets=_sums_by_group(buckets, arms, terms),
        later=_sums_by_group(buckets, arms, Sums.terms(np.ones_like(entries), by_reader(later))),
        segments=segments,
        in_several_arms=len(strays) if scope.keeps_strays else 0,
        unjoined=Counter(arms.take(np.searchsorted(reader[entries], reader[unjoined])).to_pylist()),
        noted=+noted,
        days=set(np.unique(rows.time[heads] // MICROSECONDS_PER_DAY).tolist()),
        began=int(rows.time[heads].min()),
        ended=int(rows.time[heads].max()),
        first_click=first_click,
    )


def _with_our_arms(events: pa.Table, scope: Scope) -> pa.Table:
    """With each row's arm in this experiment, and whether its reader `strays` into another."""
    user = np.asarray(events["user"])
    arms = events["arm"].combine_chunks()
    ours = pc.if_else(pc.equal(events["experiment"].combine_chunks(), scope.experiment), arms, None)
    if scope.carries_arms:
        named = last_marked(np.asarray(ours.is_valid()), user)
        ours = pc.if_else(arms.is_valid(), ours, ours.take(pa.array(named, mask=named < 0)))
    day = np.asarray(events["time"]) // MICROSECONDS_PER_DAY
    matters = _is_compared(ours) & (scope.since <= day) & (day < scope.until)
    named = np.flatnonzero(matters & (np.asarray(events["is_event"]) | scope.carries_arms))
    strays = user[named[differs(_numbered(ours)[named]) & ~differs(user[named])]]
    return events.append_column("our_arm", ours).append_column("strays", [among(user, strays)])


def _counted_impressions(
    events: pa.Table, rows: Joined, scope: Scope
) -> tuple[Array, Counter[str]]:
    """The first view with an arm of each that counts, and how many others there are for each reason."""
    has_own_arm, has_ours = (np.asarray(events[name].is_valid()) for name in ("arm", "our_arm"))
    heads = rows.heads(views := rows.views)
    noted = Counter[str]()
    day = np.zeros(rows.impression[-1] + 1, np.int64)
    day[rows.impression[heads]] = rows.time[heads] // MICROSECONDS_PER_DAY
    day = day[rows.impression]
    for reason, is_kept in (
        ("impressions before --since, which count as history only", day >= scope.since),
        ("impressions from --until on, left out", day < scope.until),
        ("impressions of logged-out readers, left out", ~np.asarray(events["logged_out"])),
        (NO_ARM, has_own_arm | has_ours),
        ("impressions of other experiments, left out", has_ours),
        ("impressions of --ignore-arm, left out", _is_compared(events["our_arm"])),
    ):
        before, views = len(heads), views[is_kept[views]]
        heads = rows.heads(views)
        noted[reason] = before - len(heads)
    carried = int((~has_own_arm[heads]).sum())
    noted["impressions that keep the arm of their reader's earlier row"] = carried
    return heads, noted


def _is_compared(arms: pa.Array | pa.ChunkedArray) -> Array:
    return np.asarray(pc.not_equal(arms, IGNORED).fill_null(False))


def _values_at(entries: Array, views: Array, number: Array, column: pa.ChunkedArray) -> pa.Array:
    """A segment's value in each of those impressions, from all their views."""
    views = views[among(number[views], number[entries])]
    starts = np.flatnonzero(differs(number[views]))
    values = one_value_each(column.take(views), starts).fill_null(UNKNOWN)
    return values.take(np.searchsorted(number[views[starts]], number[entries]))


def _numbered(column: pa.Array | pa.ChunkedArray) -> Array:
    return np.asarray(as_array(column).dictionary_encode(null_encoding="encode").indices)


def _sums_by_group(groups: pa.Array, arms: pa.ChunkedArray, terms: Array) -> SumsByGroup:
    columns = dict(zip(Sums._fields, np.ascontiguousarray(terms.T), strict=True))
    table = pa.table({"group": groups, "arm": arms, **columns}).group_by(["group", "arm"])
    cells: SumsByGroup = {}
    for row in table.aggregate([(name, "sum") for name in columns]).to_pylist():
        cells.setdefault(row["group"], {})[row["arm"]] = Sums(*(row[f"{n}_sum"] for n in columns))
    return cells
