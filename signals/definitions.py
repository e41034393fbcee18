"""Every signal, by name. To add one, add it to a list here: docs/guides/extend.md has an example.

A *counted* signal comes from past events. The ETL stores it, and the service computes it from its
live counts with the same function. A *derived* one is computed when a list is ranked. A signal
that a log or a request lacks is NaN. Stored models go by these names, so never reuse one.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from bigfair.core.ragged import Array, Ragged
from bigfair.signals.facts import PAGE, CountFeatures, Likeness, Lists, PoolFeatures
from bigfair.signals.totals import CLICK, REMEMBERED_DAYS, SECONDS_PER_DAY, SHORT_HALF_LIVES, VIEW

GROUPS = ("popularity", "list", "visit", "context", "taste")
POPULARITY, LIST, VISIT, CONTEXT, TASTE = GROUPS
LANGUAGE_MODEL = "language model"

# What a request may lack, besides each segment's value and its page.
READER, SHORT_COUNTS, AUDIENCE_COUNTS = "a reader's id", "short half-lives", "audiences' counts"

_SMALL_SHARE = 1e-5
_SUFFIXES = ("", *(f", {name}" for name in SHORT_HALF_LIVES))  # of names, by half-life

Facts = TypeVar("Facts", CountFeatures, Lists, Likeness, PoolFeatures)


@dataclass(frozen=True)
class Signal(Generic[Facts]):
    name: str
    group: str
    of: Callable[[Facts], Array]  # a value for each candidate
    needs: tuple[str, ...] = ()
    in_list: bool = False  # whether the ranker also gets it as compared with the rest of its list
    is_category: bool = False
    # In a log of clicks only, views are made up, and most signals would tell which ones are.
    survives_sampling: bool = False


_viewless = partial(Signal, survives_sampling=True)  # one that does not rest on views


def _popularity(half_life: int) -> list[Signal[CountFeatures]]:
    suffix, needs = _SUFFIXES[half_life], (SHORT_COUNTS,) if half_life else ()
    signal = partial(Signal, group=POPULARITY, needs=needs, in_list=True)
    return [
        signal(f"click rate{suffix}", of=lambda past: past.rates[:, half_life]),
        signal(f"exposure{suffix}", of=lambda past: past.exposures[:, half_life]),
        signal(f"clicks{suffix}", of=lambda p: 1 + p.clicks[:, half_life], survives_sampling=True),
    ]


# Each of these gives a positive number, and the signal is its logarithm, in half precision.
COUNTED: list[Signal[CountFeatures]] = [
    *(signal for half_life in range(len(_SUFFIXES)) for signal in _popularity(half_life)),
    _viewless(
        "age", POPULARITY, lambda p: 1 + np.minimum(p.age_hours, 24 * REMEMBERED_DAYS), in_list=True
    ),
    Signal("views today", VISIT, lambda past: 1 + past.own.views, (READER,), in_list=True),
    Signal("clicks today", VISIT, lambda past: 1 + past.own.clicks, (READER,)),
    Signal(
        "time since the last view",
        VISIT,
        lambda past: 1 + np.minimum(past.own.seconds_since_view, SECONDS_PER_DAY),
        (READER,),
        in_list=True,
    ),
]


def counted_within(context: str) -> list[Signal[CountFeatures]]:
    """Among the readers who share this one's value of a segment, or this one's kind of page."""
    where = "on this kind of page" if context == PAGE else f"within {context}"
    signal = partial(Signal, group=CONTEXT, needs=(context, AUDIENCE_COUNTS), in_list=True)
    return [
        signal(f"click rate {where}", of=lambda past: past.within[context].rates[:, 0]),
        signal(
            f"share of views {where}",
            of=lambda past: past.within[context].exposures[:, 1] / past.exposures[:, 1],
        ),
    ]


# The popularity mix reads these, in this order. Its own counts wait for the delay, as others' do.
_BY_NAME = {signal.name: signal for signal in COUNTED}
MIX_SIGNALS = [_BY_NAME[name] for name in ("click rate", "exposure", "age")]
MIX_DETAILS: list[Signal[CountFeatures]] = [
    *(_BY_NAME[name + suffix] for suffix in _SUFFIXES[1:] for name in ("click rate", "exposure")),
    Signal("own views", VISIT, lambda past: 1 + past.own.reported_views),
    Signal("own clicks", VISIT, lambda past: 1 + past.own.reported_clicks),
]

DERIVED: list[Signal[Lists]] = [
    _viewless("category", POPULARITY, lambda lists: lists.category, is_category=True),
    Signal("length of the list", LIST, lambda lists: lists.each(lists.shown.lengths)),
    _viewless("hour", CONTEXT, lambda lists: lists.each(lists.hours)),
    _viewless("on an article's page", CONTEXT, lambda lists: lists.on_article_page, needs=(PAGE,)),
    _viewless(
        "category of the page", CONTEXT, lambda lists: lists.has_pages_category, needs=(PAGE,)
    ),
    _viewless("clicks in the history", TASTE, lambda lists: lists.each(lists.history.lengths)),
    _viewless(
        "category's share", TASTE, lambda lists: lists.category_share(lists.history), in_list=True
    ),
    _viewless("clicks of the visit", VISIT, lambda lists: lists.each(lists.recent.lengths)),
    _viewless(
        "category's share of the visit", VISIT, lambda lists: lists.category_share(lists.recent)
    ),
    Signal("is the page", CONTEXT, lambda lists: lists.is_the_page, needs=(PAGE,)),
    Signal("read before", TASTE, lambda lists: lists.is_in_history),
]


def value_of(segment: str) -> Signal[Lists]:
    return _viewless(
        f"value of {segment}",
        CONTEXT,
        lambda lists: lists.each(lists.context[segment]),
        needs=(segment,),
        is_category=True,
    )


# These compare news vectors, which look too good on the encoder's training days. So the trees
# never see them, and their weights are fitted on validation. Each is 0 where it is missing.
LIKENESSES: list[Signal[Likeness]] = [
    Signal("mean likeness to the history", TASTE, lambda like: like.trust * like.mean_to_history),
    Signal(
        "greatest likeness to the history", TASTE, lambda like: like.trust * like.most_to_history
    ),
    Signal("likeness to the visit's clicks", VISIT, lambda like: like.mean_to_recent),
    Signal("likeness to the page", CONTEXT, lambda like: like.to_page),
]


def _shares(half_life: int) -> list[Signal[PoolFeatures]]:
    def share_of(kind: int) -> Callable[[PoolFeatures], Array]:
        return lambda pool: _SMALL_SHARE + pool.shares.sums[:, kind, half_life]

    suffix, needs = _SUFFIXES[half_life], (SHORT_COUNTS,) if half_life else ()
    return [
        _viewless(f"share of the site's clicks{suffix}", POPULARITY, share_of(CLICK), needs),
        Signal(f"share of the site's views{suffix}", POPULARITY, share_of(VIEW), needs),
    ]


# On a front page these take the place of the list's signals. They are logarithms too.
HEAT = "heat"
IN_POOL: list[Signal[PoolFeatures]] = [
    *(signal for half_life in range(len(_SUFFIXES)) for signal in _shares(half_life)),
    _viewless(HEAT, POPULARITY, lambda pool: _SMALL_SHARE + pool.heat),
    _viewless("place by heat", POPULARITY, lambda pool: 1 + pool.place),
    _viewless("time since published", POPULARITY, lambda pool: 1 + pool.hours_since_published),
]


@cache
def counted_signals(
    contexts: tuple[str, ...], is_sampled: bool = False
) -> list[Signal[CountFeatures]]:
    """Those of the ranker. `contexts` are segments' names, and perhaps `PAGE`."""
    signals = [*COUNTED, *(signal for name in contexts for signal in counted_within(name))]
    return [signal for signal in signals if signal.survives_sampling or not is_sampled]


