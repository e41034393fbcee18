"""A training run on disk: its record, checkpoints, ranker and scores, and the step it stands for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
from pydantic import AfterValidator

from bigfair.core.console import points
from bigfair.core.errors import InputError, unreadable
from bigfair.core.hashing import digest_of
from bigfair.core.options import SelectionOptions
from bigfair.core.ragged import Array
from bigfair.store.dataset import Dataset
from bigfair.store.documents import VERSION_PATH, Document, IfAny, Record, Versions
from bigfair.store.forgotten import FORGOTTEN_PATH
from bigfair.store.location import Location, Place
from bigfair.store.manifest import SPLITS
from bigfair.store.migrations import settings_without_secret
from bigfair.store.ownership import FolderKind
from bigfair.store.scores import ScoreTable
from bigfair.store.tables import TABLE_NAME, DataFile, read_table, write_table

RUN_FILE = "run.json"
TOKENIZER_FILE = "tokenizer.json"
METRICS_FILE = "metrics.jsonl"
FROZEN_FILE = "frozen.safetensors"
FORESTS_FILE = "forests.json"
WHAT_IF_CLICKS = (0, 1, 3, 5, 10, 20, 50)
WHAT_IF_IMPRESSIONS = 100_000  # of a larger split; they give the curve to a fifth of a point
MOST_IDS = 1_000_000  # Each has an embedding, and Adam updates them all at every step.

_SCORE_TABLE = r"[0-9a-f]{16}(-latest-\d+|-without-[a-z-]+|-front-pages?)?"

Weights = dict[str, float]  # of the terms that a score adds up, by name


class DatasetVersion(Record):
    uri: str
    version: int
    identity: str
    valid_identity: str

    @classmethod
    def of(cls, dataset: Dataset) -> "DatasetVersion":
        return cls(
            uri=dataset.location.stored_name,
            version=dataset.manifest.version,
            identity=dataset.identity(*SPLITS),
            valid_identity=dataset.identity("valid"),
        )


class Checkpoint(Record):
    """A step whose weights were kept, with its AUC on the validation split."""

    step: int
    overall: float | None
    heavy: float | None
    cold: float | None


class Vocabulary(Record):
    """The signals that a ranker may read, and the values that it tells apart."""

    counted: list[str]  # the names of those that come from past events
    categories: list[str]
    context: dict[str, list[str]]  # each segment's values
    has_pages: bool
    is_sampled: bool  # whether it learned from non-clicks that were drawn


NO_SIGNALS = Vocabulary(counted=[], categories=[], context={}, has_pages=False, is_sampled=False)


class StoredForest(Record):
    columns: list[str]
    trees: str  # in LightGBM's text form


class Blends(Document):
    """A checkpoint's weights, for each of its run's forests."""

    whole: Weights
    without: dict[str, Weights]
    pool: Weights


class Forests(Document):
    """A run's, which do not depend on its checkpoint. A small log has none."""

    vocabulary: Vocabulary
    whole: StoredForest | None  # for a list that is given
    without: dict[str, StoredForest]  # the same, by the group of signals that each one lacks
    pool: StoredForest | None  # for a front page
    source: Blends | None = None  # those of --init-from, which hold where there is no validation


class StoredRanker(Document):
    """All that an exported model needs."""

    vocabulary: Vocabulary
    forest: StoredForest | None
    weights: Weights
    pool_forest: StoredForest | None
    pool_weights: Weights


class RunRecord(Document):
    NEWEST_FORMAT = 3

    format_version: int = NEWEST_FORMAT
    settings: Annotated[dict[str, Any], AfterValidator(settings_without_secret)]
    architecture: dict[str, Any]
    tokenizer_fingerprint: str
    dataset: DatasetVersion
    versions: dict[str, str]
    code: IfAny[dict[str, str]] = {}  # a digest for each part that it takes from a plugin
    parameters: int | None = None  # tuned and frozen
    precision: str | None = None  # that it last trained in, where the settings may say `auto`
    maps: dict[str, DataFile] = {}  # the users and categories that have embeddings, in order
    signals: list[str] = []  # the names of the counted ones that it reads; formats 1 and 2 lack it
    forests_digest: str | None = None  # if it has a ranker
    notes: list[str] = []  # what a reader of its results must be told
    checkpoints: list[Checkpoint] = []
    status: Literal["unfinished", "finished", "stopped early"] = "unfinished"


def records_in(location: Location) -> Versions[RunRecord]:
    return Versions(location, RUN_FILE, RunRecord)


RUN = FolderKind(
    name="run",
    paths=(
        r"(run|tokenizer|forests)\.json|frozen\.safetensors",
        r"(versions/)?metrics\.jsonl",
        VERSION_PATH,
        FORGOTTEN_PATH,
        rf"maps/{TABLE_NAME}",
        r"checkpoints/step-\d+\.(safetensors|blends\.json)",
        rf"scores/step-\d+/{_SCORE_TABLE}/(scores\.json|parts/{TABLE_NAME})",
        r"states/step-\d+/(state\.json|\w+\.safetensors)",
        r"tensorboard/events\.out\.tfevents\.[^/]+",
    ),
    is_one=lambda location: records_in(location).current() is not None,
)


