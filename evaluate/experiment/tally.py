"""From readers' events to sums over readers, for each arm and group.

`events/impressions.py` says what an impression is and which clicks are its own, as for the ETL.
Here is only which impressions count for an experiment.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from bigfair.core.hashing import mix
from bigfair.core.metrics import HEAVY_AND_COLD, is_cold
from bigfair.core.ragged import Array, Ragged, as_array
from bigfair.evaluate.experiment.log import IGNORED, NO_LENGTH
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

SumsByGroup = dict[str, dict[str, Sums]]  # by a group's name, and then by arm


@dataclass(frozen=True)
class TallyScope:
    """What is counted."""

    experiment: str
    since: int  # the first day
    cold_threshold: int
    segments: Sequence[str]
    view_gap: int
    until: float = np.inf  # the day after the last. Clicks on earlier impressions count even then.
    carries_arms: bool = False  # whether a view with no arm has its reader's latest
    keeps_strays: bool = False  # whether readers in several arms count, in the first that they saw


class Tally(BaseModel):
    """Sums over some readers, by group and arm. Tallies of different readers can be added."""

    buckets: SumsByGroup = {}
    later: SumsByGroup = {}  # the same readers, with only their clicks after their first 24 hours
    segments: dict[str, SumsByGroup] = {}
    in_several_arms: int = 0  # readers who are counted all the same
    unjoined: Counter[str] = Counter()  # by arm, clicks on what was shown that join no impression
    noted: Counter[str] = Counter()
    days: set[int] = set()  # on which impressions were counted
    span: tuple[int, int] | None = None  # the first and the last impression's time
    first_click: int | None = None  # in the whole log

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
            times = [*(total.span or ()), *(part.span or ())]
            total.span = (min(times), max(times)) if times else None
            total.first_click = min(
                filter(None, [total.first_click, part.first_click]), default=None
            )
        return total

    def total(self) -> Sums:
        return reduce(
            Sums.plus, (s for arms in self.buckets.values() for s in arms.values()), Sums()
        )


def _add_sums(cells: SumsByGroup, others: SumsByGroup) -> None:
    for group, arms in others.items():
        known = cells.setdefault(group, {})
        for arm, sums in arms.items():
            known[arm] = known.get(arm, Sums()).plus(sums)


def tally_events(events: pa.Table, scope: TallyScope) -> Tally:
    """The table must hold all events of each of its readers, in any order."""
    if not pc.any(events["is_event"]).as_py():
        return Tally()
    events = events.take(_order(events, ["user", "time", "is_event", "click_alone"]))
    events = _with_our_arms(events, scope).filter(events["is_event"])
    rows = join(_entries(events), scope.view_gap)
    events = events.take(rows.entry)
    reader, views = np.cumsum(differs(_column(events, "user"))) - 1, rows.views
    heads, noted = _counted_impressions(events, rows, views, scope)
    # A row that comes again with another arm or experiment is no duplicate.
    told = mix(rows.event, *(_numbered(events[name]) for name in ("arm", "experiment")))
    noted[DUPLICATES] = int((~differs(np.sort(told))).sum())

    clicks, was_shown, click_times = rows.clicks(views)
    is_known = ~_column(events, "logged_out")[clicks]
    noted["clicks with no reader on nothing that was shown, left out"] = int(
        (~is_known & ~was_shown).sum()
    )
    clicks, was_shown, click_times = clicks[is_known], was_shown[is_known], click_times[is_known]
    noted["clicks on nothing that was shown, which count as history only"] = int((~was_shown).sum())
    first_click = int(click_times.min()) if len(clicks) else None
    strays = np.unique(reader[heads[_column(events, "strays")[heads]]])
    if not scope.keeps_strays:
        heads, noted[IN_SEVERAL_ARMS] = heads[~among(reader[heads], strays)], len(strays)
    if not len(heads):
        return Tally(noted=+noted, first_click=first_click)

    def by_reader(some: Array) -> Array:
        counts: Array = np.bincount(reader[some], minlength=reader[-1] + 1)[reader[entries]]
        return counts

    # A reader enters the experiment with their first impression that is counted.
    in_order = heads[np.lexsort((rows.entry[heads], reader[heads]))]
    entries = in_order[differs(reader[in_order])]
    entered_at = np.zeros(reader[-1] + 1, np.int64)
    entered_at[reader[entries]] = rows.time[entries]
    is_counted = among(rows.impression[clicks], rows.impression[heads])
    earned = clicks[was_shown & is_counted]
    earned = earned[np.unique(rows.pair[earned], return_index=True)[1]]
    later = earned[rows.time[earned] >= entered_at[reader[earned]] + MICROSECONDS_PER_DAY]
    past = clicks[~is_counted & (click_times < entered_at[reader[clicks]])]
    astray = clicks[~was_shown & (click_times >= entered_at[reader[clicks]])]
    seen = views[among(rows.impression[views], rows.impression[heads])]
    # One for each reader and article that was seen, and that earned no click.
    pair = reader * (int(rows.news.max()) + 1) + rows.news
    astray = astray[np.unique(pair[astray], return_index=True)[1]]
    unjoined = astray[among(pair[astray], pair[seen]) & ~among(pair[astray], pair[earned])]
    logged = _column(events, "history_length")[entries]
    kind = np.where(
        logged == NO_LENGTH,
        len(HEAVY_AND_COLD) + is_cold(by_reader(past), scope.cold_threshold),
        is_cold(logged, scope.cold_threshold),
    )

    arms, terms = events["our_arm"].take(entries), Sums.terms(by_reader(heads), by_reader(earned))
    buckets = pa.array([*HEAVY_AND_COLD, COUNTED_HEAVY, COUNTED_COLD]).take(kind)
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
        span=(int(rows.time[heads].min()), int(rows.time[heads].max())),
        first_click=first_click,
    )


def _with_our_arms(events: pa.Table, scope: TallyScope) -> pa.Table:
    """With each row's arm in this experiment, and whether its reader `strays` into another."""
    user, arms = _column(events, "user"), events["arm"].combine_chunks()
    ours = pc.if_else(pc.equal(events["experiment"].combine_chunks(), scope.experiment), arms, None)
    if scope.carries_arms:
        named = last_marked(_column(ours.is_valid()), user)
        ours = pc.if_else(arms.is_valid(), ours, ours.take(pa.array(named, mask=named < 0)))
    day = _column(events, "time") // MICROSECONDS_PER_DAY
    is_due = (scope.since <= day) & (day < scope.until)
    matters = _column(pc.not_equal(ours, IGNORED).fill_null(False)) & is_due
    named = np.flatnonzero(matters & (_column(events, "is_event") | scope.carries_arms))
    changes = named[differs(_numbered(ours)[named]) & ~differs(user[named])]
    return events.append_column("our_arm", ours).append_column(
        "strays", [among(user, user[changes])]
    )


