"""`audit --scores`: flat tables of scores, with a row for each candidate, held in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core import metrics
from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text, mix
from bigfair.core.metrics import LAST_POSITION, UNKNOWN_POSITION, PositionEffect
from bigfair.core.options import listed
from bigfair.core.ragged import Array, Ragged
from bigfair.evaluate import plan
from bigfair.evaluate.bootstrap import MetricTotals, mean_over_users
from bigfair.evaluate.kernel import TALLIES, ScoredBatch, Tallies, tally
from bigfair.evaluate.options import MeasureOptions
from bigfair.evaluate.plan import BUILT_IN, BY_LOGIN, DAY, NEVER, CountingPlan, Scope, Segment
from bigfair.evaluate.predictions import checked_scores, rank_likeness, refuse_ranks
from bigfair.evaluate.results import Evaluation, Unclicked
from bigfair.evaluate.summary import summarize_files
from bigfair.evaluate.workers import LocalWorkers, Step
from bigfair.events.ids import ids_of
from bigfair.events.times import times_if_any
from bigfair.inputs.files import list_files
from bigfair.inputs.reader import (
    headers_of,
    read_table_rows,
    refuse_unused_columns,
    rows_in_footers,
)
from bigfair.inputs.roles import Roles, parse_columns, places_of, refuse_absent, segment_role
from bigfair.inputs.rows import Rows, flags_of, floats_of, segment_values, text_of

MAX_ROWS = 150_000_000
REQUIRED = ("impression_id", "user_id", "score", "clicked", "history_length")
OPTIONAL = ("news_id", "position", "shuffled", "time", "published", "title")

_IMPRESSIONS_AT_ONCE = 8_192
_FAR_FEWER = 0.8  # of heavy readers' share of lists with a click

ArraysByRole = dict[str, Array]


def audit_scores(places: Sequence[str], options: MeasureOptions) -> Evaluation:
    """The first table gives the impressions and their segments, and the others only their scores."""
    everything = [*places, *listed(options.baseline)]
    column_names = parse_columns(options.columns, [*REQUIRED, *OPTIONAL])
    whole = Roles(REQUIRED, OPTIONAL, column_names, numeric=["score", "history_length"])
    roles = [whole] * len(places)
    if options.baseline:
        roles.append(whole.making_optional(["user_id", "clicked", "history_length"]))
    for place in everything:
        _refuse_too_many_rows(place, rows_in_footers(place))
    refuse_unused_columns(column_names, zip(everything, roles, strict=True))

    news, columns = Numbering(), _segment_columns(places[0], whole, options.segments)
    first = FlatTable.read(places[0], replace(whole, segments=columns), news)
    first.refuse_mixed()
    segments = {name: first.values_of(name) for name in options.segments}
    scope = _scope_of(first, news.texts, segments, ", ".join(places), options)

    def batches() -> Iterator[ScoredBatch]:
        for source, place in enumerate(everything):
            table = FlatTable.read(place, roles[source], news) if source else first
            scores = first.scores_from(table) if source else first.columns["score"]
            likeness = 0
            for shown, rows in first.shown(segments, first.has_news and table.has_news):
                likeness += int(rank_likeness(Ragged(scores[rows.values], rows.lengths)).sum())
                yield ScoredBatch(source, shown, scores[rows.values])
            refuse_ranks(place, likeness)

    tallies = Tallies(scope.plan)
    tallies.count(LocalWorkers(), batches(), Step(partial(tally, scope.plan), TALLIES))
    totals = [MetricTotals(tallies, source) for source in range(len(everything))]
    evaluation = summarize_files(scope, everything, totals, has_baseline=bool(options.baseline))
    evaluation.unclicked = _uneven_misses(first, evaluation.cold_threshold)
    return evaluation


class Numbering:
    """Texts as numbers, in the order first seen. A null is -1."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    def numbers(self, texts: pa.Array) -> Array:
        encoded, known = texts.dictionary_encode(), self._numbers
        numbers = [known.setdefault(text, len(known)) for text in encoded.dictionary.to_pylist()]
        found: Array = np.array([*numbers, -1], np.int32)[encoded.indices.fill_null(-1).to_numpy()]
        return found

    @property
    def texts(self) -> pa.Array:
        return pa.array(self._numbers, pa.string())


