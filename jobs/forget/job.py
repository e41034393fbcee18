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
from bigfair.jobs.forget import files
from bigfair.jobs.forget.datasets import forget_in_dataset
from bigfair.jobs.forget.removal import Forgetting, ForgottenPlace, Removal, parts_of, with_merged
from bigfair.jobs.forget.runs import forget_in_model, forget_in_run
from bigfair.report.page import PAGE, is_report
from bigfair.store.dataset import DATASET, MANIFEST
from bigfair.store.forgotten import Forgotten
from bigfair.store.location import SPARE_NAME, Location
from bigfair.store.model import MODEL, MODEL_FILE
from bigfair.store.ownership import LOCK_FILE, Claim, FolderKind, files_in, kind_begun, locked
from bigfair.store.production import Production
from bigfair.store.run import RUN, RUN_FILE, Run
from bigfair.store.service import LOG_FILE, SERVICE_LOG, is_state, state_beside

REPORT, OUTPUT, STATE = "report", "table", "service's state"
NIGHTS_STORE = "store"  # as its lock names it

# Each kind of folder, with the document that marks it, and how to forget in it.
_FOLDERS: dict[str, tuple[FolderKind, str, Callable[[Removal, Claim], None]]] = {
    DATASET.name: (DATASET, MANIFEST, forget_in_dataset),
    RUN.name: (RUN, RUN_FILE, forget_in_run),
    MODEL.name: (MODEL, MODEL_FILE, forget_in_model),
    SERVICE_LOG.name: (SERVICE_LOG, LOG_FILE, files.forget_in_log),
}

Found = tuple[Location, str]  # with the name of its kind


def forget_readers(places: Sequence[str], state: str | None, user_ids: Sequence[str]) -> Forgetting:
    asked_at = time.time_ns() // 1_000
    found = _find(places)
    states = list(dict.fromkeys([*_named_state(state), *_of_kind(found, STATE)]))
    logs = _of_kind(found, SERVICE_LOG.name)
    addresses = [str(s.local or state) for s in states]
    datasets = {*_of_kind(found, DATASET.name), *_datasets_of_runs(found)}
    everyone = with_merged(user_ids, addresses, logs, list(datasets))
    if not (states or logs):
        note("These places lead to no service. If you run one, also give its log, or --state.")
    done = list[tuple[Removal, str]]()
    failures = list[tuple[Location, Exception]]()

    def forget_in(place: Location, kind: str) -> None:
        note(f"Looking through {place}")
        try:
            _forget_in(kind, removal := Removal(place, everyone, asked_at), state)
            done.append((removal, kind))
        except (BigfairError, OSError) as error:
            failures.append((place, error))

    # The service comes first. The rest waits for a night that is running, which reads those files.
    for place in (*states, *logs):
        forget_in(place, STATE if place in states else SERVICE_LOG.name)
    with ExitStack() as held:
        if stores := {store for place, _ in _stored(found) for store in _stores_above(place)}:
            for store in sorted(stores, key=str):
                held.enter_context(locked(store, NIGHTS_STORE, wait=True))
            found = _find(places)  # A night has added to them, and removed some.
        for place, kind in _stored(found):
            forget_in(place, kind)
    _warn_of_datasets_left(_datasets_of_runs(found), user_ids)

    # A dataset of format version 1 may hold the id 7 as 7.0.
    readers = Forgotten().adding(each for removal, _ in done for each in removal.found)
    were_found = readers.among(pa.array(user_ids))
    removed = [ForgottenPlace(str(each.place), kind, dict(+each.counts)) for each, kind in done]
    result = Forgetting(len(user_ids), int(were_found.sum()), removed)
    if failures:
        raise _unfinished(failures, result)
    for log in logs:  # Only now, since a command that is repeated must find their visitors again.
        with locked(log, SERVICE_LOG.name):
            files.forget_in_logged(Removal(log, everyone, asked_at), "merges")
    listed = {each for removal, _ in done for each in removal.found_parts}
    for user_id in itertools.compress(user_ids, ~were_found):
        if re.match(ROUNDED, user_id):
            raise _unclear_id("a long id that a spreadsheet has rounded, like 1.23457E+11", result)
        if listed.intersection(parts_of(user_id)):
            raise _unclear_id("a list of readers in one cell", result)
    return result


def _of_kind(found: list[Found], kind: str) -> list[Location]:
    return [place for place, own in found if own == kind]


def _stored(found: list[Found]) -> list[Found]:
    """All but what is a service's."""
    return [(place, kind) for place, kind in found if kind not in (STATE, SERVICE_LOG.name)]


def _forget_in(kind: str, removal: Removal, state: str | None) -> None:
    if kind == STATE:
        _forget_in_state(removal, str(removal.place.local or state))
    elif kind == REPORT:
        files.forget_in_report(removal)
    elif kind == OUTPUT:
        files.forget_in_output(removal)
    else:
        folder_kind, _, forget_in = _FOLDERS[kind]
        _refuse_links(removal.place, folder_kind)
        with locked(removal.place, kind) as held:
            forget_in(removal, held)


