"""The JSON documents that describe stored things. Each carries its format's version."""

import json
from typing import Annotated, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from bigfair.core.errors import InputError
from bigfair.store.location import Location

_Value = TypeVar("_Value")
IfAny = Annotated[_Value, Field(exclude_if=lambda value: not value)]  # stored only if it has one


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Document(Record):
    NEWEST_FORMAT: ClassVar[int] = 1

    format_version: int = 1

    @classmethod
    def read(cls, file: Location) -> Self:
        if document := cls.read_if_whole(file):
            return document
        raise InputError(
            f"{file} is missing or damaged, or was not written by bigfair. Restore it from a copy."
        )

    @classmethod
    def read_if_whole(cls, file: Location) -> Self | None:
        if not file.has_content():
            return None
        try:
            fields = json.loads(file.read())
            cls.refuse_newer(fields["format_version"], file)
            return cls.model_validate(fields)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    @classmethod
    def refuse_newer(cls, version: int, holder: object) -> None:
        if version > cls.NEWEST_FORMAT:
            raise InputError(
                f"{holder} has format version {version}, and this bigfair reads up to "
                f"{cls.NEWEST_FORMAT}. Upgrade bigfair."
            )

    def write(self, file: Location) -> None:
        file.write(self.model_dump_json(indent=1).encode())
