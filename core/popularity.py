"""An article's popularity as three signals. The ETL and an exported model share this formula."""

import numpy as np
import pyarrow as pa

from bigfair.core.ragged import Array, Ragged

SIGNALS = ("click rate", "exposure", "age")
HALF_LIFE_HOURS = 12
REMEMBERED_DAYS = 7
# An article that nobody has seen counts as one with this record, about MIND's mean click rate.
PRIOR_CLICKS, PRIOR_VIEWS = 1, 25

MINUTES_PER_DAY = 1_440
# The kinds of report. An unlabelled view adds to an article's exposure, but not to its click rate.
CLICK, VIEW, UNLABELLED_VIEW = KINDS = range(3)


def growth(minutes: Array | int) -> Array:
    """What a later report weighs against an earlier one."""
    return np.exp2(np.divide(minutes, 60 * HALF_LIFE_HOURS))


def signals_of(clicks: Array, views: Array, exposure: Array, age_hours: Array) -> Array:
    """[articles, 3], all zero for an unseen one. `views` are the exposures with a known outcome."""
    rate = (1 + clicks / PRIOR_CLICKS) / (1 + views / PRIOR_VIEWS)
    age = np.minimum(age_hours, 24 * REMEMBERED_DAYS)
    signals: Array = np.log(np.stack([rate, 1 + exposure, 1 + age], -1), dtype=np.float32)
    return signals.astype(np.float16)


def pack_signals(signals: Array, lengths: Array) -> pa.Array:
    """One binary value for each row of `lengths` candidates."""
    return Ragged(signals.ravel(), len(SIGNALS) * lengths).to_bytes(np.float16)


def unpack_signals(packed: pa.Array | pa.ChunkedArray) -> Array:
    """[candidates, 3], of all rows end to end."""
    return Ragged.from_bytes(packed, np.float16).values.reshape(-1, len(SIGNALS))
