"""The days that a run trains on, and what is drawn afresh for each sample in each epoch."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.core.hashing import mix, uniform
from bigfair.core.ragged import Array, Ragged, fed_history
from bigfair.model.names import BIGFAIR_STUDENT
from bigfair.signals.definitions import MIX_INPUTS, SIGNALS, stored_mix_inputs
from bigfair.store import Dataset
from bigfair.store.manifest import SPLITS
from bigfair.store.run import IdMap
from bigfair.train.settings import TrainSettings

LONGEST_SHORT_HISTORY = 5
# These samples show only the three basic signals, so that the mix also works without the rest.
SHARE_WITHOUT_DETAILS = 0.1

_NON_CLICK_DRAWS, _DROP_DRAWS, _MODEL_DRAWS, _SHORT_DRAWS, _DETAIL_DRAWS = 1, 2, 3, 5, 6


def days_to_train_on(dataset: Dataset, settings: TrainSettings) -> Dataset:
    """A view of the dataset whose train split holds just those."""
    parts = dataset.manifest.parts
    if settings.refit:
        if not dataset.manifest.ingestion:
            raise InputError(
                f"--refit needs a dataset of `etl events`, and {dataset.location} has samples only "
                "for its train split.\nBuild one whose --train has all the days."
            )
        parts = [p.model_copy(update={"split": "train"}) if p.split in SPLITS else p for p in parts]
    days = [part.day_number for part in parts if part.split == "train" and part.samples]
    if settings.last_days and days:
        first = max(days) - settings.last_days + 1
        parts = [part for part in parts if part.split != "train" or part.day_number >= first]
    return replace(dataset, manifest=dataset.manifest.model_copy(update={"parts": parts}))


@dataclass(frozen=True)
class Samples:
    numbers: Array  # [samples], each one's place in the dataset
    history: Array  # [samples, 50], news indexes, oldest first
    seen_by_teacher: Array  # [samples, 50]
    seen_by_student: Array  # [samples, 50]
    candidates: Array  # [samples, 1 + non-clicks], the click first
    users: Array  # [samples], numbers in the run's map of users
    uniform_draw: Array  # [samples], in [0, 1), for the model's own use
    signals: Array  # [samples, candidates, len(MIX_INPUTS)]; zeros if the run uses no popularity
    short_length: Array  # [samples], of the short history on which the adaptive mix also trains

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice) -> "Samples":
        return Samples(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other: "Samples") -> "Samples":
        names = [field.name for field in fields(self)]
        return Samples(*(np.concatenate([getattr(self, n), getattr(other, n)]) for n in names))

    @property
    def seen_when_short(self) -> Array:
        """The latest few clicks."""
        return _latest(self.seen_by_teacher, self.short_length[:, None])

    def news(self) -> Array:
        """Every use of a title, repeats included."""
        return np.concatenate([self.history[self.seen_by_teacher], self.candidates.ravel()])

    def distinct_news(self) -> Array:
        return np.unique(self.news())


def user_numbers(table: pa.Table, users: IdMap | None) -> Array:
    return users.numbers(table["user_id"]) if users else np.zeros(table.num_rows, np.int64)


def draw_samples(
    table: pa.Table,
    numbers: Array,
    keys: Array,
    has_article: Array,
    settings: TrainSettings,
    users: IdMap | None = None,
) -> Samples:
    """`keys` holds a hash of (seed, epoch, sample), the only source of randomness here."""
    history, seen = fed_history(table, has_article)
    seen = _latest(seen, settings.history_length)
    non_clicks = Ragged.from_arrow(table["non_clicks"])
    places = _draw_places(non_clicks.lengths, keys, settings.non_clicks)
    drawn = non_clicks.values[non_clicks.starts[:, None] + places]
    signals = np.zeros((len(keys), 1 + settings.non_clicks, len(MIX_INPUTS)), np.float16)
    if "signals" in table.column_names:  # A row has its click's, then those of its non-clicks.
        clicks = (non_clicks.starts + np.arange(len(keys)))[:, None]
        signals = stored_mix_inputs(table)[np.hstack([clicks, clicks + 1 + places])]
        signals[uniform(keys, _DETAIL_DRAWS) < SHARE_WITHOUT_DETAILS, :, len(SIGNALS) :] = 0
    return Samples(
        numbers=numbers,
        history=history,
        seen_by_teacher=seen,
        seen_by_student=student_view(seen, keys, settings),
        candidates=np.column_stack([table["click"].to_numpy(), drawn]),
        users=user_numbers(table, users),
        uniform_draw=uniform(keys, _MODEL_DRAWS).astype(np.float32),
        signals=signals,
        short_length=(uniform(keys, _SHORT_DRAWS) * (LONGEST_SHORT_HISTORY + 1)).astype(np.int64),
    )


def _latest(seen: Array, clicks: Array | int) -> Array:
    kept: Array = seen & (seen[:, ::-1].cumsum(1, np.int8)[:, ::-1] <= clicks)
    return kept


def _draw_places(available: Array, keys: Array, count: int) -> Array:
    """`count` places below `available`, distinct if there are that many (Floyd's algorithm)."""
    draws = uniform(keys[:, None], _NON_CLICK_DRAWS, np.arange(count))
    distinct = np.zeros(draws.shape, np.int64)
    for draw in range(count):
        top = available - count + draw
        place = (draws[:, draw] * (top + 1)).astype(np.int64)
        distinct[:, draw] = np.where((distinct[:, :draw] == place[:, None]).any(1), top, place)
    with_replacement = (draws * available[:, None]).astype(np.int64)
    return np.where(available[:, None] >= count, distinct, with_replacement)


def student_view(seen: Array, keys: Array, settings: TrainSettings) -> Array:
    """Which of the teacher's clicks the student sees. BigFair drops floor(P·n) of n, at random."""
    if not settings.drop_ratio:
        return seen
    if settings.student != BIGFAIR_STUDENT:
        return _plugins_view(seen, keys, settings)
    draws = mix(mix(keys, _DROP_DRAWS)[:, None], np.arange(seen.shape[1]))
    clicks = seen.sum(1)
    draws[~seen] = np.iinfo(np.uint64).max
    # The 1e-9 keeps floor(0.58 · 50) at 29, and the bound keeps one click whatever P is.
    share = (settings.drop_ratio * clicks + 1e-9).astype(np.int64)
    dropped = share.clip(max=clicks - 1).clip(0)[:, None]
    last_dropped = np.take_along_axis(np.sort(draws, axis=1), (dropped - 1).clip(0), axis=1)
    kept: Array = seen & ((draws > last_dropped) | (dropped == 0))
    return kept


def _plugins_view(seen: Array, keys: Array, settings: TrainSettings) -> Array:
    from bigfair.model.registry import (  # Here, so that the stream needs no torch.
        Student,
        registered,
    )

    chances = uniform(keys[:, None], _DROP_DRAWS, np.arange(seen.shape[1]))
    student: Student = registered("student", settings.student)
    chosen = student(seen.copy(), chances, settings.drop_ratio)
    if not (isinstance(chosen, np.ndarray) and chosen.dtype == bool and chosen.shape == seen.shape):
        raise InputError("a plugin's student must return a boolean array of the shape of `seen`.")
    kept: Array = chosen & seen
    return kept
