"""The options that every ETL job has."""

from collections.abc import Sequence
from dataclasses import dataclass

DEFAULT_TOKENIZER = "google-bert/bert-base-uncased"


@dataclass(frozen=True)
class EtlSettings:
    tokenizers: Sequence[str] = (DEFAULT_TOKENIZER,)
    cold_threshold: int = 5
    max_rejected: float = 0.01
    master: str | None = None
