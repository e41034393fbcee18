"""Finding all that holds readers, and going through it. A place that fails stops no other."""

import itertools
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import PurePosixPath

import pyarrow as pa

from bigfair.core.console import note, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.events.ids import ROUNDED
from bigfair.jobs.forget.datasets import forget_in_dataset
from bigfair.jobs.forget.files import (
    forget_in_log,
    forget_in_logged,
    forget_in_output,
    forget_in_report,
    is_output,
)
from bigfair.jobs.forget.removal import (
    Forgetting,
    ForgottenPlace,
    Removal,
    parts_of,
    refuse_links,
    restore_from_spares,
    with_merged,
)
from bigfair.jobs.forget.runs import forget_in_model, forget_in_run
from bigfair.report.page import PAGE, is_report
from bigfair.store.dataset import DATASET, MANIFEST
from bigfair.store.forgotten import Forgotten
from bigfair.store.location import Location
from bigfair.store.model import MODEL, MODEL_FILE
from bigfair.store.ownership import LOCK_FILE, Claim, FolderKind, files_in, kind_begun, locked
from bigfair.store.production import Production
from bigfair.store.run import RUN, RUN_FILE, Run
from bigfair.store.service import LOG_FILE, SERVICE_LOG, is_state, state_beside

REPORT, OUTPUT, STATE = "report", "table", "service's state"
NIGHTS_STORE = "store"  # as its lock names it

_MARKED_BY = {MANIFEST: DATASET, RUN_FILE: RUN, MODEL_FILE: MODEL, LOG_FILE: SERVICE_LOG}
_OUTPUT_SUFFIXES = (".parquet", ".parq", ".pq")
_STATE_SUFFIXES = (".db", ".sqlite", ".sqlite3")

Found = tuple[Location, str]  # with the name of its kind

_OF_A_SERVICE = (STATE, SERVICE_LOG.name)
_LOCKED_FOLDERS: dict[str, tuple[FolderKind, Callable[[Removal, Claim], None]]] = {
    DATASET.name: (DATASET, forget_in_dataset),
    RUN.name: (RUN, forget_in_run),
    MODEL.name: (MODEL, forget_in_model),
    SERVICE_LOG.name: (SERVICE_LOG, forget_in_log),
}


def forget_readers(places: Sequence[str], state: str | None, user_ids: Sequence[str]) -> Forgetting:
    asked_at, runs = time.time_ns() // 1_000, []
    removed, readers, listed, failures = [], set[str](), set[str](), []
    by_kind = defaultdict(list)
    for place, kind in (*named_state(state), *(found := _find(places))):
        by_kind[kind].append(place)
    states, logs = [str(each.local or state) for each in by_kind[STATE]], by_kind[SERVICE_LOG.name]
    everyone = with_merged(user_ids, states, logs, by_kind[DATASET.name])
    with ExitStack() as held_stores:
        for place, kind in _places_in_order(places, found, state, held_stores):
            note(f"Looking through {place}")
            removal = Removal(place, everyone, asked_at)
            runs += [place] if kind == RUN.name else []
            try:
                _forget_in(kind, removal, state)
            except (BigfairError, OSError) as error:
                failures.append((place, error))
                continue
            removed.append(ForgottenPlace(str(place), kind, dict(+removal.counts)))
            readers |= removal.found
            listed |= removal.found_parts
    _warn_of_datasets_left(runs, user_ids)
    # A dataset of format version 1 may hold the id 7 as 7.0.
    were_found = Forgotten().adding(readers).among(pa.array(user_ids))
    result = Forgetting(len(user_ids), int(were_found.sum()), removed)
    if failures:
        raise _unfinished(failures, result)
    for log in logs:  # Only now, since a command that is repeated must find their visitors again.
        with locked(log, SERVICE_LOG.name):
            forget_in_logged(Removal(log, everyone, asked_at), "merges")
    for user_id in itertools.compress(user_ids, ~were_found):
        if re.match(ROUNDED, user_id):
            raise _unclear_id("a long id that a spreadsheet has rounded, like 1.23457E+11", result)
        if listed.intersection(parts_of(user_id)):
            raise _unclear_id("a list of readers in one cell", result)
    return result


