"""Going through the places. One that fails does not keep the others from being done."""

import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress

import pyarrow as pa

from bigfair.core.console import note, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.events.ids import ROUNDED
from bigfair.jobs.forget.commands import Forgetting, ForgottenPlace
from bigfair.jobs.forget.datasets import forget_in_dataset
from bigfair.jobs.forget.models import forget_in_model
from bigfair.jobs.forget.named_files import forget_in_log, forget_in_output
from bigfair.jobs.forget.places import (
    NIGHTS_STORE,
    OUTPUT,
    REPORT,
    STATE,
    Found,
    found_in,
    named_state,
    stores_above,
)
from bigfair.jobs.forget.removal import Removal, parts_of
from bigfair.jobs.forget.reports import forget_in_report
from bigfair.jobs.forget.rewriting import refuse_links
from bigfair.jobs.forget.runs import forget_in_run
from bigfair.store.dataset import DATASET
from bigfair.store.forgotten import Forgotten
from bigfair.store.location import Location
from bigfair.store.lock import Claim, locked
from bigfair.store.model import MODEL
from bigfair.store.ownership import FolderKind
from bigfair.store.run import RUN, Run
from bigfair.store.service_log import SERVICE_LOG

_OF_A_SERVICE = (STATE, SERVICE_LOG.name)
_LOCKED_FOLDERS: dict[str, tuple[FolderKind, Callable[[Removal, Claim], None]]] = {
    DATASET.name: (DATASET, forget_in_dataset),
    RUN.name: (RUN, forget_in_run),
    MODEL.name: (MODEL, forget_in_model),
    SERVICE_LOG.name: (SERVICE_LOG, forget_in_log),
}


def forget_readers(
    places: Sequence[Location], state: str | None, user_ids: Sequence[str]
) -> Forgetting:
    asked_at, runs = time.time_ns() // 1_000, []
    removed, readers, listed, failures = [], set[str](), set[str](), []
    with ExitStack() as held_stores:
        for place, kind in _in_turn(places, state, held_stores):
            note(f"Looking through {place}")
            removal = Removal(place, user_ids, asked_at)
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
    for user_id in itertools.compress(user_ids, ~were_found):
        if re.match(ROUNDED, user_id):
            raise _no_reader("a long id that a spreadsheet has rounded, like 1.23457E+11", result)
        if listed.intersection(parts_of(user_id)):
            raise _no_reader("a list of readers in one cell", result)
    return result


def _in_turn(places: Sequence[Location], state: str | None, held: ExitStack) -> Iterator[Found]:
    """The service comes first. The rest waits for a night that is running, which reads those files."""

    def find() -> list[Found]:
        found = {(each.resolved(), kind) for place in places for each, kind in found_in(place)}
        return sorted(found, key=lambda each: (each[0].uri, each[1]))

    found = find()
    if not (state or any(kind in _OF_A_SERVICE for _, kind in found)):
        note("These places lead to no service. If you run one, also give its log, or --state.")
    yield from dict.fromkeys([*named_state(state), *(each for each in found if each[1] == STATE)])
    yield from (each for each in found if each[1] == SERVICE_LOG.name)
    stored = [place for place, kind in found if kind not in _OF_A_SERVICE]
    if stores := {store for place in stored for store in stores_above(place)}:
        for store in sorted(stores, key=str):
            held.enter_context(locked(store, NIGHTS_STORE, wait=True))
        found = find()  # A night has added to them, and removed some.
    yield from (each for each in found if each[1] not in _OF_A_SERVICE)


def _no_reader(cause: str, result: Forgetting) -> InputError:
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
        from bigfair.serve.state.erasing import Eraser
        from bigfair.serve.state.opening import open_log
        from bigfair.serve.state.state_copy import StateCopy
    except ModuleNotFoundError as error:
        raise InputError(
            f"{error.name} is not installed here. Run it where `serve` runs."
        ) from error

    removal.found = Eraser(StateCopy(log := open_log(state))).erase(removal.user_ids)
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