@dataclass
class Run:
    location: Location
    record: RunRecord

    @classmethod
    def open(cls, path_or_uri: Place) -> "Run":
        location = Location.of(path_or_uri)
        if location.is_folder() and (record := records_in(location).current()):
            return cls(location, record)
        if location.is_folder() and (location / RUN_FILE).exists():
            raise unreadable(location / RUN_FILE, "it is not a run's record")
        raise InputError(
            f"{location} is not a run: there is no {RUN_FILE} in it.\n"
            "Give the folder that `bigfair train --out` wrote."
        )

    @property
    def uses_popularity(self) -> bool:
        return bool(self.record.settings.get("popularity") or self.record.signals)

    @property
    def has_ranker(self) -> bool:
        return self.record.forests_digest is not None

    @property
    def dataset_location(self) -> Location:
        return Location.stored(self.record.dataset.uri, self.location)

    def update(self, **changes: object) -> None:
        self.record = self.record.model_copy(update=changes)
        records_in(self.location).publish_and_forget(self.record)

    def rewind(self, checkpoints: list[Checkpoint], precision: str) -> None:
        """Forget what was done after these checkpoints. A resume does it again, in `precision`."""
        self.update(checkpoints=list(checkpoints), precision=precision)
        kept = {f"step-{checkpoint.step}" for checkpoint in checkpoints}
        for folder in ("checkpoints", "scores"):
            paths = RUN.own_files(self.location, folder)
            later = [p for p in paths if p.split("/")[1].partition(".")[0] not in kept]
            RUN.remove(self.location, later)

    def steps(self) -> list[int]:
        if not self.record.checkpoints:
            raise InputError(
                f"{self.location} has no checkpoint yet. Repeat its `bigfair train` command."
            )
        return [checkpoint.step for checkpoint in self.record.checkpoints]

    def dataset(self, other: Place | None = None) -> Dataset:
        """The current version of `other`, or else the very version that the run began with."""
        if other is not None:
            return Dataset.open(other)
        used = self.record.dataset
        dataset = Dataset.open(self.dataset_location, used.version)
        if dataset.identity(*SPLITS) != used.identity:
            raise InputError(
                f"{dataset.location} has been rebuilt since {self.location} was trained on it.\n"
                "To use it all the same, name it with --dataset."
            )
        return dataset

    def weights(self, step: int) -> Location:
        return self.location / "checkpoints" / f"step-{step}.safetensors"

    def forests(self) -> Forests:
        """LightGBM may end the process on damaged trees, so they are checked first."""
        file = self.location / FORESTS_FILE
        if not file.is_file() or digest_of(file.read()) != self.record.forests_digest:
            raise unreadable(file, "it is not as training wrote it")
        return Forests.read(file)

    def blends_file(self, step: int) -> Location:
        return self.location / "checkpoints" / f"step-{step}.blends.json"

    def blends(self, step: int) -> Blends:
        return Blends.read(self.blends_file(step))

    def ranker(self, step: int) -> StoredRanker | None:
        if not self.has_ranker:
            return None
        forests, blends = self.forests(), self.blends(step)
        return StoredRanker(
            vocabulary=forests.vocabulary,
            forest=forests.whole,
            weights=blends.whole,
            pool_forest=forests.pool,
            pool_weights=blends.pool,
        )

    def scores(self, split_identity: str, step: int) -> ScoreTable:
        return ScoreTable(self.location / "scores" / f"step-{step}" / split_identity)

    def what_if(self, split_identity: str, step: int) -> dict[int, ScoreTable]:
        """Heavy users' scores, by the number of latest clicks that they were left with."""
        return {n: self.scores(f"{split_identity}-latest-{n}", step) for n in WHAT_IF_CLICKS}

    def without_each(self, split_identity: str, step: int) -> dict[str, ScoreTable]:
        """The scores of its ranker, fitted without each group of signals in turn."""
        groups = self.blends(step).without if self.has_ranker else {}
        return {
            group: self.scores(f"{split_identity}-without-{group.replace(' ', '-')}", step)
            for group in groups
        }

    def front_pages(self, split_identity: str, step: int) -> ScoreTable:
        """Its files have the columns of `tables.FRONT_PAGES`.

        A table that ends in `-front-page` has the lists of release 0.3.0, which nothing serves.
        """
        return self.scores(f"{split_identity}-front-pages", step)

    def has_what_if(self, split_identity: str, step: int) -> bool:
        return all(table.is_complete() for table in self.what_if(split_identity, step).values())

    def unscored_steps(self, split_identity: str) -> list[int]:
        return [
            step for step in self.steps() if not self.scores(split_identity, step).is_complete()
        ]