def _entries(events: pa.Table) -> Entries:
    reader, name, time, alone = (
        _column(events, n) for n in ("user", "impression", "time", "click_alone")
    )
    news = Ragged(_numbered(events["news"]), np.ones(len(events), np.int64))
    return Entries(reader, name, time, alone, news, _column(events, "clicked"))


def _counted_impressions(
    events: pa.Table, rows: Joined, views: Array, scope: TallyScope
) -> tuple[Array, Counter[str]]:
    """The first view with an arm of each that counts, and how many others there are for each reason."""
    ours, has_own_arm = events["our_arm"], _column(events["arm"].is_valid())
    has_ours, noted = _column(ours.is_valid()), Counter[str]()
    began = rows.heads(views)
    day = np.zeros(rows.impression[-1] + 1, np.int64)
    day[rows.impression[began]] = rows.time[began] // MICROSECONDS_PER_DAY
    day = day[rows.impression]
    left = len(began)
    for reason, is_kept in (
        ("impressions before --since, which count as history only", day >= scope.since),
        ("impressions from --until on, left out", day < scope.until),
        ("impressions of logged-out readers, left out", ~_column(events, "logged_out")),
        (NO_ARM, has_own_arm | has_ours),
        ("impressions of other experiments, left out", has_ours),
        (
            "impressions of --ignore-arm, left out",
            _column(pc.not_equal(ours.fill_null(""), IGNORED)),
        ),
    ):
        views = views[is_kept[views]]
        heads = rows.heads(views)
        noted[reason], left = left - len(heads), len(heads)
    noted["impressions that keep the arm of their reader's earlier row"] = int(
        (~has_own_arm[heads]).sum()
    )
    return heads, noted


def _values_at(entries: Array, views: Array, number: Array, column: pa.ChunkedArray) -> pa.Array:
    """A segment's value in each of those impressions, from all their views."""
    views = views[among(number[views], number[entries])]
    starts = np.flatnonzero(differs(number[views]))
    values = one_value_each(column.take(views), starts).fill_null(UNKNOWN)
    return values.take(np.searchsorted(number[views[starts]], number[entries]))


def _numbered(column: pa.Array | pa.ChunkedArray) -> Array:
    return _column(as_array(column).dictionary_encode(null_encoding="encode").indices)


def _order(events: pa.Table, keys: Sequence[str]) -> pa.Array:
    """Ties are broken by history length, arm and segments, so the files' order does not matter."""
    texts = [field.name for field in events.schema if field.type == pa.string()]
    return pc.sort_indices(events, [(n, "ascending") for n in (*keys, "history_length", *texts)])


def _sums_by_group(
    groups: pa.Array | pa.ChunkedArray, arms: pa.ChunkedArray, terms: Array
) -> SumsByGroup:
    table = pa.table(
        [groups, arms, *np.ascontiguousarray(terms.T)], ["group", "arm", *Sums._fields]
    )
    summed = table.group_by(["group", "arm"]).aggregate([(name, "sum") for name in Sums._fields])
    cells: SumsByGroup = {}
    for row in summed.to_pylist():
        sums = Sums(*(row[f"{name}_sum"] for name in Sums._fields))
        cells.setdefault(row["group"], {})[row["arm"]] = sums
    return cells


def _column(source: pa.Table | pa.Array | pa.ChunkedArray, name: str | None = None) -> Array:
    values: Array = (source if name is None else source[name]).to_numpy(zero_copy_only=False)
    return values