def count(signals: Sequence[Signal[Facts]], facts: Facts) -> dict[str, Array]:
    """Each signal's logarithm by name, in half precision, as a dataset stores it."""
    logs = np.log(np.array([signal.of(facts) for signal in signals], np.float32)).astype(np.float16)
    return dict(zip((signal.name for signal in signals), logs, strict=True))


# A dataset has, for each row, its candidates' values as bytes. The mix's are in `MIX_COLUMNS`.
# Every other signal has a column of its own name, so a file says which it has.
SIGNALS = tuple(signal.name for signal in MIX_SIGNALS)
DETAILS = tuple(signal.name for signal in MIX_DETAILS)  # An older dataset lacks them.
MIX_COLUMNS = {"signals": SIGNALS, "details": DETAILS}
MIX_INPUTS = (*SIGNALS, *DETAILS, "has details")
RECENT_CLICKS = "recent clicks"  # a list of news indexes


def packed(values: Array, lengths: Array) -> pa.Array:
    """From [candidates] or [candidates, signals], one value for each row of `lengths` candidates."""
    width = values.shape[1] if values.ndim == 2 else 1
    return Ragged(values.ravel(), width * lengths).to_bytes(np.float16)


def _unpacked(table: pa.Table, column: str) -> Array:
    values = Ragged.from_bytes(table[column], np.float16).values
    return values.reshape(-1, len(MIX_COLUMNS[column])) if column in MIX_COLUMNS else values


def stored_signals(table: pa.Table, names: Iterable[str]) -> dict[str, Array]:
    """Those that the table has, for all its rows' candidates end to end."""
    found = {name: _unpacked(table, name) for name in names if name in table.column_names}
    for column in MIX_COLUMNS.keys() & table.column_names:
        found.update(zip(MIX_COLUMNS[column], _unpacked(table, column).T, strict=True))
    return found


def stored_mix_inputs(table: pa.Table) -> Array:
    """[candidates, len(MIX_INPUTS)]. Details that are not known are zeros, and marked so."""
    signals = _unpacked(table, "signals")
    inputs = np.zeros((len(signals), len(MIX_INPUTS)), np.float16)
    inputs[:, : len(SIGNALS)] = signals
    if "details" in table.column_names:
        inputs[:, len(SIGNALS) : -1], inputs[:, -1] = _unpacked(table, "details"), 1
    return inputs