def best_checkpoint(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Best overall on validation. The earlier step wins a tie."""
    measured = [checkpoint for checkpoint in checkpoints if checkpoint.overall is not None]
    return max(measured, key=lambda checkpoint: checkpoint.overall or 0.0, default=None)


def default_step(run: Run) -> int:
    """The best overall on validation, or the last if the run had no validation."""
    best = best_checkpoint(run.record.checkpoints)
    return best.step if best else run.steps()[-1]


@dataclass(frozen=True)
class Selection:
    """The options that choose a checkpoint. Gates, reports, `predict` and `export` all ask here.

    Only validation has a say. The test split never does, so its figures stay honest.
    """

    checkpoint: int | None = None
    max_heavy_loss: float | None = None
    cold_threshold: int | None = None  # by default the one that the run was validated with

    @classmethod
    def of(cls, options: SelectionOptions) -> "Selection":
        return cls(options.checkpoint, options.max_heavy_loss, options.cold_threshold)

    def __post_init__(self) -> None:
        if self.checkpoint is not None and self.max_heavy_loss is not None:
            raise InputError("--checkpoint and --max-heavy-loss both choose a step. Give one.")
        if self.max_heavy_loss is not None and not 0 <= self.max_heavy_loss < 0.5:
            raise InputError(
                f"--max-heavy-loss is {self.max_heavy_loss:g}. Give a fraction below 0.5, not "
                "points: 0.003 is 0.3 points."
            )

    def step_of(self, run: Run) -> int:
        if self.max_heavy_loss is not None:
            return self._best_for_cold(run, self.max_heavy_loss)
        if self.checkpoint is None:
            return default_step(run)
        if self.checkpoint not in run.steps():
            steps = ", ".join(map(str, run.steps()))
            raise InputError(
                f"{run.location} has no checkpoint at step {self.checkpoint}. It has: {steps}."
            )
        return self.checkpoint

    def rule_for(self, run: Run) -> str:
        """Why the step is that one, as the end of a sentence."""
        if self.checkpoint is not None:
            return "the one that --checkpoint names"
        if self.max_heavy_loss is not None:
            return (
                "the best for cold users on validation, of those that cost heavy users at most "
                f"{points(self.max_heavy_loss)} points there"
            )
        if best_checkpoint(run.record.checkpoints):
            return "the best for all users on validation"
        return "the last, since the run had no validation"

    def validated(self, run: Run, step: int) -> Checkpoint:
        """A step's AUC on validation, for these options' cold users."""
        recorded = run.record.checkpoints[run.steps().index(step)]
        if self.cold_threshold is None or recorded.overall is None:
            return recorded
        scores = run.scores(run.record.dataset.valid_identity, step)
        return Checkpoint(step=step, **scores.aucs(self.cold_threshold))

    def _best_for_cold(self, run: Run, max_heavy_loss: float) -> int:
        usual = self.validated(run, default_step(run))
        if usual.cold is None or usual.heavy is None:
            raise InputError(
                f"{run.location} was not validated on both cold and heavy users, so "
                "--max-heavy-loss has nothing to choose by. Leave it out."
            )
        checkpoints = (self.validated(run, step) for step in run.steps())
        lowest = usual.heavy - max_heavy_loss
        allowed = [each for each in checkpoints if (each.heavy or 0.0) >= lowest]
        return max(allowed, key=lambda checkpoint: checkpoint.cold or 0.0).step


class IdMap:
    """Users or categories as numbers. A run keeps its maps, so newer data cannot shift them."""

    def __init__(self, ids: pa.ChunkedArray) -> None:
        """A null keeps the place of a reader who was forgotten."""
        import pandas as pd  # Here, since few models have maps.

        self._index = pd.Index(ids.drop_null().to_pandas())
        self._numbers = np.append(np.flatnonzero(ids.is_valid()) + 1, 0)

    @classmethod
    def of(cls, run: Run, name: str) -> "IdMap | None":
        return cls.read(run.location, run.record.maps.get(name))

    @classmethod
    def read(cls, folder: Location, file: DataFile | None) -> "IdMap | None":
        return cls(read_table(folder, file)["id"]) if file else None

    def numbers(self, ids: pa.ChunkedArray) -> Array:
        """From 1, and 0 for a null or an id that the run does not know."""
        numbers: Array = self._numbers[self._index.get_indexer(ids.to_pandas())]
        return numbers


def write_map(run: Location, table: ds.Dataset, column: str) -> DataFile:
    """The column's most frequent values."""
    uses: Counter[str] = Counter()
    for batch in table.to_batches([column]):
        uses.update(batch[column].drop_null().to_pylist())
    ids = sorted(uses, key=lambda each: (-uses[each], each))[:MOST_IDS]
    return write_table(run, "maps", pa.table({"id": pa.array(ids, pa.string())}))