@dataclass(frozen=True)
class FlatTable:
    """Ids are kept as hashes and numbers, which brings a row down to some 40 bytes."""

    place: str
    roles: Roles
    columns: ArraysByRole  # by role, for those that the table has
    segment_values: dict[str, Numbering]
    titles: dict[int, str]  # by an article's number

    @classmethod
    def read(cls, place: str, roles: Roles, news: Numbering) -> "FlatTable":
        values = {name: Numbering() for name in roles.segments}
        batches: list[ArraysByRole] = []
        present, count, titles = None, 0, dict[int, str]()
        for rows in read_table_rows(place, roles):
            count += len(rows)
            _refuse_too_many_rows(place, count)
            present = present or rows.table.column_names
            batches.append(_checked(rows, present, news) | _segments(rows, values))
            titles |= _titles(rows, batches[-1])
        columns = {n: np.concatenate([batch.pop(n) for batch in batches]) for n in [*batches[0]]}
        return cls(place, roles, columns, values, titles)

    @property
    def has_news(self) -> bool:
        return "news_id" in self.columns and bool(self.columns["news_id"].min() >= 0)

    @cached_property
    def times(self) -> Array | None:
        """Each impression's earliest, if every row has one."""
        if "time" not in self.columns or self.columns["time"].max() == NEVER:
            return None
        rows = self.impressions
        earliest: Array = np.minimum.reduceat(self.columns["time"][rows.values], rows.starts)
        return earliest

    @cached_property
    def positions(self) -> Array | None:
        """From 1, however the table counts. None unless it tells most lists' candidates apart."""
        logged = self.columns.get("position")
        if logged is None or 2 * np.count_nonzero(logged >= 0) <= len(logged):
            return None
        lists = Ragged(logged[self.impressions.values], self.impressions.lengths)
        lowest, highest = (
            each.reduceat(lists.values, lists.starts) for each in (np.minimum, np.maximum)
        )
        if 2 * np.count_nonzero(highest > lowest) < np.count_nonzero(lists.lengths > 1):
            return None
        first = metrics.first_position(*(int(np.count_nonzero(logged == each)) for each in (0, 1)))
        from_1: Array = (logged + 1 - first).clip(UNKNOWN_POSITION, LAST_POSITION)
        return from_1.astype(np.int8)

    def pair_counts(self, only_shuffled: bool = False) -> Array:
        assert self.positions is not None
        counts = np.zeros((3, LAST_POSITION, LAST_POSITION), np.int64)
        for _, rows in self.slices():
            if only_shuffled:
                in_order = rows.where(~self.columns["shuffled"][rows.values]).lengths
                rows = rows.take(np.flatnonzero(in_order == 0))
            positions = Ragged(self.positions[rows.values], rows.lengths)
            counts += metrics.pair_counts(positions, self.columns["clicked"][rows.values])
        return counts

    @cached_property
    def impressions(self) -> Ragged:
        """The rows of each impression."""
        order = np.argsort(self.columns["impression_id"], kind="stable")
        keys = self.columns["impression_id"][order]
        bounds = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))
        return Ragged(order, np.diff(bounds))

    def first_seen(self, articles: int) -> Array:
        """When each article was published, or else first shown."""
        published, first_view = np.full(articles, NEVER), np.full(articles, NEVER)
        for role, earliest in (("published", published), ("time", first_view)):
            if self.has_news and role in self.columns:
                np.minimum.at(earliest, self.columns["news_id"], self.columns[role])
        return np.where(published < NEVER, published, first_view)

    def first_rows(self, role: str) -> Array:
        """A value for each impression."""
        values: Array = self.columns[role][self.impressions.values[self.impressions.starts]]
        return values

    def slices(self) -> Iterator[tuple[slice, Ragged]]:
        """Some impressions at a time, and the rows of each."""
        impressions = self.impressions
        for first in range(0, len(impressions), _IMPRESSIONS_AT_ONCE):
            some = slice(first, first + _IMPRESSIONS_AT_ONCE)
            start, lengths = impressions.starts[first], impressions.lengths[some]
            yield some, Ragged(impressions.values[start : start + lengths.sum()], lengths)

    def values_of(self, segment: str) -> pa.Array:
        """Each impression's."""
        if segment in self.segment_values:
            numbers = self.first_rows(segment_role(segment))
            return pa.DictionaryArray.from_arrays(numbers, self.segment_values[segment].texts)
        if not places_of(segment, [DAY]):
            return pa.array(self.first_rows("logged_out"))
        if self.times is None:
            raise InputError(
                f"--by {segment} needs a time in every row of {self.place}, as ISO text, epoch "
                "seconds or milliseconds.\nName its column with --column time=NAME."
            )
        return plan.day_texts(self.times).dictionary_encode()

    def shown(
        self, segments: dict[str, pa.Array], with_news: bool
    ) -> Iterator[tuple[pa.Table, Ragged]]:
        """Some impressions at a time as the kernel takes them, and the rows of each."""
        columns = self.columns
        for some, rows in self.slices():
            first = rows.values[rows.starts]
            shown = {
                "user": columns["user_id"][first].view(np.int64),
                "logged_out": columns["logged_out"][first],
                "history_length": columns["history_length"][first],
                "impression": columns["impression_id"][first].view(np.int64),
                **{segment_role(name): values[some] for name, values in segments.items()},
            }
            if self.times is not None:
                shown["time"] = self.times[some]
            for name, column, dtype in (
                ("labels", columns["clicked"], np.int8),
                ("positions", self.positions, np.int16),
                ("news", columns["news_id"] if with_news else None, np.int32),
            ):
                if column is not None:
                    shown[name] = Ragged(column[rows.values], rows.lengths).to_bytes(dtype)
            yield pa.table(shown), rows

    def refuse_mixed(self) -> None:
        one_each = {"user_id": "users", "history_length": "history lengths"}
        one_each |= {segment_role(name): f"values of {name}" for name in self.segment_values}
        for _, rows in self.slices():
            own, first = rows.values, rows.values[rows.starts[rows.rows]]
            faults = {
                f"has several {what}": self.columns[role][own] != self.columns[role][first]
                for role, what in one_each.items()
            }
            if "news_id" in self.columns:
                faults["repeats an article"] = self._repeats(own)
            for fault, found in faults.items():
                if found.any():
                    raise InputError(
                        f"{self.place}: impression {self.id_at(own[found][0])} {fault}.\nGive each "
                        "impression an id of its own, and each of its candidates one row. A segment "
                        "describes a whole impression."
                    )

    def _repeats(self, rows: Array) -> Array:
        keys = [role for role in ("impression_id", "news_id", "position") if role in self.columns]
        repeated: Array = self.columns["news_id"][rows] >= 0
        repeated[np.unique(self._hashed(keys, rows), return_index=True)[1]] = False
        return repeated

    def scores_from(self, other: "FlatTable") -> Array:
        """Another table's scores for this one's rows. All that both tell of a row must be equal."""
        shared = [role for role in REQUIRED if role != "score" and role in other.columns]
        if self.has_news and other.has_news:
            shared.append("news_id")
        elif "clicked" not in shared:
            raise InputError(
                f"{other.place} cannot be paired with {self.place}.\nGive both a news_id in every "
                f"row, or give {other.place} the column clicked."
            )
        ours, theirs = (table._hashed(shared, slice(None)) for table in (self, other))
        our_order, their_order = (np.argsort(keys, kind="stable") for keys in (ours, theirs))
        if not np.array_equal(ours[our_order], theirs[their_order]):
            raise InputError(
                f"{self.place} and {other.place} differ in their impressions, candidates, users, "
                f"clicks or histories, as in impression {self._first_difference(other, ours, theirs)}."
                "\nScores can be compared only on the same data."
            )
        scores = np.empty(len(ours))
        scores[our_order] = other.columns["score"][their_order]
        return scores

    def _first_difference(self, other: "FlatTable", ours: Array, theirs: Array) -> str:
        keys, which = np.unique(np.concatenate([ours, theirs]), return_inverse=True)
        sides = (which[: len(ours)], which[len(ours) :])
        counts = [np.bincount(side, minlength=len(keys)) for side in sides]
        row = int(np.argmax((counts[0] != counts[1])[which]))
        return self.id_at(row) if row < len(ours) else other.id_at(row - len(ours))

    def _hashed(self, roles: Sequence[str], rows: Array | slice) -> Array:
        return mix(*(self.columns[role][rows] for role in roles))

    def id_at(self, row: int) -> str:
        """The table is read again for it, since only its hash was kept."""
        key = self.columns["impression_id"][row]
        ids = (ids_of(rows, "impression_id") for rows in read_table_rows(self.place, self.roles))
        return next(str(found) for some in ids for found in some.filter(hash_text(some) == key))


