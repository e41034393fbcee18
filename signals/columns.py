"""Counted signals as a dataset's files hold them: for each row, its candidates' values as bytes.

The popularity mix's are in the columns `signals` and `details`. Every other one has a column of
its own name, so a file says which it has.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from bigfair.core.ragged import Array, Ragged
from bigfair.signals.definitions import MIX_DETAILS, MIX_SIGNALS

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
