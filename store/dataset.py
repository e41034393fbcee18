"""Reading a dataset, publishing a new version of it, and pruning old ones."""

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.dataset as ds

from bigfair.core.console import duration
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.hashing import digest_of
from bigfair.core.metrics import PositionEffect
from bigfair.store import tables
from bigfair.store.documents import VERSION_PATH, Versions
from bigfair.store.forgotten import FORGOTTEN_PATH
from bigfair.store.location import Location, Place
from bigfair.store.manifest import (
    DAY,
    SPLITS,
    WORDS,
    Manifest,
    Part,
    Popularity,
    TokenTable,
    joined,
)
from bigfair.store.ownership import FolderKind

MANIFEST = "manifest.json"
STAGING = ".bigfair-staging"
DATA_FOLDERS = (
    "news",
    "tokens",
    "impressions",
    "samples",
    "segments",
    "pages",
    "positions",
    "popularity",
    "ingestion",
    "rejected",
)

_FILES_CHECKED_AT_ONCE = 4


def manifests_in(location: Location) -> Versions[Manifest]:
    return Versions(location, MANIFEST, Manifest)


DATASET = FolderKind(
    name="dataset",
    paths=(
        r"manifest\.json",
        VERSION_PATH,
        FORGOTTEN_PATH,
        rf"(news|rejected|ingestion/[a-z_]+|popularity/(totals|reports))/{tables.TABLE_NAME}",
        rf"(impressions|samples|segments|pages|positions|popularity)(/{DAY})?/{tables.TABLE_NAME}",
        rf"tokens/[0-9a-f]{{16}}/(tokenizer\.json|{tables.TABLE_NAME})",
        # A job of release 4d18641 that was killed may have left its `staging`.
        rf"(\.bigfair-)?staging/reports/{tables.TABLE_NAME}",
        r"(\.bigfair-)?staging/(train|valid|test)/(behaviors|news|history|articles)\.(tsv|parquet)",
    ),
    is_one=lambda location: manifests_in(location).current() is not None,
)


