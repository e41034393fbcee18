"""`audit --scores`: one self-contained table, evaluated in this process. It needs no Spark."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text, mix
from bigfair.core.ragged import Array, Ragged
from bigfair.evaluate.audit.checks import rank_likeness, refuse_malformed, refuse_ranks, scores_of
from bigfair.evaluate.buckets import COLD_THRESHOLD, Buckets
from bigfair.evaluate.results import Evaluation
from bigfair.evaluate.summary import Scored, summarize
from bigfair.evaluate.totals import Audience, Tally, Totals, user_keys
from bigfair.inputs.numbers import numbers_of
from bigfair.inputs.roles import Roles, parse_columns
from bigfair.inputs.rows import Rows
from bigfair.inputs.tables import read_table_rows, refuse_unused_columns, rows_in_footers
from bigfair.inputs.values import flags_of, ids_of
from bigfair.store.location import Location

MAX_ROWS = 150_000_000
_REQUIRED = ("impression_id", "user_id", "score", "clicked", "history_length")
_IMPRESSIONS_AT_ONCE = 8_192

Columns = dict[str, Array]


def audit_scores(
    places: Sequence[str], columns: Sequence[str], cold_threshold: int | None, edges: str | None
) -> Evaluation:
    given = parse_columns(columns, (*_REQUIRED, "news_id"))
    roles = Roles(_REQUIRED, ("news_id",), given, numeric=["score", "history_length"])
    for place in places:
        _refuse_too_many(place, rows_in_footers(place))
    refuse_unused_columns(given, [(place, roles) for place in places])
    buckets = Buckets.parse(COLD_THRESHOLD if cold_threshold is None else cold_threshold, edges)
    totals, audiences, identities = zip(*(_total(p, roles, buckets) for p in places), strict=True)
    for place, identity in zip(places, identities, strict=True):
        if identity != identities[0]:
            raise InputError(
                f"{places[0]} and {place} differ in their impressions, users, clicks or histories."
                "\nCheckpoints can be compared only on the same data."
            )
    model = Scored(Location.of(places[-1]).name, dict(enumerate(totals, 1)))
    return summarize([model], buckets, audiences[0], data=", ".join(places))


def _total(place: str, roles: Roles, buckets: Buckets) -> tuple[Totals, Audience, int]:
    """The table's totals, its users, and a number that is equal for tables of the same data."""
    table = _read(place, roles)
    tallies, sums = [], np.zeros(1, np.int64)
    likeness = impressions = 0
    for rows, sizes in _impressions(table):
        scores = Ragged(rows["score"], sizes)
        _refuse_mixed(place, roles, rows, scores)
        users, lengths = (rows[name][scores.starts] for name in ("user", "history_length"))
        tally = Tally.of(users, lengths, Ragged(rows["clicked"], sizes), scores.values, buckets)
        sums, impressions = sums + tally.sums, impressions + len(sizes)
        tallies.append((tally.users, tally.cells))
        likeness += int(rank_likeness(scores).sum())
    refuse_ranks(place, likeness)

    users, cells = map(np.concatenate, zip(*tallies, strict=True))
    distinct, which = np.unique(users, return_inverse=True)
    seen_in = np.zeros(len(distinct), np.int64)
    np.bitwise_or.at(seen_in, which, 1 << cells)
    return (
        Totals(sums, impressions),
        Audience(Counter(seen_in.tolist())),
        int(table["identity"].sum()),
    )


def _read(place: str, roles: Roles) -> Columns:
    """Ids are kept as hashes, which brings a row down to some 40 bytes."""
    batches, count = [], 0
    for rows in read_table_rows(place, roles):
        count += len(rows)
        _refuse_too_many(place, count)
        batches.append(_checked(rows))
    return {name: np.concatenate([batch.pop(name) for batch in batches]) for name in [*batches[0]]}


def _refuse_too_many(place: str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(
            f"{place} has more than the limit of {MAX_ROWS:,} rows.\n"
            "Take a sample of its users, or use `bigfair audit DATASET PREDICTIONS`."
        )


def _checked(rows: Rows) -> Columns:
    impressions, clicked = ids_of(rows, "impression_id"), flags_of(rows, "clicked")
    lengths = numbers_of(rows, "history_length").fill_null(-1).to_numpy()
    rows, scores = scores_of(rows.reject(impressions.is_null(), "no impression id"))
    rows = rows.reject(clicked.is_null(), "a clicked that is not 0, 1, true or false")
    whole = (lengths >= 0) & (lengths < 2**31) & (np.floor(lengths) == lengths)
    refuse_malformed(rows.reject(pa.array(~whole), "a history_length that is no count"))
    news = ids_of(rows, "news_id")
    columns = {
        "impression": hash_text(impressions),
        "user": user_keys(ids_of(rows, "user_id"), impressions),
        "history_length": lengths.astype(np.int32),
        "clicked": clicked.to_numpy(zero_copy_only=False),
    }
    return columns | {
        "identity": mix(*columns.values()).sum(keepdims=True),
        "news": hash_text(news.fill_null("")) * news.is_valid().to_numpy(zero_copy_only=False),
        "score": scores.to_numpy(),
    }


def _impressions(table: Columns) -> Iterator[tuple[Columns, Array]]:
    """Some whole impressions at a time: their rows, and how many each has."""
    order = np.argsort(table["impression"], kind="stable")
    keys = table["impression"][order]
    bounds = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))
    for first in range(0, len(bounds) - 1, _IMPRESSIONS_AT_ONCE):
        some = bounds[first : first + _IMPRESSIONS_AT_ONCE + 1]
        rows = order[some[0] : some[-1]]
        yield {name: table[name][rows] for name in table.keys() - {"identity"}}, np.diff(some)


def _refuse_mixed(place: str, roles: Roles, rows: Columns, impressions: Ragged) -> None:
    first = impressions.starts[impressions.rows]
    pairs = mix(rows["impression"], rows["news"])
    repeated = rows["news"] != 0
    repeated[np.unique(pairs, return_index=True)[1]] = False
    faults = {
        "has several users": rows["user"] != rows["user"][first],
        "has several history lengths": rows["history_length"] != rows["history_length"][first],
        "repeats an article": repeated,
    }
    for fault, found in faults.items():
        if found.any():
            raise InputError(
                f"{place}: impression {_id_of(place, roles, rows['impression'][found][0])} {fault}."
                "\nGive each impression an id of its own, and each of its candidates one row."
            )


def _id_of(place: str, roles: Roles, key: int) -> str:
    ids = (ids_of(rows, "impression_id") for rows in read_table_rows(place, roles))
    return next(str(found) for some in ids for found in some.filter(hash_text(some) == key))
