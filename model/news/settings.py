"""What a news encoder reads of an article, and its sizes."""

import re

from pydantic import Field, field_validator

from bigfair.core.settings import Settings

FIELDS = ("title", "abstract", "category")


class NewsSettings(Settings, frozen=True):
    fields: list[str] | None = None  # by default the title, and for NAML the category too
    attention_heads: int = Field(default=16, ge=0)
    projection_size: int = Field(default=0, ge=0)
    embedding_size: int = Field(default=300, ge=1)
    hidden_size: int = Field(default=400, ge=1)
    glove: str | None = None

    @property
    def reads_abstracts(self) -> bool:
        return "abstract" in (self.fields or ())

    @field_validator("fields", mode="before")
    @classmethod
    def _in_one_order(cls, given: object) -> list[str] | None:
        """From a list, or from names between commas."""
        if given is None:
            return None
        names = re.findall(r"\w+", str(given).lower())
        if "title" not in names or set(names) - set(FIELDS):
            raise ValueError("should be title, and besides it abstract, category or both")
        return [name for name in FIELDS if name in names]
