"""A run's metrics, as JSON Lines and as TensorBoard events."""

import json
import shutil
import tempfile
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from bigfair.store.location import Location
from bigfair.store.run import METRICS_FILE, RUN

EVENTS_FOLDER = "tensorboard"


class MetricsLogger:
    """Starts from what the resumed state had logged, so that no step is logged twice."""

    def __init__(self, run: Location, kept_bytes: int) -> None:
        self._run = run
        # Object stores cannot append, so there we write locally and upload with each state.
        self._folder = run.on_disk or Path(tempfile.mkdtemp(prefix="bigfair-"))
        stored = run / METRICS_FILE
        stored.restore()
        kept = stored.read()[:kept_bytes] if stored.is_file() else b""
        kept = kept[: kept.rfind(b"\n") + 1]
        Location.of(self._folder / METRICS_FILE).write(kept)
        RUN.clear(run, EVENTS_FOLDER)
        self._lines = (self._folder / METRICS_FILE).open("ab", buffering=0)
        self._events = SummaryWriter(str(self._folder / EVENTS_FOLDER), flush_secs=30)
        for line in kept.splitlines():
            self._draw(json.loads(line))

    def log(self, step: int, **metrics: float | None) -> None:
        record = {"step": step, **metrics}
        self._lines.write(f"{json.dumps(record)}\n".encode())
        self._draw(record)

    def sync(self) -> int:
        """Make the log last, and return its length in bytes."""
        self._events.flush()
        if not self._run.on_disk:
            (self._run / METRICS_FILE).overwrite((self._folder / METRICS_FILE).read_bytes())
            for name in (events := Location.of(self._folder / EVENTS_FOLDER)).files():
                (self._run / EVENTS_FOLDER / name).write((events / name).read())
        return self._lines.tell()

    def close(self) -> None:
        self._events.close()
        self._lines.close()
        if not self._run.on_disk:
            shutil.rmtree(self._folder)

    def _draw(self, record: dict[str, float | None]) -> None:
        for name, value in record.items():
            if name != "step" and value is not None:
                self._events.add_scalar(name, value, record["step"])
