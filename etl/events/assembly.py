"""From fragments to their accounts, to whole impressions and distinct clicks, and to histories.

An impression gets its user's clicks from strictly before it. All of a user's clicks and impressions
are sorted into one timeline, and read as a stream. Only the latest 50 clicks pass from one batch to
the next, so a bot costs no more than many readers.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from bigfair.core.console import note
from bigfair.core.metrics import first_position
from bigfair.core.ragged import HISTORY_LIMIT, Array, Ragged, ranges, starts_of_runs
from bigfair.core.spark import map_tables, scatter, table_of
from bigfair.etl.context import merged_segments
from bigfair.etl.events.intake import instant_ids, news_ids_in
from bigfair.etl.events.logs import Logs
from bigfair.etl.ledger import set_aside
from bigfair.events.impressions import (
    LONGEST_PAUSE,
    Entries,
    Joined,
    differs,
    join,
    names_for,
    whole_readers,
)
from bigfair.inputs.rows import DUPLICATES, MAX_CANDIDATES, MIXED, TOO_MANY_CANDIDATES
from bigfair.signals.totals import MICROSECONDS_PER_DAY
from bigfair.store.manifest import Account, Ingestion
from bigfair.store.service import ERASED, MERGES
from bigfair.store.tables import REJECTED, DataFile, read_table, write_table

# At one instant, rows sort in this order. That is what keeps a click out of its own impression.
IMPRESSION, SNAPSHOT, CLICK, ACCOUNT = range(4)

TIMELINE = pa.schema(
    {
        "user_id": pa.string(),
        "time": pa.int64(),
        "kind": pa.int8(),
        "id_order": pa.int64(),
        # What a click adds to a history, or what an impression or a snapshot finds in it.
        "history": pa.binary(),
        "history_length": pa.int64(),
        "impression_id": pa.string(),
        "candidates": pa.binary(),
        "labels": pa.binary(),
        "waits": pa.binary(),
        "segments": pa.string(),
        "page": pa.string(),
        "positions": pa.binary(),
        "shuffled": pa.bool_(),
        "account": pa.string(),
    }
)
HISTORIES = pa.schema([TIMELINE.field(n) for n in ("user_id", "history", "history_length")])

UNSHOWN_CLICKS = "clicks on nothing that was shown, which feed histories only"
MIXED_SEGMENTS = f"impressions with several values of one --segment, kept as {MIXED}"

_MOVES = pa.schema(
    {"old_id": "string", "after": "int64", "until": "int64", "new_id": "string", "of_old": "bool"}
)
_READER = ["user_id", "stranger"]
_MOST_BYTES_OF_A_READER = 32 * 2**20


class Merges:
    """A visitor who logs in: their events up to that moment become their account's."""

    def __init__(self, logs: Logs, files: Sequence[DataFile]) -> None:
        self._job = job = logs.job
        stored = [MERGES.empty_table(), *(read_table(job.location, file) for file in files)]
        logged = [logs.service_log.merges()] if logs.service_log else []
        merges = pa.concat_tables([*stored, *logged]).group_by(MERGES.names).aggregate([])
        visitors, accounts = (logs.forgotten.among(merges[name]) for name in MERGES.names[1:])
        self._all = merges.filter(pa.array(~(visitors | accounts)))
        self._new = self._all.join(pa.concat_tables(stored), MERGES.names, join_type="left anti")

    def applied_to(self, rows: DataFrame, since: int) -> DataFrame:
        """`rows` gain `until`: the time of their merge, or null.

        The `stored` ones were moved by all earlier merges. Those must not move them again, since
        an account that was merged away may have taken in a visitor afterwards.
        """
        moves = _moves(self._all, since, of_old=False)
        # A merge may be logged after a later one of its account.
        ends = {(move["old_id"], move["until"]): move["new_id"] for move in moves}
        for move in _moves(self._new, since, of_old=True):
            moves.append(move | {"new_id": ends[move["old_id"], move["until"]]})
        if not moves:
            return rows.withColumn("until", F.lit(None).cast("long"))
        frame = scatter(self._job.spark, [pa.Table.from_pylist(moves, _MOVES)], iter, _MOVES)
        is_moved = (F.col("user_id") == F.col("old_id")) & (F.col("stored") == F.col("of_old"))
        is_moved &= F.col("time").between(F.col("after") + 1, F.col("until"))
        joined = rows.join(frame, is_moved, "left")
        if "impression_id" in rows.columns:  # None of `instant_ids` may go on naming the visitor.
            at = F.col("time").cast("string")
            old, new = (F.concat(each, F.lit("@"), at) for each in ("old_id", "new_id"))
            renamed = F.when(F.col("impression_id") == old, new).otherwise(F.col("impression_id"))
            joined = joined.withColumn("impression_id", renamed)
        joined = joined.withColumn("user_id", F.coalesce("new_id", "user_id"))
        return joined.select(*rows.columns, "until")

    def write(self) -> list[DataFile]:
        """The dataset keeps its own copy, since `forget` needs it to find a visitor's settled days."""
        merges = self._all.sort_by([(name, "ascending") for name in MERGES.names])
        return [write_table(self._job.location, "ingestion/merges", merges)] if merges else []


