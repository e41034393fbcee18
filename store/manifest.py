"""What one version of a dataset consists of."""

from datetime import date
from typing import Any

from bigfair.store.records import Document, Record
from bigfair.store.tables import DataFile

SPLITS = ("train", "valid", "test")


class Part(Record):
    """Some impressions of one UTC day, with a user's rows together, and their training samples."""

    day: date
    split: str
    impressions: DataFile
    samples: DataFile | None
    labelled: int
    clicks: int
    cold_impressions: int
    anonymous_impressions: int
    history_clicks: int


class TokenFile(Record):
    """The token ids of one news file, and how well the tokenizer suited its titles."""

    news_path: str
    file: DataFile
    words: int
    tokens: int
    unknown_tokens: int
    truncated_titles: int


class TokenTable(Record):
    name: str
    fingerprint: str
    tokenizer_path: str
    files: list[TokenFile]


class Manifest(Document):
    version: int
    settings: dict[str, Any]
    cold_threshold: int
    articles: int
    news: list[DataFile]
    token_tables: list[TokenTable]
    parts: list[Part]
    users: dict[str, int]  # distinct ones in each split, and in "all"
    rejected: dict[str, int]  # rows, by reason
    rejected_files: list[DataFile]
    noted: dict[str, int]  # oddities that are counted but are no fault, such as duplicates
    caveats: list[str] = []  # what a reader of any result on this data must be told

    def paths(self) -> set[str]:
        """Every file that this version needs."""
        files = [*self.news, *self.rejected_files]
        files += [entry.file for table in self.token_tables for entry in table.files]
        files += [file for part in self.parts for file in (part.impressions, part.samples) if file]
        return {file.path for file in files} | {table.tokenizer_path for table in self.token_tables}
