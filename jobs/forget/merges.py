"""Finding the visitors who became an account, since erasing the account erases them too."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import BigfairError
from bigfair.store import Dataset, tables
from bigfair.store.location import Location
from bigfair.store.service import ERASED, MERGES, ServiceLog, erased_id

# Such a place is passed over here, and reported when its turn comes.
_FAULTS = BigfairError, OSError, ModuleNotFoundError


def with_merged(
    user_ids: Sequence[str], states: list[str], logs: list[Location], datasets: list[Location]
) -> list[str]:
    merges = pa.concat_tables([MERGES.empty_table(), *_stored_merges(logs, datasets)])
    everyone, latest = set[str](), {*user_ids, *_remembered(user_ids, states)}
    while latest:
        everyone |= latest
        accounts = pc.field("merged_into").isin([*latest, *map(erased_id, latest)])
        latest = set(merges.filter(accounts)["user_id"].to_pylist()) - everyone
    hashes = {each for each in everyone - set(user_ids) if each.startswith(ERASED)}
    for log in logs if hashes else ():
        with suppress(*_FAULTS):
            everyone |= {each for each in ServiceLog(log).readers() if erased_id(each) in hashes}
    return sorted(everyone - hashes)


def _stored_merges(logs: list[Location], datasets: list[Location]) -> Iterator[pa.Table]:
    for log in logs:
        with suppress(*_FAULTS):
            yield ServiceLog(log).merges()
    for dataset in datasets:
        with suppress(*_FAULTS):
            if ingestion := Dataset.open(dataset).manifest.ingestion:
                yield from (tables.read_table(dataset, file) for file in ingestion.merges)


def _remembered(user_ids: Sequence[str], states: list[str]) -> Iterator[str]:
    """A service knows of merges that its log does not have yet."""
    for state in states:
        with suppress(*_FAULTS):
            from bigfair.serve.state.histories import HistoryStore
            from bigfair.serve.state.state_copy import open_log

            histories = HistoryStore(open_log(state))
            yield from (visitor for each in user_ids for visitor in histories.of(each).merged)
