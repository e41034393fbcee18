"""The account of rows that did not enter a dataset as they were. None is dropped uncounted."""

from collections import Counter
from dataclasses import dataclass, field

import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.events.articles import Articles
from bigfair.inputs.rows import reasons_of, refuse_malformed
from bigfair.store.location import Location
from bigfair.store.manifest import Account
from bigfair.store.tables import DataFile, read_table, write_table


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

    def add_articles(self, news: Articles) -> None:
        """It refuses a table with too many malformed rows, or with no article."""
        if news.rejected and not news.is_ours:
            [first] = news.rejected[:1].to_pylist()
            reasons = reasons_of(news.rejected)
            refuse_malformed(news.name, reasons, news.rows, first, self.max_rejected)
        if not news.table:
            raise InputError(
                f"{news.name} holds no published article. Check that it is the news file."
            )
        self.add(set_aside(self.location, news.rejected) + Account(noted=news.noted))

    def check(self, name: str, account: Account, sound_rows: int) -> None:
        """Refuse an input of which tasks have set too many rows aside."""
        if reasons := Counter(account.rejected):
            [first] = read_table(self.location, account.rejected_files[0])[:1].to_pylist()
            refuse_malformed(name, reasons, sound_rows + reasons.total(), first, self.max_rejected)


def set_aside(location: Location, rejected: pa.Table) -> Account:
    """Store rejected rows, if there are any, and count them."""
    files = [write_table(location, "rejected", rejected)] if rejected else []
    return Account(rejected=reasons_of(rejected), rejected_files=files)
