"""What an article is: one row for each published id, with its texts as a reader sees them."""

import html
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from unicodedata import normalize

import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json, to_json

from bigfair.core.console import warn
from bigfair.core.errors import InputError
from bigfair.core.options import ColumnMap, column_pairs, plain_name
from bigfair.core.tokenizer import even_spaces
from bigfair.events.ids import checked_ids
from bigfair.events.times import times_if_any
from bigfair.inputs.delimited import has_digit
from bigfair.inputs.reader import read_table_rows, refuse_unused_columns
from bigfair.inputs.roles import Roles, other_column, parse_columns
from bigfair.inputs.rows import (
    PREAMBLE,
    Rows,
    are_lists,
    characters_of,
    each_distinct,
    items_of,
    names_of,
    parse_flag,
    parsed,
    reasons_of,
    text_of,
    values_of,
)
from bigfair.store import tables
from bigfair.store.location import Place
from bigfair.store.service import DATE_CLEARED, EDITED, ServiceLog


def _state_marked_by(column: str) -> str | None:
    """That of an article for which a column such as `is_draft` or `deleted_at` is set."""
    found = _MARK.fullmatch(plain_name(column))
    return _STATES[found["flag"] or found["time"]] if found else None


def _columns_if_mind(rows: Sequence[list[str]]) -> list[str] | None:
    """A table with no header may be any, and so must have all MIND's columns, or four."""
    return MIND_NEWS[: len(rows[0])] if len(rows[0]) in (4, 8) and has_digit(rows[0][0]) else None


MIND_NEWS = ["news_id", "category", "subcategory", "title", "abstract", "url"]
MIND_NEWS += ["entities", "more entities"]
ARTICLES = tables.WHOLE_NEWS.remove(0)
ARTICLE_ROLES = Roles(
    ("news_id", "title"),
    ("abstract", "category", "published", "status", "tags", "data"),
    aliases={
        "abstract": ["subtitle"],
        "published": ["published_at", "published_time"],
        "status": ["post_status", "is_published"],
    },
    also_reads=lambda name: name in ("withheld", EDITED) or _state_marked_by(name) is not None,
    by_position=_columns_if_mind,
)

NOT_ARTICLES = "rows of the news table with neither id nor title"
UNPUBLISHED = "rows of articles that are not published, left out"
OTHER_TITLES = "other titles of an article, of which the first is kept"
UNREADABLE_PUBLISHED = (
    "articles whose published is no time: no embargo, and aged from their first view"
)
LISTED_CATEGORIES = "articles whose category is a list, of which the first name is kept"
MOST_BYTES_OF_DATA = 2_048

_UNREADABLE_EMBARGO = (
    "a published time that cannot be read, and may be an embargo (write it as in "
    "2024-03-05T06:00:00Z, or give the ETL its spelling with --time-format)"
)
_NAMELESS_TAGS = (
    "articles whose tags are records, left out (name their field, as in --column tags=tags.name)"
)
_UNFIT_DATA = f"data that is no JSON object of at most {MOST_BYTES_OF_DATA:,} bytes, left out"
_NAMELESS_CATEGORIES = (
    "articles whose category is a list with no name, left without one (name a field of records "
    "as in --column category=category.name)"
)
_LIVE, _SCHEDULED, _DRAFT, _WITHDRAWN = "live", "scheduled", "draft", "withdrawn"
_STATES = {
    word: state
    for state, words in {
        _LIVE: "publish published public live online active true t yes 1",
        _SCHEDULED: "future scheduled embargoed",
        _DRAFT: "draft autodraft pending review inreview inherit revision sent false f no 0",
        _WITHDRAWN: "trash trashed deleted removed retracted withdrawn unpublished private hidden "
        "unlisted archived expired offline inactive",
    }.items()
    for word in words.split()
}
_MARK = re.compile(
    r"(is)?(?P<flag>draft|deleted|trashed|removed|retracted|unpublished|private|hidden)"
    r"|(?P<time>deleted|trashed|removed|retracted)(at|on)"
)
_ENTITY = re.compile(r"&(?:amp;)*(#\d{1,7}|#x[\da-f]{1,6}|[a-z][a-z\d]{1,31});", re.IGNORECASE)
_END_TAG = re.compile(r"</[a-z]\w*>|<br ?/?>", re.IGNORECASE)
_BREAK = re.compile(r"</(p|div|li|h\d)>|<br ?/?>", re.IGNORECASE)
_TAG = re.compile(r"</?[a-z][^<>]*>", re.IGNORECASE)
_READ = pa.schema([*ARTICLES, ("state", pa.string()), ("edited", pa.int64())])
_IS_TITLED = pc.field("title") != ""
_NESTED = r"""^(\{\s*["']|\[\s*["'{]|\{\}$)"""


