"""Tables that a caller holds in memory. They go through a file, and so through the one reader."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bigfair.core.errors import InputError
from bigfair.core.uris import split_secret
from bigfair.evaluate.sources.scoring import scoring_flags, with_torch
from bigfair.store.location import Location, Place
from bigfair.store.run import Run


@dataclass(frozen=True)
class TableFiles:
    folder: str

    def places(self, tables: Any, name: str) -> list[str]:
        """Of one table or several, each a path or a pandas or Arrow table."""
        if not isinstance(tables, list | tuple):
            return [] if tables is None else [self._place(tables, name)]
        return [self._place(each, f"{name}-{number}") for number, each in enumerate(tables, 1)]

    def one_place(self, table: Any, name: str) -> str | None:
        if len(found := self.places(table, name)) > 1:
            raise InputError(f"give one {name} table. For several files, give a folder or a glob.")
        return found[0] if found else None

    def _place(self, table: Any, name: str) -> str:
        if isinstance(table, str | os.PathLike):
            place = str(os.fspath(table))
            return Location.of(place).uri if split_secret(place)[1] else place  # Reports name it.
        try:
            pq.write_table(pa.table(table), file := os.path.join(self.folder, name))
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise InputError(
                f"{name} cannot be read as a table ({error!s:.200}).\n"
                "Give a path, or a pandas or Arrow table in which each column has one type."
            ) from error
        return file

    def scores_of(self, run: Run, dataset: Place | None, split: str) -> str:
        """As `predict` writes them, in a folder that bears the run's name."""
        written = os.path.join(self.folder, "run.parquet")
        with_torch("predict", run, "--out", written, *scoring_flags(dataset, split))
        named = os.path.join(self.folder, "runs", run.location.name)
        os.renames(written, os.path.join(named, "scores.parquet"))
        return named

    def unnamed(self, text: str) -> str:
        """The text without the temporary folder, which means nothing to the caller."""
        return text.replace(self.folder + os.sep, "")


@contextmanager
def table_files() -> Iterator[TableFiles]:
    with tempfile.TemporaryDirectory(prefix="bigfair-") as folder:
        files = TableFiles(folder)
        try:
            yield files
        except InputError as error:
            error.args = (files.unnamed(str(error)),)
            raise
