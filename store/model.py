"""An exported model on disk: its files, and the record that is written after all of them."""

import json
from dataclasses import dataclass, field
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bigfair.core.errors import InputError, unreadable
from bigfair.core.hashing import digest_of
from bigfair.core.metrics import PositionEffect
from bigfair.core.ragged import Array
from bigfair.store.documents import Document, IfAny
from bigfair.store.location import Location, Place
from bigfair.store.ownership import FolderKind
from bigfair.store.production import Production
from bigfair.store.run import RUN_FILE, StoredRanker, Weights
from bigfair.store.tables import TABLE_NAME, DataFile, read_parquet

MODEL_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
NEWS_FILE = "news.parquet"
UNTITLED_FILE = "untitled.parquet"  # what no index should hold: untitled ids and blocked articles
POPULARITY_FILE = "popularity.parquet"  # up to format 3
COUNTER_FILE = "counter.safetensors"
RANKER_FILE = "ranker.json"
FRONT_PAGE_FILE = "front_page.safetensors"
CARD_FILE = "README.md"

_STAMP_KEY = b"bigfair_model"


class ModelRecord(Document):
    NEWEST_FORMAT = 4

    format_version: int = NEWEST_FORMAT
    source: dict[str, Any]  # what it was exported from
    settings: dict[str, Any]
    architecture: dict[str, Any]
    maps: dict[str, DataFile]
    popularity_day: date | None  # the UTC day after the last that its counts cover
    popularity_delay_seconds: int = 600  # Format 1 does not say, so it gets the usual delay.
    view_weights: IfAny[PositionEffect | None] = None  # what a view counts for, by position
    signals: list[str] = []  # the names of the counted ones that it reads; formats 1 and 2 lack it
    cold_threshold: int = 5
    digests: dict[str, str] = {}  # of the files that have no checksums of their own
    stamp: str | None = None  # what its tables carry, to tell them from another export's

    @property
    def has_ranker(self) -> bool:
        return RANKER_FILE in self.digests

    @property
    def counts_end_at_midnight(self) -> bool:
        """Such a model gave its scores from the counts of that moment, and goes on giving them."""
        return self.format_version < 4 and not self.has_ranker

    @property
    def is_starter(self) -> bool:
        """Whether it was made from articles alone, with no run."""
        return "dataset" not in self.source

    @property
    def identity(self) -> str:
        """Equal for two exports of one checkpoint with the same news."""
        return digest_of(json.dumps(self.source, sort_keys=True).encode())

    @property
    def first_identity(self) -> str:
        """As it was exported. Erasing a reader's vector changes `identity`, and not this."""
        return self.stamp or self.identity


@dataclass(frozen=True)
class StoredFrontPage:
    """What an export has learned for its front page. It holds nothing of any one reader."""

    weights: Weights = field(default_factory=dict)
    subjects: Array | None = None  # [a news vector's size, subjects]
    rates: dict[str, Array] = field(default_factory=dict)  # as the log's last days left them

    def to_bytes(self) -> bytes:
        from safetensors.numpy import save  # Here, since the Spark side reads runs without it.

        arrays = {f"weights/{name}": np.array([each]) for name, each in self.weights.items()}
        if self.subjects is not None:
            arrays["subjects"] = np.ascontiguousarray(self.subjects)
        return save(arrays | self.rates)

    @classmethod
    def from_bytes(cls, content: bytes) -> "StoredFrontPage":
        from safetensors.numpy import load

        arrays = load(content)
        names = sorted(name for name in arrays if name.startswith("weights/"))
        weights = {name.partition("/")[2]: arrays.pop(name).item() for name in names}
        return cls(weights, arrays.pop("subjects", None), arrays)


@dataclass(frozen=True)
class CheckedFile:
    location: Location
    digest: str | None

    def __str__(self) -> str:
        return str(self.location)

    def read(self) -> bytes:
        try:
            content = self.location.read()
        except FileNotFoundError as error:
            raise unreadable(self, error) from error
        if self.digest and digest_of(content) != self.digest:
            raise unreadable(self, "it is not as it was exported")
        return content


MODEL = FolderKind(
    name="model",
    paths=(
        r"(model|tokenizer|ranker)\.json|README\.md",
        r"(weights|frozen|counter|front_page)\.safetensors",
        r"(news|untitled|popularity)\.parquet",
        rf"maps/{TABLE_NAME}",
    ),
    is_one=lambda location: ModelRecord.read_if_whole(location / MODEL_FILE) is not None,
)


@dataclass(frozen=True)
class ModelFolder:
    location: Location
    record: ModelRecord

    @classmethod
    def open(cls, place: Place) -> "ModelFolder":
        """A folder of `bigfair promote` stands for the model that is in production."""
        location = Production.read(Location.of(place)).model or Location.of(place)
        if location.is_folder() and (location / MODEL_FILE).has_content():
            return cls(location, ModelRecord.read(location / MODEL_FILE))
        is_run = location.is_folder() and (location / RUN_FILE).is_file()
        raise InputError(
            f"{location} is a run. Make a model of it: bigfair export {location} --out MODEL"
            if is_run
            else f"{location} is not an exported model: there is no {MODEL_FILE} in it.\n"
            "Give the folder that `bigfair export --out` wrote."
        )

    def file(self, name: str) -> CheckedFile:
        return CheckedFile(self.location / name, self.record.digests.get(name))

    def ranker(self) -> StoredRanker | None:
        if not self.record.has_ranker:
            return None
        return StoredRanker.model_validate_json(self.file(RANKER_FILE).read())

    def front_page(self) -> StoredFrontPage:
        if FRONT_PAGE_FILE not in self.record.digests:
            return StoredFrontPage()
        return StoredFrontPage.from_bytes(self.file(FRONT_PAGE_FILE).read())

    def read(self, name: str, columns: list[str] | None = None) -> pa.Table:
        """Those of the columns that it has."""
        table = read_parquet(self.location / name, columns)
        stamp = (table.schema.metadata or {}).get(_STAMP_KEY)
        if stamp and stamp.decode() != self.record.first_identity:
            raise unreadable(self.location / name, "it belongs to another export")
        return table

    def can_read(self, name: str) -> bool:
        try:
            self.read(name)
        except InputError:
            return False
        return True

    def write(self, name: str, table: pa.Table) -> None:
        table = table.replace_schema_metadata({_STAMP_KEY: self.record.identity})
        with (self.location / name).writer() as file:
            pq.write_table(
                table, file, row_group_size=16_384, use_dictionary=False, write_page_checksum=True
            )


def vector_column(vectors: Array) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


def sealed_card(card: str) -> str:
    return f"{card}\n<!-- as exported: {digest_of(card.encode())} -->\n"


def is_edited_card(file: Location) -> bool:
    """People add to a model's card. One that does not match its last line is theirs, and stays."""
    stored = file.read().decode(errors="replace") if file.is_file() else ""
    return stored not in ("", sealed_card(stored.rpartition("\n<!--")[0]))