@dataclass
class Articles:
    name: str
    table: pa.Table  # of `ARTICLES`
    rejected: pa.Table
    rows: int
    noted: Counter[str]
    unpublished: Sequence[str] = ()  # the ids that the table has, and that must not be recommended
    is_ours: bool = False  # whether `serve --log` wrote the table


def listed_articles(place: Place, column: ColumnMap = None) -> Articles:
    """For a command that has no place to set malformed rows aside. `column` is its option."""
    known = [*ARTICLE_ROLES.required, *ARTICLE_ROLES.optional]
    roles = replace(ARTICLE_ROLES, given=parse_columns(column_pairs(column), known))
    refuse_unused_columns(roles.given, [(place, roles)])
    articles = articles_of(str(place), read_table_rows(place, roles), roles, insist=True)
    for oddity, count in (articles.noted + reasons_of(articles.rejected)).items():
        warn(f"{place}: {count:,} × {oddity}")
    if not len(listed := articles.table.filter(pc.field("withheld").is_null())):
        raise InputError(f"{place} holds no published article. Check that it is the news table.")
    withheld = articles.table.filter(pc.field("withheld").is_valid())["news_id"].to_pylist()
    return replace(articles, table=listed, unpublished=[*articles.unpublished, *withheld])


def articles_of(
    name: str,
    batches: Iterable[Rows],
    roles: Roles,
    time_format: str | None = None,
    insist: bool = False,
) -> Articles:
    noted, total, is_ours = Counter[str](), 0, True
    found = [_READ.empty_table()]
    rejected = [tables.REJECTED.empty_table()]
    for batch in batches:
        rows, articles = _checked(batch, roles, time_format, noted)
        if insist and not rows.is_ours:
            rows.insist()
        found.append(articles)
        rejected.append(rows.rejected())
        total, is_ours = total + len(rows), is_ours and rows.is_ours
    table = _as_last_edited(pa.concat_tables(found))
    # A draft may be the next version of a live article. One that was withdrawn is gone.
    is_withdrawn = _has_id_in(table.filter(pc.field("state") == _WITHDRAWN))
    live = table.filter((pc.field("state") == _LIVE) & ~is_withdrawn)
    noted[UNPUBLISHED] += len(table) - len(live)
    unpublished = pc.unique(table.filter(~_has_id_in(live))["news_id"]).to_pylist()
    # A log may serve as the news table, and name an article without its title.
    kept = live.filter(_IS_TITLED | ~_has_id_in(live.filter(_IS_TITLED)))
    noted["rows with no title, of an article that has one"] += len(live) - len(kept)
    distinct = distinct_articles(kept, noted)
    return Articles(name, distinct, pa.concat_tables(rejected), total, noted, unpublished, is_ours)


def _has_id_in(articles: pa.Table) -> pc.Expression:
    return pc.field("news_id").isin(pc.unique(articles["news_id"]))


def first_rows(articles: pa.Table, ids: pa.Array) -> pa.Table:
    """For each id its first row, or one of nulls."""
    return articles.take(pc.index_in(ids, articles["news_id"]))


def _with_column(table: pa.Table, name: str, column: pa.Array) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, column)


