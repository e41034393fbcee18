"""The options that every ETL job has."""

from collections.abc import Sequence
from dataclasses import dataclass

DEFAULT_TOKENIZER = "google-bert/bert-base-uncased"
MULTILINGUAL_TOKENIZER = "FacebookAI/xlm-roberta-base"
EVENT_ROLES = ("user_id", "news_id", "time", "impression_id", "clicked", "title", "category")


@dataclass(frozen=True)
class EtlSettings:
    tokenizers: Sequence[str] = (DEFAULT_TOKENIZER,)
    cold_threshold: int = 5
    max_rejected: float = 0.01
    master: str | None = None


class EventDefaults:
    test_days = 7
    valid_days = 1
    late_days = 2