def _scope_of(
    table: FlatTable,
    news: pa.Array,
    values: dict[str, pa.Array],
    data: str,
    options: MeasureOptions,
) -> Scope:
    segments = [Segment.of(name, plan.counts_by_value(each)) for name, each in values.items()]
    if table.first_rows("logged_out").any():
        segments.append(BY_LOGIN)
    effect, has_positions = options.effect_override, table.positions is not None
    if effect and not has_positions:
        raise InputError(
            f"--position-effect needs each row's position in {table.place}, as a whole number "
            "that differs within a list.\nName its column with --column position=NAME."
        )
    if not effect and has_positions and "shuffled" in table.columns:
        effect = PositionEffect.estimate(table.pair_counts(only_shuffled=True)[:2])
    titles = pc.coalesce(pa.array(map(table.titles.get, range(len(news))), pa.string()), news)
    cold_threshold = options.cold_threshold_or(metrics.COLD_THRESHOLD)
    batches = (shown for shown, _ in table.shown({}, with_news=False))
    examples = plan.draw_examples(batches, cold_threshold, titles) if table.has_news else {}
    counting = CountingPlan(
        cold_threshold,
        options.history_edges,
        segments,
        hash_text(news),
        table.first_seen(len(news)),
        list(examples),
        effect,
        metrics.estimate_scrolling(table.pair_counts(), effect) if effect else 1.0,
    )
    about = Evaluation(data=data, cold_threshold=cold_threshold, metric=options.metric)
    about.notes = list(plan.notes_on(counting, has_positions))
    about.examples = list(examples.values())
    if (times := table.times) is not None:
        about.first_day = plan.day_of(times.min())
        about.last_day = plan.day_of(times.max())
    return Scope(counting, pa.table({"news_id": news, "title": titles}), about)


