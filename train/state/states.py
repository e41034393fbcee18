"""The saved states that a run resumes from. A state counts once its index is written."""

import zlib
from contextlib import suppress
from typing import Any

from pydantic import Field, model_validator
from safetensors.torch import load, save

from bigfair.core.console import warn
from bigfair.core.errors import InputError
from bigfair.store.documents import Document, Record
from bigfair.store.location import Location
from bigfair.store.migrations import state_with_one_optimizer
from bigfair.store.run import RUN, Checkpoint
from bigfair.train.distributed.engine import Counters, EngineState

STATES = "states"
KEPT_STATES = 2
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
        self._folder = run / STATES

    def save(self, progress: TrainingProgress, state: EngineState) -> None:
        folder, checksums = self._of(progress.step), {}
        try:
            for name, tensors in {"weights": state.weights, **state.moments}.items():
                content = save(tensors)
                checksums[name] = zlib.crc32(content)
                (folder / f"{name}.safetensors").write(content)
            index = StateIndex(
                progress=progress, checksums=checksums, **state.counters.model_dump()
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
        counters = Counters(updates=index.updates, scaler=index.scaler)
        return index.progress, EngineState(weights, tensors, counters)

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
        return self._folder / f"step-{step}"

    def _steps(self) -> list[int]:
        numbers = (name.removeprefix("step-") for name in self._folder.names())
        return sorted((int(number) for number in numbers if number.isdigit()), reverse=True)
