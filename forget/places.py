"""Finding all that holds readers in or below a place."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from bigfair.core.console import warn
from bigfair.core.errors import InputError
from bigfair.evaluate.report.folder import PAGE, is_report
from bigfair.forget.named_files import is_output
from bigfair.forget.rewriting import restore_from_spares
from bigfair.store.dataset import DATASET, MANIFEST
from bigfair.store.location import Location
from bigfair.store.lock import LOCK_FILE, kind_begun
from bigfair.store.model import MODEL, MODEL_FILE
from bigfair.store.ownership import FolderKind, files_in
from bigfair.store.production import Production
from bigfair.store.run import RUN, RUN_FILE
from bigfair.store.service_log import LOG_FILE, SERVICE_LOG

REPORT, OUTPUT = "report", "table"

_MARKED_BY = {MANIFEST: DATASET, RUN_FILE: RUN, MODEL_FILE: MODEL, LOG_FILE: SERVICE_LOG}
_OUTPUT_SUFFIXES = (".parquet", ".parq", ".pq")

Found = tuple[Location, str]  # with the name of its kind


def found_in(place: Location) -> list[Found]:
    if not place.exists():
        raise InputError(f"{place}: no such file or folder. Check the path.")
    if place.is_file():
        found = [(place.resolved(), OUTPUT)] if is_output(place) else []
    else:
        found = list(_below(place.resolved()))
    if not found:
        raise InputError(
            f"{place} holds no dataset, run, report, exported model or service's log.\n"
            "Give a folder that bigfair wrote. A service's state forgets by DELETE /users/{id}."
        )
    return found


def _below(root: Location) -> Iterator[Found]:
    restore_from_spares(root, files_in(root, ""))
    names: dict[str, set[str]] = {}  # of the files in each folder
    for file in map(PurePosixPath, files_in(root, "")):
        names.setdefault(str(file.parent), set()).add(file.name)
    kinds: dict[str, FolderKind] = {}
    for path, own in names.items():
        folder = root if path == "." else root / path
        if kind := _kind_of(folder, own):
            kinds[path] = kind
            yield folder, kind.name
        if PAGE in own and is_report(folder):
            yield folder, REPORT
        if "production.json" in own:
            production = Production.read(folder)
            models = (*production.models, *production.withdrawn, *production.candidates)
            yield from ((model, MODEL.name) for model in models if MODEL.is_one(model))
    for path, own in names.items():
        for file in (PurePosixPath(path, name) for name in sorted(own)):
            if not _is_in_one_of(kinds, file):
                yield from _loose(root, root / str(file))


def _kind_of(folder: Location, names: set[str]) -> FolderKind | None:
    """One whose job was killed before it wrote its document counts too."""
    begun = kind_begun(folder) if LOCK_FILE in names else None
    for marker, kind in _MARKED_BY.items():
        if begun == kind.name or (marker in names and kind.is_one(folder)):
            return kind
    for marker, kind in _MARKED_BY.items():
        # Locks of format version 1 name no kind. A damaged document is then refused, not skipped.
        if begun == "" and marker in names:
            return kind
    return None


def _is_in_one_of(kinds: dict[str, FolderKind], file: PurePosixPath) -> bool:
    owners = ((kinds.get(str(folder)), file.relative_to(folder)) for folder in file.parents)
    return any(kind.wrote(str(path)) for kind, path in owners if kind)


def _loose(root: Location, file: Location) -> Iterator[Found]:
    if file.is_link():
        if file.is_folder() and not file.resolved().below(root):
            warn(f"{file} is a link, which is not followed. Give it as a place of its own.")
    elif file.name.endswith("state.db"):
        warn(f"{file} seems to be a service's state, which forgets only by DELETE /users/{{id}}.")
    elif file.name.lower().endswith(_OUTPUT_SUFFIXES) and is_output(file):
        yield file, OUTPUT
