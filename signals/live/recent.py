"""What each recent impression or reader has reported, within a fixed amount of memory."""

import struct
from collections import OrderedDict
from collections.abc import Iterable, Mapping

import numpy as np

from bigfair.core.ragged import Array

MOST_BYTES = 64 * 2**20
MOST_REPORTS_OF_ONE = 4_096  # More are a bot's, or come from an impression id that never changes.

_REPORT = struct.Struct("<qq")  # a cell and a time
_BYTES_OF_AN_ENTRY = 180  # what Python spends on a key, its links and an empty value


class RecentReports:
    """When it is full, the keys that have been quiet the longest are forgotten."""

    def __init__(self, share: float = 1, most_of_one: int = MOST_REPORTS_OF_ONE) -> None:
        """`share` is of the usual amount."""
        self._most_bytes, self._most_of_one = share * MOST_BYTES, most_of_one
        self._packed: OrderedDict[int, bytes] = OrderedDict()
        self._bytes = 0

    def of(self, key: int) -> Array:
        """[reports, 2]: each one's cell and time, in the order of their arrival."""
        return np.frombuffer(self._packed.get(key, b""), "<i8").reshape(-1, 2)

    def add(self, key: int, reports: Iterable[tuple[int, int]]) -> None:
        self._append(key, b"".join(_REPORT.pack(*each) for each in reports))

    def keys(self) -> Array:
        return np.fromiter(self._packed, np.int64)

    def pop(self, key: int) -> Array:
        reports = self.of(key)
        if self._packed.pop(key, None):
            self._bytes -= _BYTES_OF_AN_ENTRY + reports.nbytes
        return reports

    def move(self, key: int, to: int) -> None:
        if len(reports := self.pop(key)):
            self._append(to, reports.tobytes())

    def _append(self, key: int, packed: bytes) -> None:
        # Requests read without a lock, so a key must never be away for a moment.
        before = self._packed.get(key, b"")
        self._packed[key] = after = (before + packed)[-self._most_of_one * _REPORT.size :]
        self._packed.move_to_end(key)
        self._bytes += len(after) - len(before) + (0 if before else _BYTES_OF_AN_ENTRY)
        while self._bytes > self._most_bytes:
            _, forgotten = self._packed.popitem(last=False)
            self._bytes -= _BYTES_OF_AN_ENTRY + len(forgotten)

    def to_arrays(self, name: str) -> dict[str, Array]:
        keys, packed = [], []
        # One call that walked them all would hold the interpreter, and so every request, meanwhile.
        for key, reports in self._packed.items():
            keys.append(key)
            packed.append(reports)
        return {
            f"{name}/keys": np.array(keys, np.int64),
            f"{name}/ends": np.fromiter(map(len, packed), np.int64).cumsum(),
            f"{name}/reports": np.frombuffer(b"".join(packed), np.uint8),
        }

    def load(self, arrays: Mapping[str, Array], name: str) -> "RecentReports":
        """Take in what `to_arrays` gave, if that is there."""
        if f"{name}/keys" in arrays:
            packed, start = arrays[f"{name}/reports"].tobytes(), 0
            keys, ends = arrays[f"{name}/keys"].tolist(), arrays[f"{name}/ends"].tolist()
            for key, end in zip(keys, ends, strict=True):
                self._append(key, packed[start:end])
                start = end
        return self