def _moves(merges: pa.Table, since: int, of_old: bool) -> list[dict[str, object]]:
    """Where each stretch of an id's time ends up. An id may be merged again, and so may its account."""
    merges = merges.set_column(0, "time", merges["time"].cast(pa.int64()))
    # Under an erased account's hash, `forget` would not find the visitor's rows.
    due = (pc.field("time") >= since) & ~pc.starts_with(pc.field("merged_into"), ERASED)
    rows = zip(*merges.filter(due).to_pydict().values(), strict=True)
    moves, next_move = [], dict[str, dict[str, object]]()
    for time, old_id, account in sorted(rows, reverse=True):
        new_id = next_move[account]["new_id"] if account in next_move else account
        if old_id in next_move:
            next_move[old_id]["after"] = time
        next_move[old_id] = dict(zip(_MOVES.names, [old_id, -1, time, new_id, of_old], strict=True))
        moves.append(next_move[old_id])
    return moves


class Assembler:
    """Fragments of settled days are only context, and those before `since` give only clicks."""

    def __init__(self, logs: Logs, before: Ingestion, since: int) -> None:
        self._location, self._log_name = logs.job.location, logs.events.name
        self._news_ids = logs.news["news_id"].combine_chunks()
        self._gaps = round(logs.gap * 10**6), 0 if logs.clicks_only else LONGEST_PAUSE
        self._first_day, self._since = before.settled, max(before.settled, since)
        at = sum((Counter(f.rows_by_position) for f in before.sources.values()), Counter[int]())
        self._counts_from = first_position(at[0], at[1]) if at and not logs.clicks_only else None
        if self._counts_from == 0:
            note(f"{self._log_name} counts positions from 0, so 1 is added to each.")

    def timeline(self, fragments: DataFrame) -> DataFrame:
        note("Assembling impressions")
        # A logged-out reader lasts for one impression.
        impression = F.coalesce("impression_id", F.concat(F.lit("@"), F.col("time").cast("string")))
        arranged = (
            fragments.drop("stored")
            .withColumn("stranger", F.when(F.col("user_id").isNull(), impression))
            .repartition(*_READER)
            .sortWithinPartitions(*_READER, "time", "superseded", "source", "line")
        )
        return map_tables(arranged, self.assemble, TIMELINE)

    def assemble(self, batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """One task's work."""
        accounts: dict[int, Account] = defaultdict(Account)
        # Clicks at one instant go in the order of their ids, which no indexing can change.
        id_order = pc.rank(self._news_ids).to_numpy()
        for table in whole_readers(batches, _READER, most_bytes=_MOST_BYTES_OF_A_READER):
            yield from self._assemble(table, id_order, accounts)
        texts = [account.model_dump_json() for account in accounts.values()]
        times = [day * MICROSECONDS_PER_DAY for day in accounts]
        yield table_of(TIMELINE, time=times, kind=[ACCOUNT] * len(times), account=texts)

    def _assemble(
        self, fragments: pa.Table, id_order: Array, accounts: dict[int, Account]
    ) -> Iterator[pa.Table]:
        rows = join(_entries(fragments, self._news_ids), *self._gaps)
        shown_rows, labels = rows.candidates()
        starts = np.flatnonzero(differs(rows.impression[shown_rows]))
        shown = Ragged(shown_rows, np.diff(starts, append=len(shown_rows)))
        heads = fragments.take(rows.entry[shown_rows[starts]])

        clicks, was_shown, times = rows.clicks(shown_rows)
        single = Ragged(rows.news[clicks], np.ones(len(clicks), np.int64))
        yield table_of(
            TIMELINE,
            user_id=fragments["user_id"].take(rows.entry[clicks]),
            time=times,
            kind=np.full(len(clicks), CLICK),
            id_order=id_order[single.values],
            history=single.to_bytes(np.int32),
            history_length=single.lengths,
        ).filter(times >= self._first_day * MICROSECONDS_PER_DAY)

        began = heads["time"].to_numpy()
        segments = _segments(fragments, rows)
        wanted = began >= self._since * MICROSECONDS_PER_DAY
        oversized = shown.lengths > MAX_CANDIDATES
        yield table_of(
            TIMELINE,
            user_id=heads["user_id"],
            time=heads["time"],
            kind=np.full(len(heads), IMPRESSION),
            impression_id=heads["impression_id"],
            candidates=Ragged(rows.news[shown_rows], shown.lengths).to_bytes(np.int32),
            labels=Ragged(labels, shown.lengths).to_bytes(np.int8),
            waits=_waits(rows, shown, clicks, times).to_bytes(np.int64),
            segments=segments,
            page=heads["page"],
            **self._positions(fragments, rows, shown),
        ).filter(wanted & ~oversized)

        for place in np.flatnonzero(wanted & oversized):
            [row], size = heads.slice(place, 1).to_pylist(), shown.lengths[place]
            text = f"impression {row['impression_id']} of user {row['user_id']}: {size:,} articles"
            rejected = pa.table([[self._log_name], [None], [TOO_MANY_CANDIDATES], [text]], REJECTED)
            accounts[row["time"] // MICROSECONDS_PER_DAY] += set_aside(self._location, rejected)
        fresh = np.flatnonzero(~fragments["superseded"].to_numpy()[rows.entry])
        repeated = np.delete(fresh, np.unique(rows.event[fresh], return_index=True)[1])
        _note(accounts, DUPLICATES, rows.time[repeated], self._first_day)
        are_mixed = np.asarray(pc.match_substring(segments, MIXED).fill_null(False))
        _note(accounts, MIXED_SEGMENTS, began[are_mixed], self._since)
        _note(accounts, UNSHOWN_CLICKS, times[~was_shown], self._since)

    def _positions(self, fragments: pa.Table, rows: Joined, shown: Ragged) -> dict[str, object]:
        """A candidate has the first position that any of its views gives."""
        if self._counts_from is None:
            return {}
        given = Ragged.from_bytes(fragments["positions"], np.int16)
        logged = np.zeros(len(rows.pair), np.int16)
        logged[(given.lengths > 0)[np.sort(rows.entry)]] = given.values - self._counts_from
        logged = logged[rows.row]
        known = np.flatnonzero((logged > 0) & ~rows.click_alone)
        positions = _first_of_each(rows.pair[shown.values], rows.pair[known], logged[known])
        in_order = ~fragments["shuffled"].fill_null(False).to_numpy()[rows.entry[shown.values]]
        return {
            "positions": Ragged(positions, shown.lengths).to_bytes(np.int16),
            "shuffled": np.bincount(shown.rows, in_order, len(shown)) == 0,
        }


def _entries(fragments: pa.Table, news_ids: pa.Array) -> Entries:
    flags, ids = Ragged.from_bytes(fragments["clicked"], np.bool_), fragments["impression_id"]
    return Entries(
        reader=np.cumsum(starts_of_runs(*fragments.select(_READER).columns)),
        name=names_for(pc.if_else(pc.equal(ids, instant_ids(fragments)), None, ids)),
        time=fragments["time"].to_numpy(),
        click_alone=fragments["from_click_log"].to_numpy(),
        news=Ragged(pc.index_in(news_ids_in(fragments), news_ids).to_numpy(), flags.lengths),
        clicked=flags.values,
    )


def _segments(fragments: pa.Table, rows: Joined) -> pa.ChunkedArray | pa.Array:
    """Of each impression, from all its views."""
    views = np.flatnonzero(differs(rows.entry) & ~rows.click_alone)
    starts = np.flatnonzero(differs(rows.impression[views]))
    return merged_segments(fragments["segments"].take(rows.entry[views]), starts)


def _waits(rows: Joined, shown: Ragged, clicks: Array, click_times: Array) -> Ragged:
    """From an impression's start to each candidate's view and first click. Empty if all are 0."""
    viewed, in_order = rows.time[shown.values], np.argsort(clicks)
    pairs, click_times = rows.pair[clicks[in_order]], click_times[in_order]
    clicked = _first_of_each(rows.pair[shown.values], pairs, click_times)
    waits = np.column_stack([viewed, np.maximum(viewed, clicked)])
    waits -= viewed[shown.starts][shown.rows, None]
    late = np.bincount(shown.rows, waits[:, 1], len(shown)) > 0
    return Ragged(waits[late[shown.rows]].ravel(), 2 * shown.lengths * late)


def _first_of_each(wanted: Array, keys: Array, values: Array) -> Array:
    """For each wanted key, the value at its first place, or 0."""
    places = pc.index_in(wanted, pa.array(keys)).fill_null(len(keys)).to_numpy()
    found: Array = np.append(values, 0)[places]
    return found


def _note(accounts: dict[int, Account], oddity: str, times: Array, first_day: int) -> None:
    days, counts = np.unique(times // MICROSECONDS_PER_DAY, return_counts=True)
    for day, count in zip(days.tolist(), counts.tolist(), strict=True):
        if day >= first_day:
            accounts[day] += Account(noted={oddity: count})


def with_histories(timeline: DataFrame, earlier: DataFrame, snapshot_time: int) -> DataFrame:
    """The impressions with their histories, and each user's history as of `snapshot_time`.

    `earlier` is the last run's snapshot. It stands for all clicks before this timeline.
    """
    kind = F.col("kind")
    past = earlier.drop("stored").withColumns({"time": F.lit(-1), "kind": F.lit(CLICK)})
    is_click = (kind == CLICK) & F.col("user_id").isNotNull()
    rows = timeline.where(is_click | (kind == IMPRESSION))
    rows = rows.unionByName(past, allowMissingColumns=True)
    users = rows.where((kind == CLICK) & (F.col("time") < snapshot_time))
    users = users.select("user_id").distinct()
    snapshots = users.withColumns({"time": F.lit(snapshot_time), "kind": F.lit(SNAPSHOT)})
    arranged = (
        rows.unionByName(snapshots, allowMissingColumns=True)
        .repartition(F.coalesce("user_id", "impression_id"))
        .sortWithinPartitions("user_id", "time", "kind", "id_order")
    )
    return map_tables(arranged, _follow_users, TIMELINE)


def _follow_users(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
    carried = TIMELINE.empty_table()
    for batch in batches:
        rows = pa.concat_tables([carried, batch.cast(TIMELINE)])
        added = Ragged.from_bytes(rows["history"], np.int32)
        clicks = rows["history_length"].fill_null(0).to_numpy()
        new_user = starts_of_runs(rows["user_id"])
        first = np.flatnonzero(new_user)[np.cumsum(new_user) - 1]
        ends, counted = np.cumsum(added.lengths), np.cumsum(clicks)
        kept = np.minimum(ends - added.starts[first], HISTORY_LIMIT)

        # The last row's history goes on to the next batch, as one click that holds it all.
        chosen = np.append(np.flatnonzero(rows["kind"].to_numpy() != CLICK), len(rows) - 1)
        history = Ragged(added.values[ranges((ends - kept)[chosen], kept[chosen])], kept[chosen])
        found = {name: rows[name].take(chosen) for name in TIMELINE.names} | {
            "history": history.to_bytes(np.int32),
            "history_length": (counted - (counted - clicks)[first])[chosen],
        }
        answers = table_of(TIMELINE, **found)
        yield answers[:-1]
        last = {name: answers[name][-1:] for name in HISTORIES.names}
        carried = table_of(TIMELINE, kind=[CLICK], **last)
