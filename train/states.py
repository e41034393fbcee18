"""What a run stores as it goes: the states that it resumes from, and its metrics."""

import json
import shutil
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import Field, model_validator
from safetensors.torch import load, save
from torch.utils.tensorboard import SummaryWriter

from bigfair.core.console import warn
from bigfair.core.errors import InputError
from bigfair.store.documents import Document, Record
from bigfair.store.location import Location
from bigfair.store.migrations import state_with_one_optimizer
from bigfair.store.run import METRICS_FILE, RUN, Checkpoint
from bigfair.train.distributed.engine import EngineState

STATES = "states"
KEPT_STATES = 2
EVENTS_FOLDER = "tensorboard"
_INDEX = "state.json"


class TrainingProgress(Record, frozen=False, serialize_by_alias=True):
    """The loop's own state. The stream's position follows from the step."""

    step: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    checkpoints: list[Checkpoint] = []
    unlogged_losses: list[list[float]] = []
    metrics_bytes: int = Field(default=0, alias="journal_bytes")  # its name in format 1


class StateIndex(Document):
    progress: TrainingProgress
    updates: int
    scaler: dict[str, Any]
    checksums: dict[str, int]

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return state_with_one_optimizer(fields)


class States:
    def __init__(self, run: Location) -> None:
        self._run = run

    def save(self, progress: TrainingProgress, state: EngineState) -> None:
        folder, checksums = self._of(progress.step), {}
        try:
            for name, tensors in {"weights": state.weights, **state.moments}.items():
                content = save(tensors)
                checksums[name] = zlib.crc32(content)
                (folder / f"{name}.safetensors").write(content)
            index = StateIndex(
                progress=progress, updates=state.updates, scaler=state.scaler, checksums=checksums
            )
            index.write(folder / _INDEX)
        except OSError:
            with suppress(OSError):
                self._remove(progress.step)
            raise
        for step in self._steps()[KEPT_STATES:]:
            self._remove(step)

    def load(self, step: int) -> tuple[TrainingProgress, EngineState]:
        index = StateIndex.read(self._of(step) / _INDEX)
        tensors = {name: load(self._checked(step, name, index)) for name in index.checksums}
        weights = tensors.pop("weights")
        return index.progress, EngineState(weights, tensors, index.updates, index.scaler)

    def newest_intact_step(self) -> int | None:
        """Newer states that are unfinished or damaged are reported and removed."""
        for step in self._steps():
            try:
                index = StateIndex.read(self._of(step) / _INDEX)
                for name in index.checksums:
                    self._checked(step, name, index)
                return step
            except (InputError, FileNotFoundError):
                warn(
                    f"{self._of(step)} is unfinished or damaged. Falling back to the state before."
                )
                self._remove(step)
        return None

    def remove(self) -> None:
        RUN.clear(self._run, STATES)

    def _remove(self, step: int) -> None:
        RUN.clear(self._run, f"{STATES}/step-{step}")

    def _checked(self, step: int, name: str, index: StateIndex) -> bytes:
        file = self._of(step) / f"{name}.safetensors"
        content = file.read()
        if zlib.crc32(content) != index.checksums[name]:
            raise InputError(f"{file} is damaged. Repeat the command to fall back.")
        return content

    def _of(self, step: int) -> Location:
        return self._run / STATES / f"step-{step}"

    def _steps(self) -> list[int]:
        numbers = (name.removeprefix("step-") for name in (self._run / STATES).names())
        return sorted((int(number) for number in numbers if number.isdigit()), reverse=True)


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