def _as_last_edited(rows: pa.Table) -> pa.Table:
    """A service logs an article again when it is edited. Its last row alone is kept.

    That row lacks the texts if no model of the service had the article. The latest ones then stay.
    """
    edited = rows.filter(pc.field("edited").is_valid())
    ids = pc.unique(edited["news_id"])
    own = rows.filter(_has_id_in(edited))
    own = own.sort_by([("edited", "descending")])
    last = first_rows(pa.concat_tables([own.filter(_IS_TITLED), own]), ids)
    last = _with_column(last, "withheld", first_rows(own, ids)["withheld"])
    return pa.concat_tables([rows.filter(~_has_id_in(edited)), last])


def with_edits(news: Articles, log: ServiceLog) -> Articles:
    """A publisher's own table, with the changes that editors made in the service."""
    edits = log.edits_after(0)
    # What the publisher's own table has withdrawn stays so.
    if not (edits := edits.filter(~pc.field("news_id").isin(pa.array(news.unpublished, "string")))):
        return news
    logged = articles_of("", read_table_rows(log.folder / "news", ARTICLE_ROLES), ARTICLE_ROLES)
    edited = logged.table.filter(_has_id_in(edits))
    own = first_rows(news.table, edited["news_id"])
    # A service that never had an article logs only that it is blocked or deleted.
    has_texts = pc.or_(pc.not_equal(edited["title"], ""), own["title"].is_null())
    columns = {name: pc.if_else(has_texts, edited[name], own[name]) for name in ARTICLES.names}
    # It logs null for what it was never told, but `[]` or `{}` for what an editor has cleared.
    told = first_rows(edits.filter(_IS_TITLED)[::-1], edited["news_id"])
    was_told = {name: told[name].is_valid() for name in ("tags", "data")}
    undated = edits.filter(edits[DATE_CLEARED])["news_id"]
    was_told["published"] = pc.is_in(edited["news_id"], undated)
    for name, is_told in was_told.items():
        columns[name] = pc.coalesce(edited[name], pc.if_else(is_told, None, own[name]))
    edited = pa.table(columns | {"withheld": edited["withheld"]}, ARTICLES)
    return replace(news, table=pa.concat_tables([news.table.filter(~_has_id_in(edited)), edited]))


def distinct_articles(articles: pa.Table, noted: Counter[str]) -> pa.Table:
    """The first row of each id, with its texts' white space evened out."""
    articles = tables.conformed(articles, ARTICLES)
    titles = even_spaces(articles["title"])
    abstracts = even_spaces(articles["abstract"])
    abstracts = pc.if_else(pc.equal(abstracts, ""), None, abstracts)
    articles = _with_column(_with_column(articles, "title", titles), "abstract", abstracts)
    distinct = first_rows(articles, pc.unique(articles["news_id"]))
    variants = len(articles.group_by(["news_id", "title"]).aggregate([]))
    noted["duplicate articles, counted once"] += len(articles) - variants
    noted[OTHER_TITLES] += variants - len(distinct)
    return distinct


def plain_text(text: str) -> str:
    """Without HTML's tags and entities. `AT&T` and `a <b> tag` are plain already."""
    if _END_TAG.search(text):
        text = _TAG.sub("", _BREAK.sub(" ", text))
    return _ENTITY.sub(lambda entity: html.unescape(f"&{entity[1]};"), text)


def plain_tags(tags: Iterable[object]) -> list[str] | None:
    return list(dict.fromkeys(filter(None, (str(each).strip() for each in tags)))) or None


def data_text(data: object) -> str | None:
    """An article's `data` as it is stored, so that any answer can hold it."""
    if data is None or data == {}:
        return None
    with suppress(ValueError):  # It is nested too deeply, or holds half of a character.
        text = to_json(data, inf_nan_mode="null", fallback=str)
        if len(text) <= MOST_BYTES_OF_DATA and isinstance(from_json(text), dict):
            return text.decode()
    raise InputError(
        f"data must be a JSON object of at most {MOST_BYTES_OF_DATA:,} bytes, such as "
        '{"link": "/a/1"}.'
    )


