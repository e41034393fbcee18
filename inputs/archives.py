"""Finding a download's files in its folder or zip."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from bigfair.core.errors import InputError
from bigfair.inputs.files import NamedFile, is_litter, open_member, opened_zip
from bigfair.store.location import Location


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
    files = []
    with opened_zip(source) as archive:
        members = _pick(source, archive.namelist(), wanted, folders)
        for member, plain_name in zip(members, wanted, strict=True):
            name, target = f"{source}:{member}", staging / plain_name
            with open_member(archive, member, name) as packed, target.writer() as unpacked:
                shutil.copyfileobj(packed, unpacked, 2**20)
            files.append(NamedFile(name, target, target.size()))
    return files


def zipped_lines(file: NamedFile, usual_name: str) -> Iterator[str]:
    """The lines of a zip's one text file."""
    texts = [each for each in file.members() if each.suffix == ".txt"]
    texts = [each for each in texts if usual_name in str(each.member).lower()] or texts
    if len(texts) != 1:
        raise InputError(f"{file.name} holds {len(texts)} text files. Zip one {usual_name}.txt.")
    return texts[0].lines()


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
