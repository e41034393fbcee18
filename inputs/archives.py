"""Finding a download's files in its folder or zip."""

import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath

from bigfair.core.errors import InputError
from bigfair.inputs.files import NamedFile, is_litter
from bigfair.inputs.text import text_lines
from bigfair.store.location import Location

MAX_UNPACKED_BYTES = 20 * 2**30


def find_files(
    source: Location, wanted: Sequence[str], staging: Location, folders: Sequence[str] = ()
) -> list[NamedFile]:
    """The `wanted` files of a folder or zip, in any letter case. A zip's go to `staging`.

    Where it holds several splits, the first of `folders` that it has is taken.
    """
    if source.is_folder():
        found = _pick(source, source.files(), wanted, folders)
        return [
            NamedFile(f"{source}/{path}", source / path, (source / path).size()) for path in found
        ]
    if not source.is_file():
        raise InputError(f"{source}: no such folder or zip. Check the path.")
    if not source.name.lower().endswith(".zip"):
        raise InputError(f"{source} is a single file. Give the folder or zip with {_and(wanted)}.")
    with _opened(source) as archive:
        members = _pick(source, archive.namelist(), wanted, folders)
        return [
            _unpack(archive, member, f"{source}:{member}", staging / name)
            for member, name in zip(members, wanted, strict=True)
        ]


def zipped_lines(file: NamedFile, usual_name: str) -> Iterator[str]:
    """The lines of a zip's one text file."""
    with _opened(file.location) as archive:
        texts = [p for p in archive.namelist() if p.lower().endswith(".txt") and not is_litter(p)]
        texts = [path for path in texts if usual_name in path.lower()] or texts
        if len(texts) != 1:
            raise InputError(
                f"{file.name} holds {len(texts)} text files. Zip one {usual_name}.txt."
            )
        _refuse_if_huge(archive, texts[0], file.name)
        with archive.open(texts[0]) as packed:
            yield from text_lines(packed, f"{file.name}:{texts[0]}")


@contextmanager
def _opened(source: Location) -> Iterator[zipfile.ZipFile]:
    try:
        with source.open() as file, zipfile.ZipFile(file) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"{source} is cut short or damaged ({error}). Download it again."
        ) from error


def _and(names: Sequence[str]) -> str:
    return " and ".join(names)


def _pick(
    source: Location, paths: Sequence[str], wanted: Sequence[str], folders: Sequence[str]
) -> list[str]:
    picked = []
    for name in wanted:
        matches = [p for p in paths if PurePosixPath(p).name.lower() == name and not is_litter(p)]
        matches = [path for path in matches if "/" not in path] or matches
        for folder in folders:
            matches = [p for p in matches if PurePosixPath(p).parent.name == folder] or matches
        if not matches:
            raise InputError(f"{source} has no {name}. Give the folder or zip with {_and(wanted)}.")
        if len(matches) > 1:
            raise InputError(
                f"{source} has more than one {name} ({matches[0]}, {matches[1]}).\n"
                "Give the folder of one split, after unpacking if this is a zip."
            )
        picked.append(matches[0])
    return picked


def _refuse_if_huge(archive: zipfile.ZipFile, member: str, name: str) -> None:
    # zipfile never reads past the declared size, so checking that is enough.
    if archive.getinfo(member).file_size > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{name} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**30} GiB.\n"
            "Unpack it yourself and give what it holds."
        )


def _unpack(archive: zipfile.ZipFile, member: str, name: str, target: Location) -> NamedFile:
    _refuse_if_huge(archive, member, name)
    with archive.open(member) as packed, target.writer() as unpacked:
        shutil.copyfileobj(packed, unpacked, 2**20)
    return NamedFile(name, target, target.size())