def _refuse_links(root: Location, kind: FolderKind) -> None:
    """What lies behind a link may be another folder's, and so can be neither removed nor left."""
    for path in files_in(root, ""):
        if (link := root / path).is_link():
            behind = (f"{path}/{each}" for each in files_in(link, ""))
            if kind.wrote(path) or any(map(kind.wrote, behind)):
                raise InputError(
                    f"{link} is a link, and what lies behind it may belong to another folder.\n"
                    "Put a copy in its place, and repeat the command."
                )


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


def _datasets_of_runs(found: list[Found]) -> set[Location]:
    datasets = set()
    for run in _of_kind(found, RUN.name):
        with suppress(BigfairError, OSError):  # It is reported when its turn comes.
            datasets.add(Run.open(run).dataset_location)
    return datasets


def _warn_of_datasets_left(datasets: set[Location], user_ids: Sequence[str]) -> None:
    for dataset in sorted(datasets, key=str):
        with suppress(BigfairError, OSError):
            if dataset.is_folder() and not Forgotten.read(dataset).among(pa.array(user_ids)).all():
                warn(f"{dataset} has not forgotten them, so its runs may score them again.")


def _unclear_id(cause: str, result: Forgetting) -> InputError:
    return InputError(
        f"no place holds one of the table's ids, which seems to be {cause}. Only the others are "
        "erased.\nWrite each id whole, on a line of its own, and repeat the command.",
        result,
    )


def _unfinished(failures: Sequence[tuple[Location, Exception]], result: Forgetting) -> BigfairError:
    causes = "\n".join(f"{place}: {error}" for place, error in failures)
    is_input = all(isinstance(error, InputError) for _, error in failures)
    return (InputError if is_input else BigfairError)(
        f"the readers may still be in {len(failures):,} of {len(failures) + len(result.places):,} "
        f"places.\n{causes}\nMend that, and repeat the command.",
        result,
    )


def _find(places: Sequence[str]) -> list[Found]:
    found = {(each.resolved(), kind) for one in places for each, kind in found_in(Location.of(one))}
    return sorted(found, key=lambda each: (each[0].uri, each[1]))


def found_in(place: Location) -> list[Found]:
    if not place.exists():
        raise InputError(f"{place}: no such file or folder. Check the path.")
    if place.is_file():
        kinds = {OUTPUT: files.is_output(place), STATE: is_state(place)}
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


def _named_state(state: str | None) -> list[Location]:
    """A server's place is only a name for messages, with no password."""
    if not state:
        return []
    if "://" in state:
        return [Location(re.sub(r"(?<=://).*@|\?.*", "", state))]
    file = Location.of(state).resolved()
    if not is_state(file := (file / "state.db").resolved() if file.is_folder() else file):
        raise InputError(f"--state is {state}, which is no service's state. Check the path.")
    return [file]


def _stores_above(place: Location) -> Iterator[Location]:
    """A nightly job's store has its dataset one folder down, and all else two."""
    for folder in (place.parent, place.parent.parent):
        with suppress(OSError, InputError):  # It may lie beyond the bucket, or beyond our rights.
            if kind_begun(folder) == NIGHTS_STORE:
                yield folder


def _below(root: Location) -> Iterator[Found]:
    for path in files_in(root, ""):  # Finish what a killed `overwrite` began.
        if spare := re.fullmatch(f"(?P<folder>(.*/)?){SPARE_NAME}", path):
            (root / (spare["folder"] + spare["name"])).restore()
    paths = list(map(PurePosixPath, files_in(root, "")))
    names = defaultdict(set)
    for file in paths:
        names[file.parent].add(file.name)
    kinds = {}
    for parent, own in names.items():
        folder = root / str(parent) if parent.name else root
        if kind := _kind_of(folder, own):
            kinds[parent] = kind
            yield folder, kind.name
        if PAGE in own and is_report(folder):
            yield folder, REPORT
        if "production.json" in own:
            production = Production.read(folder)
            models = (*production.models, *production.withdrawn, *production.candidates)
            yield from ((model, MODEL.name) for model in models if MODEL.is_one(model))
    for file in paths:
        if not any(kinds[p].wrote(str(file.relative_to(p))) for p in file.parents if p in kinds):
            yield from _single_file(root, root / str(file))


def _kind_of(folder: Location, names: set[str]) -> FolderKind | None:
    """One whose job was killed before it wrote its document counts too."""
    begun = kind_begun(folder) if LOCK_FILE in names else None
    for kind, marker, _ in _FOLDERS.values():
        if begun == kind.name or (marker in names and kind.is_one(folder)):
            return kind
    # Locks of format version 1 name no kind. A damaged document is then refused, not skipped.
    marked = (kind for kind, marker, _ in _FOLDERS.values() if marker in names)
    return next(marked, None) if begun == "" else None


def _single_file(root: Location, file: Location) -> Iterator[Found]:
    if file.is_link():
        if file.is_folder() and not file.resolved().below(root):
            warn(f"{file} is a link, which is not followed. Give it as a place of its own.")
    elif file.name.endswith((".db", ".sqlite", ".sqlite3")) and is_state(file):
        yield file, STATE
    elif file.name.lower().endswith((".parquet", ".parq", ".pq")) and files.is_output(file):
        yield file, OUTPUT
