"""The account of rows that did not enter a dataset as they were. None is dropped uncounted."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from bigfair.core.spark import map_and_collect
from bigfair.inputs.rows import reasons_of, refuse_malformed
from bigfair.store import tables
from bigfair.store.location import Location
from bigfair.store.manifest import Account
from bigfair.store.tables import DataFile


@dataclass
class Ledger:
    location: Location
    max_rejected: float
    rejected: Counter[str] = field(default_factory=Counter)
    noted: Counter[str] = field(default_factory=Counter)
    files: list[DataFile] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)

    def add(self, account: Account) -> None:
        self.rejected.update(account.rejected)
        self.noted.update(account.noted)
        self.files += account.rejected_files

    def set_aside_rows(
        self, name: str, rejected: pa.Table, total: int, however_many: bool = False
    ) -> None:
        """Account for the rejected rows of a table that the driver read."""
        if rejected.num_rows and not however_many:
            [first] = rejected[:1].to_pylist()
            refuse_malformed(name, reasons_of(rejected), total, first, self.max_rejected)
        self.add(account_of(self.location, rejected))

    def set_aside(self, name: str, rows: DataFrame, reasons: Counter[str], total: int) -> None:
        """Account for those of `rows` that have a reason. `reasons` counts them."""
        if not reasons:
            return
        rejected = rows.where(F.col("reason").isNotNull()).select(*tables.REJECTED.names)
        first = rejected.orderBy("file", "line", "content").head(1)[0]
        refuse_malformed(name, reasons, total, first.asDict(), self.max_rejected)
        self.rejected += reasons
        location = self.location

        def write(batches: Iterator[pa.Table]) -> Iterator[DataFile]:
            for batch in batches:
                yield tables.write_table(location, "rejected", batch.cast(tables.REJECTED))

        ordered = rejected.repartition(1).sortWithinPartitions("file", "line", "content")
        self.files += map_and_collect(ordered, write, DataFile)

    def check_stored(self, name: str, account: Account, total: int) -> None:
        if account.rejected_files:
            [first] = tables.read_table(self.location, account.rejected_files[0])[:1].to_pylist()
            refuse_malformed(name, Counter(account.rejected), total, first, self.max_rejected)


def account_of(location: Location, rejected: pa.Table) -> Account:
    """Store rejected rows, if there are any, and count them."""
    files = [tables.write_table(location, "rejected", rejected)] if rejected.num_rows else []
    return Account(rejected=reasons_of(rejected), rejected_files=files)
