"""Finding all that holds readers in or below a place."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath

from bigfair.core.console import warn
from bigfair.core.errors import InputError
from bigfair.evaluate.report.folder import PAGE, is_report
from bigfair.jobs.forget.named_files import is_output
from bigfair.jobs.forget.rewriting import restore_from_spares
from bigfair.store.dataset import DATASET, MANIFEST
from bigfair.store.location import Location
from bigfair.store.lock import LOCK_FILE, kind_begun
from bigfair.store.model import MODEL, MODEL_FILE
from bigfair.store.ownership import FolderKind, files_in
from bigfair.store.production import Production
from bigfair.store.run import RUN, RUN_FILE
from bigfair.store.service_log import LOG_FILE, SERVICE_LOG
from bigfair.store.service_states import is_state, state_beside

REPORT, OUTPUT, STATE = "report", "table", "service's state"
NIGHTS_STORE = "store"  # as its lock names it

_MARKED_BY = {MANIFEST: DATASET, RUN_FILE: RUN, MODEL_FILE: MODEL, LOG_FILE: SERVICE_LOG}
_OUTPUT_SUFFIXES = (".parquet", ".parq", ".pq")
_STATE_SUFFIXES = (".db", ".sqlite", ".sqlite3")

Found = tuple[Location, str]  # with the name of its kind


def found_in(place: Location) -> list[Found]:
    if not place.exists():
        raise InputError(f"{place}: no such file or folder. Check the path.")
    if place.is_file():
        kinds = {OUTPUT: is_output(place), STATE: is_state(place)}
        found = [(place.resolved(), kind) for kind, is_so in kinds.items() if is_so]
    else:
        found = list(_below(place.resolved()))
    if not found:
        raise InputError(
            f"{place} holds no dataset, run, report, exported model, or service's log or state.\n"
            "Give a folder that bigfair wrote."
        )
    beside = (Location.of(state_beside(each)) for each in {place, *dict(found)})
    return [*found, *((file, STATE) for file in beside if is_state(file))]


def named_state(state: str | None) -> list[Found]:
    """A server's place is only a name for messages, with no password."""
    if not state:
        return []
    if "://" in state:
        return [(Location(re.sub(r"(?<=://).*@|\?.*", "", state)), STATE)]
    file = Location.of(state).resolved()
    if not is_state(file := (file / "state.db").resolved() if file.is_folder() else file):
        raise InputError(f"--state is {state}, which is no service's state. Check the path.")
    return [(file, STATE)]


def stores_above(place: Location) -> Iterator[Location]:
    """A nightly job's store has its dataset one folder down, and all else two."""
    for folder in (place.parent, place.parent.parent):
        with suppress(OSError, InputError):  # It may lie beyond the bucket, or beyond our rights.
            if kind_begun(folder) == NIGHTS_STORE:
                yield folder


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
    elif file.name.endswith(_STATE_SUFFIXES) and is_state(file):
        yield file, STATE
    elif file.name.lower().endswith(_OUTPUT_SUFFIXES) and is_output(file):
        yield file, OUTPUT
