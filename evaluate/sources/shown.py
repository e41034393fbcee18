"""Impressions as the kernel takes them, and what it must know beside them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.hashing import hash_text
from bigfair.core.position import PositionEffect
from bigfair.core.ragged import Array, Ragged
from bigfair.evaluate.sources.segments import Buckets, Segment

# Lists travel as bytes, which Spark moves far faster.
BASICS = pa.schema(
    {
        "user": pa.int64(),  # a hash, by which intervals resample
        "logged_out": pa.bool_(),
        "history_length": pa.int32(),
        "labels": pa.binary(),  # int8
        "positions": pa.binary(),  # int16; null or absent unless the plan allows for them
    }
)
# A selected checkpoint's impressions have these too. A table may lack the last two.
DETAILS = pa.schema(
    {
        "impression": pa.int64(),  # a hash
        "values": pa.binary(),  # int16: the number of its value in each of the plan's segments
        "example": pa.int8(),  # its number among the examples, or -1
        "news": pa.binary(),  # int32: each candidate's place in the plan's news
        "time": pa.int64(),
    }
)
SHOWN = pa.schema([*BASICS, *DETAILS])

NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class CountingPlan:
    buckets: Buckets
    segments: Sequence[Segment]
    news_hashes: Array
    first_seen: Array  # when each article was published or first seen, in microseconds
    position_effect: PositionEffect | None = None
    scrolling: float = 1.0  # as `estimate_scrolling` finds it, if there is an effect


@dataclass(frozen=True)
class ScoredBatch:
    source: int  # which table of scores; the first has details, and its users are counted
    shown: pa.Table
    scores: Array  # of all candidates, end to end


def user_keys(users: pa.Array, impressions: pa.Array) -> Array:
    """Logged-out readers cannot be told apart, so each of their impressions is resampled alone."""
    return hash_text(pc.coalesce(users, pc.binary_join_element_wise("\n", impressions, "")))


def basics_of(impressions: pa.Table, positions: Ragged | None = None) -> dict[str, object]:
    """`BASICS` of stored impressions or scores."""
    users = user_keys(impressions["user_id"], impressions["impression_id"])
    return {
        "user": users.view(np.int64),
        "logged_out": impressions["user_id"].is_null(),
        "history_length": impressions["history_length"],
        "labels": Ragged.from_arrow(impressions["labels"]).to_bytes(np.int8),
        "positions": pa.nulls(len(impressions), pa.binary())
        if positions is None
        else positions.to_bytes(np.int16),
    }


def packed_values(numbers: Sequence[Array], impressions: int) -> pa.Array:
    """`values`, from an array for each segment."""
    flat = np.array(numbers, np.int16).T.ravel()
    return Ragged(flat, np.full(impressions, len(numbers))).to_bytes(np.int16)
