"""Finding a download's files in its folder or zip."""

import shutil
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from bigfair.core.errors import InputError
from bigfair.store.location import Location

MAX_UNPACKED_BYTES = 20 * 2**30


@dataclass(frozen=True)
class NamedFile:
    name: str  # as the user knows it, also when it was unpacked elsewhere
    location: Location


def is_litter(path: str) -> bool:
    """What macOS, Spark and editors leave beside data files."""
    return any(part.startswith((".", "_")) for part in PurePosixPath(path).parts)


def find_files(source: Location, wanted: Sequence[str], staging: Location) -> list[NamedFile]:
    """The `wanted` files of a folder or zip, in any letter case. A zip's go to `staging`."""
    if source.is_folder():
        found = _pick(source, source.files(), wanted)
        return [NamedFile(f"{source}/{path}", source / path) for path in found]
    if not source.is_file():
        raise InputError(f"{source}: no such folder or zip. Check the path.")
    if not source.name.lower().endswith(".zip"):
        raise InputError(f"{source} is a single file. Give the folder or zip with {_and(wanted)}.")
    try:
        with source.open() as file, zipfile.ZipFile(file) as archive:
            members = _pick(source, archive.namelist(), wanted)
            return [
                _unpack(archive, member, f"{source}:{member}", staging / name)
                for member, name in zip(members, wanted, strict=True)
            ]
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"{source} is cut short or damaged ({error}). Download it again."
        ) from error


def _and(names: Sequence[str]) -> str:
    return " and ".join(names)


def _pick(source: Location, paths: Sequence[str], wanted: Sequence[str]) -> list[str]:
    picked = []
    for name in wanted:
        matches = [p for p in paths if PurePosixPath(p).name.lower() == name and not is_litter(p)]
        matches = [path for path in matches if "/" not in path] or matches
        if not matches:
            raise InputError(f"{source} has no {name}. Give the folder or zip with {_and(wanted)}.")
        if len(matches) > 1:
            raise InputError(
                f"{source} has more than one {name} ({matches[0]}, {matches[1]}).\n"
                "Give the folder of one split, after unpacking if this is a zip."
            )
        picked.append(matches[0])
    return picked


def _unpack(archive: zipfile.ZipFile, member: str, name: str, target: Location) -> NamedFile:
    # zipfile never reads past the declared size, so checking that is enough.
    if archive.getinfo(member).file_size > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{name} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**30} GiB.\n"
            "Unpack it yourself and give the folder."
        )
    with archive.open(member) as packed, target.writer() as unpacked:
        shutil.copyfileobj(packed, unpacked, 2**20)
    return NamedFile(name, target)
