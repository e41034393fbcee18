"""A candidate's popularity as signals. The ETL and a live recommender share these formulas."""

import numpy as np
import pyarrow as pa

from bigfair.core.ragged import Array, Ragged

SIGNALS = ("click rate", "exposure", "age")
HALF_LIFE_HOURS = 12
REMEMBERED_DAYS = 7
# An article that nobody has seen counts as one with this record, about MIND's mean click rate.
PRIOR_CLICKS, PRIOR_VIEWS = 1, 25

# The *details* say more, but an older dataset lacks them, and a caller need not keep them.
SHORT_HALF_LIVES = {"3h": 3.0, "30m": 0.5}
HALF_LIVES = (HALF_LIFE_HOURS, *SHORT_HALF_LIVES.values())
DETAILS = (
    *(f"{signal}, {name}" for name in SHORT_HALF_LIVES for signal in SIGNALS[:2]),
    "own views",
    "own clicks",
)
MIX_INPUTS = (*SIGNALS, *DETAILS, "has details")

USUAL_DELAY_SECONDS = 600
MICROSECONDS_PER_MINUTE = 60 * 10**6
MINUTES_PER_DAY = 1_440
# The kinds of report. An unlabelled view adds to an article's exposure, but not to its click rate.
CLICK, VIEW, UNLABELLED_VIEW = KINDS = range(3)


def growth(minutes: Array | int) -> Array:
    """[..., half-lives]: what a later report weighs against an earlier one."""
    weights: Array = np.exp2(np.divide.outer(minutes, 60 * np.array(HALF_LIVES)))
    return weights


def signals_of(sums: Array, age_hours: Array, own: Array) -> tuple[Array, Array]:
    """The signals and the details, each as [candidates, ...] and all zero for an unseen article.

    `sums` is [candidates, kinds, half-lives]. `own` is [candidates, 2]: how often the reader
    has seen and has clicked the candidate that day.
    """
    clicks, views, unlabelled = (sums[:, kind] for kind in KINDS)
    rates = (1 + clicks / PRIOR_CLICKS) / (1 + views / PRIOR_VIEWS)
    exposures = 1 + (views + unlabelled)
    age = np.minimum(age_hours, 24 * REMEMBERED_DAYS)
    short = [each[:, n] for n in range(1, len(HALF_LIVES)) for each in (rates, exposures)]
    return _logs([rates[:, 0], exposures[:, 0], 1 + age]), _logs([*short, *(1 + own.T)])


def _logs(columns: list[Array]) -> Array:
    logs: Array = np.log(np.stack(columns, -1, dtype=np.float32)).astype(np.float16)
    return logs


def mix_inputs(signals: Array, details: Array | None) -> Array:
    """[candidates, len(MIX_INPUTS)]. Details that are not known are zeros, and marked so."""
    inputs = np.zeros((len(signals), len(MIX_INPUTS)), np.float16)
    inputs[:, : len(SIGNALS)] = signals
    if details is not None:
        inputs[:, len(SIGNALS) : -1] = details
        inputs[:, -1] = 1
    return inputs


def pack_signals(signals: Array, lengths: Array) -> pa.Array:
    """One binary value for each row of `lengths` candidates."""
    return Ragged(signals.ravel(), signals.shape[1] * lengths).to_bytes(np.float16)


def unpack_signals(packed: pa.Array | pa.ChunkedArray, width: int = len(SIGNALS)) -> Array:
    """[candidates, width], of all rows end to end."""
    return Ragged.from_bytes(packed, np.float16).values.reshape(-1, width)


def stored_mix_inputs(table: pa.Table) -> Array:
    """From the stored column `signals`, and from `details` if there is one."""
    has_details = "details" in table.column_names
    details = unpack_signals(table["details"], len(DETAILS)) if has_details else None
    return mix_inputs(unpack_signals(table["signals"]), details)
