"""The JSON documents that describe stored things. Each carries its format's version."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, ClassVar, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from bigfair.core.console import warn
from bigfair.core.errors import InputError
from bigfair.store.location import Location

_Value = TypeVar("_Value")
IfAny = Annotated[_Value, Field(exclude_if=lambda value: not value)]  # stored only if it has one

VERSIONS = "versions"
VERSION_PATH = rf"{VERSIONS}/\d+\.json"

_FIRST_BYTES = b'{\n "format_version"'

Kind = TypeVar("Kind", bound="Document")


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
    def read_if_whole(cls, file: Location, root: Location | None = None) -> Self | None:
        """`root` is the folder from which the document names other places, if it does."""
        if not file.has_content():
            return None
        try:
            fields = json.loads(file.read())
            cls.refuse_newer(fields["format_version"], file)
            return cls.model_validate(fields, context=root)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    @classmethod
    def refuse_newer(cls, version: int, holder: object) -> None:
        if version > cls.NEWEST_FORMAT:
            raise InputError(
                f"{holder} has format version {version}, and this bigfair reads up to "
                f"{cls.NEWEST_FORMAT}. Upgrade bigfair."
            )

    def write(self, file: Location, root: Location | None = None) -> None:
        file.write(self._json(root))

    def overwrite(self, file: Location) -> None:
        file.overwrite(self._json())

    def _json(self, root: Location | None = None) -> bytes:
        return self.model_dump_json(indent=1, context=root).encode()


@dataclass(frozen=True)
class Versions(Generic[Kind]):
    """A document with a history, such as a manifest, of which a reader always finds a whole one.

    Each version is first written under a new name. The file with the fixed name is then a copy,
    which saves readers a listing, and which they can do without.
    """

    root: Location
    copy_name: str
    kind: type[Kind]

    def file(self, number: int) -> Location:
        return self.root / VERSIONS / f"{number}.json"

    def numbers(self) -> list[int]:
        """The newest first. A killed writer may have left one that is not whole."""
        if not (folder := self.root / VERSIONS).is_folder():
            return []
        names = [name for name in folder.names() if re.fullmatch(r"(0|[1-9][0-9]*)\.json", name)]
        return sorted((int(name.removesuffix(".json")) for name in names), reverse=True)

    def current(self) -> Kind | None:
        if document := self._copy():
            return document
        for number in self.numbers():
            if document := self.kind.read_if_whole(self.file(number), self.root):
                return document
        return self._copy()  # A writer may have finished meanwhile.

    def free_number(self, lowest: int) -> int:
        """A whole version never changes, even if its writer was killed before the copy."""
        while self.kind.read_if_whole(self.file(lowest), self.root):
            lowest += 1
        return lowest

    def publish(self, document: Kind, number: int) -> None:
        document.write(self.file(number), self.root)
        document.write(self.root / self.copy_name, self.root)

    def publish_and_forget(self, document: Kind) -> None:
        """Publish it as the next version, and remove all but the one before, for slow readers."""
        earlier = self.numbers()
        self.publish(document, max(earlier, default=0) + 1)
        for number in earlier[1:]:
            self.file(number).remove()

    def mend_copy(self, current: Kind) -> None:
        copy = self.root / self.copy_name
        if self.kind.read_if_whole(copy, self.root):
            return
        start = copy.read()[: len(_FIRST_BYTES)].rstrip(b"\0") if copy.is_file() else b""
        if not _FIRST_BYTES.startswith(start):
            raise InputError(
                f"{copy} was not written by bigfair, which needs that name.\n"
                f"Move it away and repeat the command, which restores its own from {VERSIONS}/."
            )
        warn(f"{copy} was missing or cut short, and is restored from {VERSIONS}/.")
        current.write(copy, self.root)

    def _copy(self) -> Kind | None:
        try:
            return self.kind.read_if_whole(self.root / self.copy_name, self.root)
        except OSError:  # A download fails if the file is replaced under it.
            return None
