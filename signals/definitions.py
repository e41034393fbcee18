"""Every signal, by name. To add one, add it to a list here: docs/guides/extend.md has an example.

A *counted* signal comes from past events. The ETL stores it, and the service computes it from its
live counts with the same function. A *derived* one is computed when a list is ranked. A signal
that a log or a request lacks is NaN. Stored models go by these names, so never reuse one.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from bigfair.core.ragged import Array, Ragged
from bigfair.signals.facts import PAGE, CountFeatures, Likeness, Lists, PoolFeatures
from bigfair.signals.totals import REMEMBERED_DAYS, SECONDS_PER_DAY, VIEW

POPULARITY, LIST, VISIT, CONTEXT, TASTE = GROUPS = (
    "popularity",
    "list",
    "visit",
    "context",
    "taste",
)
LANGUAGE_MODEL = "language model"

# What a request may lack, besides each segment's value and its page.
READER, SHORT_COUNTS, AUDIENCE_COUNTS = "a reader's id", "short half-lives", "audiences' counts"

_SMALL_SHARE = 1e-5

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


def _popularity(suffix: str, half_life: int) -> list[Signal[CountFeatures]]:
    needs = (SHORT_COUNTS,) if half_life else ()
    return [
        Signal(f"click rate{suffix}", POPULARITY, lambda p: p.rates[:, half_life], needs, True),
        Signal(f"exposure{suffix}", POPULARITY, lambda p: p.exposures[:, half_life], needs, True),
        Signal(
            f"clicks{suffix}",
            POPULARITY,
            lambda past: 1 + past.clicks[:, half_life],
            needs,
            in_list=True,
            survives_sampling=True,
        ),
    ]


# Each of these gives a positive number, and the signal is its logarithm, in half precision.
COUNTED: list[Signal[CountFeatures]] = [
    *_popularity("", 0),
    *_popularity(", 3h", 1),
    *_popularity(", 30m", 2),
    Signal(
        "age",
        POPULARITY,
        lambda past: 1 + np.minimum(past.age_hours, 24 * REMEMBERED_DAYS),
        in_list=True,
        survives_sampling=True,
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
    needs = (context, AUDIENCE_COUNTS)
    where = "on this kind of page" if context == PAGE else f"within {context}"
    return [
        Signal(
            f"click rate {where}", CONTEXT, lambda p: p.within[context].rates[:, 0], needs, True
        ),
        Signal(
            f"share of views {where}",
            CONTEXT,
            lambda past: past.within[context].exposures[:, 1] / past.exposures[:, 1],
            needs,
            in_list=True,
        ),
    ]


# The popularity mix reads these, in this order. Its own counts wait for the delay, as others' do.
_BY_NAME = {signal.name: signal for signal in COUNTED}
MIX_SIGNALS = [_BY_NAME[name] for name in ("click rate", "exposure", "age")]
MIX_DETAILS: list[Signal[CountFeatures]] = [
    *(
        _BY_NAME[f"{name}, {hours}"]
        for hours in ("3h", "30m")
        for name in ("click rate", "exposure")
    ),
    Signal("own views", VISIT, lambda past: 1 + past.own.reported_views),
    Signal("own clicks", VISIT, lambda past: 1 + past.own.reported_clicks),
]


def _derived(name: str, group: str, of: Callable[[Lists], Array], **more: object) -> Signal[Lists]:
    return Signal(name, group, of, survives_sampling=True, **more)  # type: ignore[arg-type]


DERIVED: list[Signal[Lists]] = [
    _derived("category", POPULARITY, lambda lists: lists.category, is_category=True),
    Signal("length of the list", LIST, lambda lists: lists.each(lists.shown.lengths)),
    _derived("hour", CONTEXT, lambda lists: lists.each(lists.hours)),
    _derived("on an article's page", CONTEXT, lambda lists: lists.on_article_page, needs=(PAGE,)),
    _derived(
        "category of the page", CONTEXT, lambda lists: lists.has_pages_category, needs=(PAGE,)
    ),
    _derived("clicks in the history", TASTE, lambda lists: lists.each(lists.history.lengths)),
    _derived(
        "category's share", TASTE, lambda lists: lists.category_share(lists.history), in_list=True
    ),
    _derived("clicks of the visit", VISIT, lambda lists: lists.each(lists.recent.lengths)),
    _derived(
        "category's share of the visit", VISIT, lambda lists: lists.category_share(lists.recent)
    ),
    Signal("is the page", CONTEXT, lambda lists: lists.is_the_page, needs=(PAGE,)),
    Signal("read before", TASTE, lambda lists: lists.is_in_history),
]


def value_of(segment: str) -> Signal[Lists]:
    return _derived(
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


def _shares(suffix: str, half_life: int) -> list[Signal[PoolFeatures]]:
    needs = (SHORT_COUNTS,) if half_life else ()
    return [
        Signal(
            f"share of the site's clicks{suffix}",
            POPULARITY,
            lambda standing: _SMALL_SHARE + standing.shares.clicks[:, half_life],
            needs,
            survives_sampling=True,
        ),
        Signal(
            f"share of the site's views{suffix}",
            POPULARITY,
            lambda standing: _SMALL_SHARE + standing.shares.sums[:, VIEW, half_life],
            needs,
        ),
    ]


def _in_pool(name: str, of: Callable[[PoolFeatures], Array]) -> Signal[PoolFeatures]:
    return Signal(name, POPULARITY, of, survives_sampling=True)


# On a front page these take the place of the list's signals. They are logarithms too.
HEAT = "heat"
IN_POOL: list[Signal[PoolFeatures]] = [
    *_shares("", 0),
    *_shares(", 3h", 1),
    *_shares(", 30m", 2),
    _in_pool(HEAT, lambda standing: _SMALL_SHARE + standing.heat),
    _in_pool("place by heat", lambda standing: 1 + standing.place),
    _in_pool("time since published", lambda standing: 1 + standing.hours_since_published),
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


def mix_inputs(signals: Array, details: Array | None) -> Array:
    """[candidates, len(MIX_INPUTS)]. Details that are not known are zeros, and marked so."""
    inputs = np.zeros((len(signals), len(MIX_INPUTS)), np.float16)
    inputs[:, : len(SIGNALS)] = signals
    if details is not None:
        inputs[:, len(SIGNALS) : -1] = details
        inputs[:, -1] = 1
    return inputs


def stored_mix_inputs(table: pa.Table) -> Array:
    details = _unpacked(table, "details") if "details" in table.column_names else None
    return mix_inputs(_unpacked(table, "signals"), details)
