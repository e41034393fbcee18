"""The account of rows that did not enter a dataset as they were. None is dropped uncounted."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from bigfair.core.errors import InputError
from bigfair.core.spark import map_tables
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.tables import DataFile

MAX_CANDIDATES = 5_000
TOO_MANY_CANDIDATES = f"more than the limit of {MAX_CANDIDATES:,} candidates"
DUPLICATES = "exact duplicates, counted once"
PREAMBLE = "title or header lines, skipped"

RECORDS = pa.schema({"json": pa.string()})


@dataclass
class Ledger:
    location: Location
    max_rejected: float
    rejected: Counter[str] = field(default_factory=Counter)
    noted: Counter[str] = field(default_factory=Counter)
    files: list[DataFile] = field(default_factory=list)

    def set_aside_rows(self, name: str, rejected: list[dict[str, object]], total: int) -> None:
        """Account for the rejected rows of a table that the driver read."""
        if rejected:
            self._admit(name, Counter(str(row["reason"]) for row in rejected), total, rejected[0])
            table = pa.Table.from_pylist(rejected, tables.REJECTED)
            self.files.append(tables.write_table(self.location, "rejected", table))

    def set_aside(self, name: str, rows: DataFrame, reasons: Counter[str], total: int) -> None:
        """Account for those of `rows` that have a reason. `reasons` counts them."""
        if not reasons:
            return
        rejected = rows.where(F.col("reason").isNotNull()).select(*tables.REJECTED.names)
        first = rejected.orderBy("file", "line", "content").head(1)[0]
        self._admit(name, reasons, total, first.asDict())
        location = self.location

        def write(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
            for batch in batches:
                file = tables.write_table(location, "rejected", batch.cast(tables.REJECTED))
                yield pa.table({"json": [file.model_dump_json()]})

        ordered = rejected.repartition(1).sortWithinPartitions("file", "line", "content")
        written = map_tables(ordered, write, RECORDS).collect()
        self.files += [DataFile.model_validate_json(row["json"]) for row in written]

    def _admit(
        self, name: str, reasons: Counter[str], total: int, first: dict[str, object]
    ) -> None:
        count = reasons.total()
        if count > self.max_rejected * total:
            listed = "".join(f"  {rows:,} × {reason}\n" for reason, rows in reasons.most_common())
            place = f"{first['file']}, line {first['line']}" if first["line"] else first["file"]
            raise InputError(
                f"{name}: {count:,} of {total:,} rows ({count / total:.1%}) are malformed, and "
                f"--max-rejected allows {self.max_rejected:.1%}.\n{listed}"
                f"The first is in {place}: {str(first['content'])[:120]!r}\n"
                "Mend these rows, or raise --max-rejected to set them aside."
            )
        self.rejected += reasons
