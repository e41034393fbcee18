"""The JSON documents that describe stored things. Each carries its format's version."""

import json
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict

from bigfair.core.errors import InputError
from bigfair.store.location import Location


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
            if fields["format_version"] > cls.NEWEST_FORMAT:
                raise InputError(
                    f"{file} has format version {fields['format_version']}, and this bigfair reads "
                    f"up to {cls.NEWEST_FORMAT}. Upgrade bigfair."
                )
            return cls.model_validate(fields)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def write(self, file: Location) -> None:
        file.write(self.model_dump_json(indent=1).encode())