def _uneven_misses(table: FlatTable, cold_threshold: int) -> Unclicked | None:
    """A table may hold a recommender's own top lists, and then one with no click is its miss."""
    rows, users = table.impressions, table.first_rows("user_id")
    has_click = np.maximum.reduceat(table.columns["clicked"][rows.values], rows.starts) > 0
    are_cold = metrics.is_cold(table.first_rows("history_length"), cold_threshold)
    if are_cold.all() or not are_cold.any():
        return None
    cold, heavy = (mean_over_users(has_click[each], users[each]) for each in (are_cold, ~are_cold))
    if cold.value >= _FAR_FEWER * heavy.value or (cold - heavy).interval[1] >= 0:
        return None
    return Unclicked(heavy=1 - heavy.value, cold=1 - cold.value)


def _segment_columns(place: str, roles: Roles, asked: Sequence[str]) -> list[str]:
    """Those that are read from the table. Its own column takes the place of a built-in segment."""
    files = list_files(place)
    names = next((header.names for header in headers_of(files, roles)), ()) if asked else ()
    columns = [name for name in asked if places_of(name, names) or not places_of(name, BUILT_IN)]
    refuse_absent(columns, headers_of(files, roles), "--by")
    return columns


def _refuse_too_many_rows(place: str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(
            f"{place} has more than the limit of {MAX_ROWS:,} rows.\n"
            "Take a sample of its users, or use `bigfair audit DATASET PREDICTIONS`."
        )


def _checked(rows: Rows, present: Sequence[str], news: Numbering) -> ArraysByRole:
    impressions = ids_of(rows, "impression_id")
    rows = rows.reject(impressions.is_null(), "no impression id")
    clicked = flags_of(rows, "clicked")
    lengths = floats_of(rows, "history_length").fill_null(-1).to_numpy()
    if "clicked" in present:
        rows = rows.reject(clicked.is_null(), "a clicked that is not 0, 1, true or false")
    if "history_length" in present:
        whole = (lengths >= 0) & (lengths < 2**31) & (np.floor(lengths) == lengths)
        rows = rows.reject(pa.array(~whole), "a history_length that is no count")

    columns = {"impression_id": hash_text(impressions), "score": checked_scores(rows).to_numpy()}
    if "clicked" in present:
        columns["clicked"] = clicked.to_numpy(zero_copy_only=False)
    if "history_length" in present:
        columns["history_length"] = lengths.astype(np.int32)
    if "user_id" in present:
        users = ids_of(rows, "user_id")
        columns["user_id"] = plan.user_keys(users, impressions)
        columns["logged_out"] = users.is_null().to_numpy(zero_copy_only=False)
    if "news_id" in present:
        columns["news_id"] = news.numbers(ids_of(rows, "news_id"))
    if "position" in present:
        columns["position"] = _positions(ids_of(rows, "position"))
    if "shuffled" in present and not pa.types.is_nested(rows["shuffled"].type):
        columns["shuffled"] = flags_of(rows, "shuffled").fill_null(False).to_numpy(False)
    for role in {"time", "published"}.intersection(present):
        columns[role] = times_if_any(rows, role).fill_null(NEVER).to_numpy()
    return columns


def _positions(texts: pa.Array) -> Array:
    """Any text tells repeats apart, so what is no whole number becomes a negative hash."""
    is_number = pc.match_substring_regex(texts, r"^\d{1,9}$").fill_null(False)
    numbers = pc.if_else(is_number, texts, "0").cast(pa.int32()).to_numpy()
    hashes = ~(hash_text(texts.fill_null("")) >> 33).astype(np.int32)
    return np.where(is_number.to_numpy(False), numbers, hashes)


def _titles(rows: Rows, columns: ArraysByRole) -> dict[int, str]:
    has_titles = "title" in rows.table.column_names and not pa.types.is_nested(rows["title"].type)
    if not (has_titles and "news_id" in columns):
        return {}
    titles = text_of(rows, "title")
    titled = np.flatnonzero(pc.not_equal(titles, "").fill_null(False).to_numpy(False))
    news, first = np.unique(columns["news_id"][titled], return_index=True)
    return dict(zip(news.tolist(), titles.take(titled[first]).to_pylist(), strict=True))


def _segments(rows: Rows, values: dict[str, Numbering]) -> ArraysByRole:
    columns = {}
    for name, known in values.items():
        columns[segment_role(name)] = known.numbers(
            segment_values(rows, name).fill_null(plan.UNKNOWN)
        )
        plan.refuse_too_many_values(name, len(known))
    return columns