def _find(places: Sequence[str]) -> list[Found]:
    found = {(each.resolved(), kind) for one in places for each, kind in found_in(Location.of(one))}
    return sorted(found, key=lambda each: (each[0].uri, each[1]))


def _places_in_order(
    places: Sequence[str], found: list[Found], state: str | None, held: ExitStack
) -> Iterator[Found]:
    """The service comes first. The rest waits for a night that is running, which reads those files."""
    if not (state or any(kind in _OF_A_SERVICE for _, kind in found)):
        note("These places lead to no service. If you run one, also give its log, or --state.")
    yield from dict.fromkeys([*named_state(state), *(each for each in found if each[1] == STATE)])
    yield from (each for each in found if each[1] == SERVICE_LOG.name)
    stored = [place for place, kind in found if kind not in _OF_A_SERVICE]
    if stores := {store for place in stored for store in stores_above(place)}:
        for store in sorted(stores, key=str):
            held.enter_context(locked(store, NIGHTS_STORE, wait=True))
        found = _find(places)  # A night has added to them, and removed some.
    yield from (each for each in found if each[1] not in _OF_A_SERVICE)


def _unclear_id(cause: str, result: Forgetting) -> InputError:
    return InputError(
        f"no place holds one of the table's ids, which seems to be {cause}. Only the others are "
        "erased.\nWrite each id whole, on a line of its own, and repeat the command.",
        result,
    )


def _forget_in(kind: str, removal: Removal, state: str | None) -> None:
    if kind == STATE:
        _forget_in_state(removal, str(removal.place.local or state))
    elif kind == REPORT:
        forget_in_report(removal)
    elif kind == OUTPUT:
        forget_in_output(removal)
    else:
        folder_kind, forget_in = _LOCKED_FOLDERS[kind]
        refuse_links(removal.place, folder_kind)
        with locked(removal.place, kind) as held:
            forget_in(removal, held)


def _forget_in_state(removal: Removal, state: str) -> None:
    """As `DELETE /users/{id}` does. Only this needs the service's packages."""
    try:
        from bigfair.serve.state.state_copy import StateCopy, open_log
    except ModuleNotFoundError as error:
        raise InputError(
            f"{error.name} is not installed here. Run it where `serve` runs."
        ) from error

    removal.found = StateCopy(log := open_log(state)).erase_readers(removal.user_ids)
    removal.counts["histories"] = len(removal.found)
    log.tidy()


def _warn_of_datasets_left(runs: Sequence[Location], user_ids: Sequence[str]) -> None:
    datasets = set()
    for run in runs:
        with suppress(BigfairError):
            datasets.add(Run.open(run).dataset_location)
    for dataset in sorted(datasets, key=str):
        with suppress(BigfairError, OSError):
            if dataset.is_folder() and not Forgotten.read(dataset).among(pa.array(user_ids)).all():
                warn(f"{dataset} has not forgotten them, so its runs may score them again.")


def _unfinished(failures: Sequence[tuple[Location, Exception]], result: Forgetting) -> BigfairError:
    causes = "\n".join(f"{place}: {error}" for place, error in failures)
    is_input = all(isinstance(error, InputError) for _, error in failures)
    return (InputError if is_input else BigfairError)(
        f"the readers may still be in {len(failures):,} of {len(failures) + len(result.places):,} "
        f"places.\n{causes}\nMend that, and repeat the command.",
        result,
    )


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
                yield from _single_file(root, root / str(file))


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


def _single_file(root: Location, file: Location) -> Iterator[Found]:
    if file.is_link():
        if file.is_folder() and not file.resolved().below(root):
            warn(f"{file} is a link, which is not followed. Give it as a place of its own.")
    elif file.name.endswith(_STATE_SUFFIXES) and is_state(file):
        yield file, STATE
    elif file.name.lower().endswith(_OUTPUT_SUFFIXES) and is_output(file):
        yield file, OUTPUT
