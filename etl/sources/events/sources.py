"""Tables that are files or Spark DataFrames, and which of their files a run has to read."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession

from bigfair.core.errors import InputError
from bigfair.core.spark import map_tables, scatter
from bigfair.etl.sources.events.fragments import READ, Reader
from bigfair.inputs.files import NamedFile, list_files
from bigfair.inputs.roles import Roles
from bigfair.inputs.rows import Rows, pieces_of, read_rows
from bigfair.store.location import Location, Place

Table: TypeAlias = DataFrame | Place


@dataclass(frozen=True)
class FileSource:
    name: str
    roles: Roles
    files: Mapping[str, NamedFile]

    def stamps(self) -> dict[str, str]:
        """For each file, what changes when its content does."""
        return {key: f"{file.size} {file.modified}" for key, file in self.files.items()}

    def batches(self) -> Iterator[Rows]:
        """The whole table, on the driver."""
        return (rows for file in self.files.values() for rows in read_rows(file, self.roles))

    @cached_property
    def head(self) -> Rows:
        if (rows := next(self.batches(), None)) is None:
            raise InputError(f"{self.name} holds no rows. Check that it is the right table.")
        return rows

    def fragments(
        self, spark: SparkSession, wanted: Mapping[str, int], reader: Reader
    ) -> DataFrame:
        """`wanted` holds the files to read, and the number that each is known by."""
        roles = self.roles

        def read(work: Iterator[tuple[int, NamedFile, range | None]]) -> Iterator[pa.Table]:
            for number, file, piece in work:
                yield from reader.read(number, read_rows(file, roles, piece))

        files = [(wanted[key], file) for key, file in self.files.items() if key in wanted]
        work = [(number, file, piece) for number, file in files for piece in pieces_of(file)]
        return scatter(spark, work, read, READ)


@dataclass(frozen=True)
class FrameSource:
    name: str
    roles: Roles
    frame: DataFrame

    def stamps(self) -> dict[str, str]:
        """Nothing tells whether a DataFrame has changed, so it counts as one file that has."""
        return {self.name: uuid.uuid4().hex}

    def batches(self) -> Iterator[Rows]:
        yield Rows.of(self.name, self.frame.columns, self._by_role().toArrow(), 1)

    @cached_property
    def head(self) -> Rows:
        return Rows.of(self.name, self.frame.columns, self._by_role().limit(100).toArrow(), 1)

    def fragments(
        self, spark: SparkSession, wanted: Mapping[str, int], reader: Reader
    ) -> DataFrame:
        name, names, number = self.name, self.frame.columns, wanted[self.name]

        def numbered(batches: Iterator[pa.Table]) -> Iterator[Rows]:
            task = TaskContext.get()
            first = (task.partitionId() << 33 if task else 0) + 1
            for batch in batches:
                yield Rows.of(name, names, batch, first)
                first += len(batch)

        return map_tables(self._by_role(), lambda rows: reader.read(number, numbered(rows)), READ)

    def _by_role(self) -> DataFrame:
        places = self.roles.find(self.frame.columns, self.name)
        plain = self.frame.toDF(*(f"c{place}" for place in range(len(self.frame.columns))))
        return plain.select(*(plain[place].alias(role) for role, place in places.items()))


Source: TypeAlias = FileSource | FrameSource


def source_of(table: Table, kind: str, roles: Roles) -> Source:
    if isinstance(table, DataFrame):
        return FrameSource(f"the DataFrame of {kind}", roles, table)
    files = {f"{kind} {file.location.uri}": file for file in list_files(table)}
    return FileSource(str(Location.of(table)), roles, files)


def refuse_unused_columns(sources: Sequence[Source]) -> None:
    """A mistyped name of an optional role would otherwise pass for the role's absence."""
    for role in sources[0].roles.given:
        able = [source for source in sources if role in source.roles.optional]
        if able and not any(role in source.head.table.column_names for source in able):
            raise able[0].roles.lacks(role, able[0].head.names, able[0].name)