@dataclass(frozen=True)
class Dataset:
    """One version of a dataset. Its files never change, whatever is published later."""

    location: Location
    manifest: Manifest

    @classmethod
    def open(cls, path_or_uri: Place, version: int | None = None) -> "Dataset":
        """Open the current version, or an earlier one that has not been pruned."""
        location = Location.of(path_or_uri)
        manifests = manifests_in(location)
        if not location.is_folder() or not (manifest := manifests.current()):
            cause = "is not a folder that exists"
            if location.is_folder():
                is_damaged = (location / MANIFEST).exists()
                cause = f"has a damaged {MANIFEST}" if is_damaged else f"has no {MANIFEST}"
            raise InputError(
                f"{location} {cause}, so it is no finished dataset.\n"
                "Check the path, or build the dataset with `bigfair etl`."
            )
        if version is not None and version != manifest.version:
            file = manifests.file(version)
            if not file.is_file():
                raise InputError(
                    f"{location} no longer has version {version}; it is at {manifest.version}.\n"
                    "Score with --dataset, or start a new run with --init-from."
                )
            manifest = Manifest.read(file)
        return cls(location, manifest)

    def news(self) -> ds.Dataset:
        """news_index, news_id, title, category. The title is null for an id with no article."""
        return self._arrow(self.manifest.news, tables.NEWS)

    def read_news(self, columns: Sequence[str] | None = None) -> pa.Table:
        """All of `news()` and its details, with a damaged file named."""
        schema = pa.schema(map(tables.WHOLE_NEWS.field, columns or tables.WHOLE_NEWS.names))
        files = (tables.read_table(self.location, file, columns) for file in self.manifest.news)
        return pa.concat_tables(tables.conformed(file, schema) for file in files)

    def impressions(self, split: str) -> ds.Dataset:
        """impression_id, user_id, time, history, history_length, cold, candidates, labels."""
        return self._arrow((part.impressions for part in self.parts(split)), tables.IMPRESSIONS)

    def samples(self) -> ds.Dataset:
        """What training streams: user_id, history, history_length, cold, click, non_clicks."""
        return self._arrow(self.sample_files(), tables.SAMPLES)

    def rejected(self) -> ds.Dataset:
        """The rows that were set aside: file, line, reason, content."""
        return self._arrow(self.manifest.rejected_files, tables.REJECTED)

    def parts(self, split: str) -> list[Part]:
        if split not in SPLITS:
            raise InputError(f"there is no split {split!r}. Choose one of {', '.join(SPLITS)}.")
        return [part for part in self.manifest.parts if part.split == split]

    def sample_files(self) -> list[tables.DataFile]:
        return [samples for samples, _ in self.samples_with_signals()]

    def samples_with_signals(self) -> list[tuple[tables.DataFile, tables.DataFile | None]]:
        """Thin days are joined, so that their row groups are as full as a busy day's."""
        days = (
            [file for file in (part.samples, part.sample_signals) if file]
            for part in self.parts("train")
            if part.samples
        )
        return [(samples, signals[0] if signals else None) for samples, *signals in joined(days)]

    def require_intact(self) -> None:
        """Reads every file of this version."""
        files = [self.location / path for path in sorted(self.manifest.paths())]
        with ThreadPoolExecutor(_FILES_CHECKED_AT_ONCE) as threads:
            intact = list(threads.map(_is_intact, files))
        if not all(intact):
            raise InputError(
                f"{files[intact.index(False)]} is missing or damaged ({intact.count(False):,} of "
                f"the dataset's {len(files):,} files are).\nRestore from a copy, or build the "
                "dataset anew with another --out."
            )

    def require_samples(self) -> None:
        if not self.sample_files():
            raise InputError(
                f"{self.location} has no training samples.\n"
                "Its train split needs impressions that have both a click and a non-click."
            )

    def require_impressions(self, split: str) -> None:
        if not self.parts(split):
            raise InputError(f"{self.location} has no impressions in {split}. Try another --split.")

    @property
    def has_abstracts(self) -> bool:
        return any(file.abstracts for table in self.manifest.token_tables for file in table.files)

    def has_labels(self, split: str) -> bool:
        return any(part.labelled for part in self.parts(split))

    def require_labels(self, split: str) -> None:
        self.require_impressions(split)
        if not self.has_labels(split):
            raise InputError(
                f"the {split} split of {self.location} has no labels, so it cannot be evaluated.\n"
                "Try --split valid, or build the dataset with a labelled --test."
            )

    def require_popularity(self) -> Popularity:
        if not self.manifest.popularity:
            raise InputError(
                f"{self.location} has no popularity signals.\n"
                f"Add them: bigfair etl popularity {self.location}"
            )
        return self.manifest.popularity

    @property
    def view_weights(self) -> PositionEffect | None:
        """None unless it has both positions and their effect."""
        return self.manifest.popularity.view_weights if self.manifest.popularity else None

    def popularity_caveat(self, split: str) -> str:
        """What a reader of any result that uses the split's signals must be told."""
        delay = duration(self.require_popularity().delay_seconds)
        if not self.has_labels(split):
            return (
                f"The {split} split has no labels, so its click rates come from the labelled splits "
                "alone and go stale. Only exposure and age are current."
            )
        period = "validation" if split == "valid" else split
        return (
            f"A run with popularity saw the earlier clicks of the {period} period, {delay} late, as "
            "a live system would. Do not set its figures beside published or leaderboard ones."
        )

    def identity(self, *splits: str) -> str:
        """Equal for equal news, impressions and signals, wherever the dataset lies.

        Adding a segment or forgetting a reader does not change it, so stored scores stay valid.
        """
        digest = self.content_digest(*splits)
        return self.manifest.former_identities.get(digest, digest)

    def content_digest(self, *splits: str) -> str:
        names = [file.path for file in self.manifest.news]
        for part in (part for split in splits for part in self.parts(split)):
            names.append(part.impressions.path)
            if part.signals:
                names.append(part.signals_digest or part.signals.path)
        return digest_of(" ".join(names).encode())

    def token_table(self, fingerprint: str, wanted_by: str) -> TokenTable:
        for table in self.manifest.token_tables:
            if table.fingerprint == fingerprint:
                return table
        names = ", ".join(table.name for table in self.manifest.token_tables)
        raise InputError(
            f"{self.location} has no token table for the vocabulary of {wanted_by} (it has: {names})."
            f"\nAdd one: bigfair etl tokenize {self.location} --tokenizer {wanted_by}"
        )

    def word_table(self) -> TokenTable:
        """The newest table of whole words."""
        for table in reversed(self.manifest.token_tables):
            if table.name == WORDS:
                return table
        raise InputError(
            f"{self.location} has no word vocabulary.\n"
            f"Add one: bigfair etl tokenize {self.location} --tokenizer {WORDS}"
        )

    def stored_tokenizer(self, name: str) -> bytes | None:
        paths = [table.tokenizer_path for table in self.manifest.token_tables if table.name == name]
        return (self.location / paths[-1]).read() if paths else None

    def tokens(self, table: TokenTable, with_abstracts: bool = False) -> pa.Table:
        """A token table whole. Its row numbers are the news indexes."""
        pieces = []
        for each in table.files:
            ids = tables.WITH_ABSTRACT.name if with_abstracts and each.abstracts else "token_ids"
            piece = tables.read_table(self.location, each.file, ["news_index", ids, "has_article"])
            pieces.append(piece.rename_columns(tables.TOKENS.names))
        return pa.concat_tables(pieces)

    def _arrow(self, files: Iterable[tables.DataFile], schema: pa.Schema) -> ds.Dataset:
        def on_disk(*some: tables.DataFile) -> ds.Dataset:
            paths = [(self.location / file.stored_path).path for file in some]
            return ds.dataset(paths, schema, "parquet", self.location.filesystem)

        def in_memory(file: tables.DataFile) -> ds.Dataset:
            return ds.dataset(tables.read_table(self.location, file).cast(schema))

        runs = [file for [file] in joined([file] for file in files)]
        # Arrow cannot name some rows of a file, and a split may begin or end within a pack.
        if not (cut := {run for run in runs if run.pack and run.rows != run.pack.rows}):
            return on_disk(*runs)
        return ds.dataset([in_memory(run) if run in cut else on_disk(run) for run in runs])