def _checked(
    rows: Rows, roles: Roles, time_format: str | None, noted: Counter[str]
) -> tuple[Rows, pa.Table]:
    """The rows with their faults marked, and the sound ones with their `state`."""
    noted[PREAMBLE] += max(rows.headings - 1, 0)
    for role in () if rows.is_ours else ("news_id", "title"):
        for nested, reason in _nested(rows, role, roles):
            rows = rows.reject(nested, reason).emptied(role, nested)
    for nested, _ in () if rows.is_ours else _nested(rows, "abstract", roles):
        noted["abstracts that are lists or records, left out"] += nested.true_count
        rows = rows.emptied("abstract", nested)
    rows, ids = checked_ids(rows, "news_id")
    titles, abstracts = text_of(rows, "title").fill_null(""), names_of(rows, "abstract")
    rows = rows.reject(pc.and_(ids.is_null(), pc.not_equal(titles, "")), "an article without an id")
    published = times_if_any(rows, "published", time_format)
    rows, states = _states(rows, published, roles, noted)
    is_undated = pc.and_(published.is_null(), pc.equal(states, _LIVE))
    unread = pc.if_else(is_undated, _words(rows, "published"), None)
    may_lie_ahead = each_distinct(unread, _may_lie_ahead, pa.bool_()).fill_null(False)
    rows = rows.reject(may_lie_ahead, _UNREADABLE_EMBARGO)
    is_article = pc.and_(rows.reasons.is_null(), ids.is_valid())
    noted[NOT_ARTICLES] += rows.reasons.null_count - is_article.true_count
    noted[UNREADABLE_PUBLISHED] += pc.and_(is_article, unread.is_valid()).true_count
    texts = [each if rows.is_ours else _plain(each) for each in (titles, abstracts)]
    columns = [ids, texts[0], _categories(rows, noted), published.cast(tables.TIME), texts[1]]
    edited = times_if_any(rows, other_column(EDITED))
    is_logged = other_column(EDITED) in rows
    withheld = pc.if_else(is_logged, _words(rows, other_column("withheld")), None)
    columns += [withheld, _tags(rows, noted), _data(rows, noted), states, edited]
    return rows, pa.table(columns, _READ).filter(is_article)


def _may_lie_ahead(text: str) -> bool:
    """Whether an unreadable time seems to name this year or a later one."""
    if found := re.search(r"\b(1[7-9]|[2-9]\d)\d\d\b", text):  # and no time zone, such as +1000
        year = int(found[0])
    elif found := re.match(r"\d\d?[-./]\d\d?[-./](\d\d)\b", text):
        year = 2000 + int(found[1])
    elif found := re.match(r"\d{5}\b", text):  # a spreadsheet's days since 1900
        year = 1900 + int(int(found[0]) / 365.25)
    else:
        return False
    return year >= datetime.now(UTC).year


def _nested(rows: Rows, role: str, roles: Roles) -> Iterator[tuple[pa.Array, str]]:
    """If some cells are records or lists, typed or as text: which, and what to do about it."""
    column = rows[role]
    if pa.types.is_nested(column.type):
        nested, first = pa.repeat(True, len(rows)), column.drop_null()[:1].to_pylist()
    else:
        texts = text_of(rows, role)
        maybe = pc.if_else(pc.match_substring_regex(texts, _NESTED), texts, None)
        nested = each_distinct(maybe, lambda x: parsed(x) is not None, pa.bool_()).fill_null(False)
        first = [parsed(text) for text in texts.filter(nested)[:1].to_pylist()]
    if nested.true_count:
        name = rows.names[roles.present(rows.names, rows.file)[role][0]]
        keys = [str(key) for cell in first if isinstance(cell, dict) for key in cell] or ["FIELD"]
        advice = " or ".join(f"--column {role}={name}.{key:.40}" for key in keys[:3])
        yield nested, f"a {role} that is a record or a list (name its field, as in {advice})"