def _is_intact(file: Location) -> bool:
    if not file.name.endswith(".json"):
        return tables.is_intact(file)
    try:
        return bool(json.loads(file.read()))
    except (FileNotFoundError, ValueError):
        return False


def publish(location: Location, manifest: Manifest) -> Dataset:
    """Make files that are already written the current version."""
    # On Azure, a task that is killed as it begins can empty the file that its twin has finished.
    written = {
        f"{folder}/{path}"
        for folder in DATA_FOLDERS
        for path, info in (location / folder).listing(recursive=True).items()
        if info.size
    }
    if lost := manifest.paths() - written:
        raise BigfairError(
            f"{location / min(lost)} was written, but is now missing or empty, so nothing is "
            "published. Repeat the command."
        )
    manifests = manifests_in(location)
    number = manifests.free_number(manifest.version)
    manifest = manifest.model_copy(
        update={"version": number, "format_version": Manifest.NEWEST_FORMAT}
    )
    manifests.publish(manifest, manifest.version)
    return Dataset(location, manifest)


@dataclass(frozen=True)
class Pruned:
    versions: int
    files: int
    size: int


def prune(place: Place, keep: int) -> Pruned:
    """Keep the newest `keep` versions. What killed and refused jobs left behind goes too."""
    location = Dataset.open(place).location
    with DATASET.claim(location) as held:
        current = Dataset.open(location).manifest
        manifests = manifests_in(location)
        manifests.mend_copy(current)
        Dataset(location, current).require_intact()  # If it is not, an older one may be the last.
        kept = [number for number in manifests.numbers() if number <= current.version][:keep]
        needed = current.paths()
        for number in kept:
            needed |= Manifest.read(manifests.file(number)).paths()

        # Manifests go first, so that no version is ever left with part of its files.
        old = [number for number in manifests.numbers() if number not in kept]
        for number in old:
            held.confirm()
            manifests.file(number).remove()
        stored = [path for folder in DATA_FOLDERS for path in DATASET.own_files(location, folder)]
        unused = [path for path in stored if path not in needed]
        size = sum((location / path).size() for path in unused)
        for path in unused:
            held.confirm()
            DATASET.remove(location, [path])
    return Pruned(len(old), len(unused), size)