def _states(
    rows: Rows, published: pa.Array, roles: Roles, noted: Counter[str]
) -> tuple[Rows, pa.Array]:
    marks = {other_column(name): _state_marked_by(name) for name in rows.names}
    words = _words(rows, "status")
    for place in roles.present(rows.names, rows.file).get("status", [])[:1]:
        marks["status"] = _state_marked_by(rows.names[place])
    if marks.get("status"):  # In such a column, true does not mean published.
        words = pa.nulls(len(rows), pa.string())
    states = each_distinct(words, _state_of, pa.string())
    unknown = pc.and_(words.is_valid(), states.is_null())
    if "status" in roles.given or states.null_count < len(states):
        rows = rows.reject(unknown, "a status that is unknown (write published, draft or deleted)")
    else:
        noted["rows whose status is ignored, as none says published or draft"] += unknown.true_count
    # In many a CMS, `published` is a flag and no time.
    is_flagged = pc.is_in(_words(rows, "published"), pa.array(["false", "f", "no"]))
    states = pc.if_else(is_flagged, _DRAFT, states.fill_null(_LIVE))
    has_embargo = pc.and_(pc.equal(states, _SCHEDULED), published.is_valid())
    states = pc.if_else(has_embargo, _LIVE, states)
    for role, state in marks.items():
        if state:
            is_marked = pc.and_(_is_set(rows, role), pc.not_equal(states, _WITHDRAWN))
            states = pc.if_else(is_marked, state, states)
    return rows, states


def _is_set(rows: Rows, role: str) -> pa.Array:
    """Whether each cell is a true flag or a time."""
    flags = each_distinct(_words(rows, role), parse_flag, pa.bool_())
    return pc.coalesce(flags, pc.greater(times_if_any(rows, role), 0), False)


def _words(rows: Rows, role: str) -> pa.Array:
    if pa.types.is_nested(rows[role].type):
        return pa.nulls(len(rows), pa.string())
    return pc.utf8_lower(values_of(rows, role))


def _state_of(status: str) -> str | None:
    return _STATES.get(status) or _STATES.get(re.sub("[^a-z]", "", normalize("NFKC", status)))


def _plain(texts: pa.Array) -> pa.Array:
    characters = characters_of(texts)
    has_marks = b"&" in characters or b"<" in characters
    return each_distinct(texts, plain_text, pa.string()) if has_marks else texts


def _categories(rows: Rows, noted: Counter[str]) -> pa.Array:
    """Of a list, the first."""
    is_list, is_typed = are_lists(rows, "category"), pa.types.is_nested(rows["category"].type)
    if rows.is_ours or not (is_list.true_count or is_typed):
        return names_of(rows, "category")
    cells = (rows["category"] if is_typed else names_of(rows, "category")).to_pylist()
    for row in pc.indices_nonzero(is_list).to_pylist():
        first = next(iter(items_of(cells[row], by_spaces=False)), None)
        cells[row] = None if isinstance(first, dict | list | None) else str(first).strip()
        noted[LISTED_CATEGORIES if cells[row] else _NAMELESS_CATEGORIES] += 1
    return pa.array(cells, pa.string())


def _tags(rows: Rows, noted: Counter[str]) -> pa.Array:
    """From a list, or from text with separators."""
    by_row = []
    for cell in rows["tags"].to_pylist():
        items = [each for each in items_of(cell, by_spaces=False) if each is not None]
        names = [each for each in items if not isinstance(each, dict | list | tuple)]
        noted[_NAMELESS_TAGS] += len(names) < len(items)
        by_row.append(plain_tags(names) if names else None)
    return pa.array(by_row, ARTICLES.field("tags").type)


def _data(rows: Rows, noted: Counter[str]) -> pa.Array:
    """A column of this name may mean something else, so a cell that does not fit costs no article."""
    by_row: list[str | None] = []
    column = rows["data"] if pa.types.is_nested(rows["data"].type) else names_of(rows, "data")
    for cell in column.to_pylist(maps_as_pydicts="lossy"):
        try:
            by_row.append(data_text(_record_in(cell) if isinstance(cell, str) else cell))
        except InputError:
            by_row.append(None)
            noted[_UNFIT_DATA] += 1
    return pa.array(by_row, pa.string())


def _record_in(text: str) -> object:
    try:
        return from_json(text)  # which keeps numbers as numbers
    except ValueError:
        return parsed(text) or text
