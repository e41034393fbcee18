"""The news table: one row for each id, at a `news_index` that never changes.

The driver holds it whole, as the trainer will. It grows with the articles, not with the logs.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from bigfair.core.console import warn
from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text
from bigfair.core.spark import collect_table, map_tables
from bigfair.core.tokenizer import even_spaces
from bigfair.etl.writing.rejects import PREAMBLE, Ledger
from bigfair.inputs.rows import Rows
from bigfair.inputs.times import times_if_any
from bigfair.inputs.values import abstracts_of, ids_of, names_of, text_of, without_nulls
from bigfair.store import tables
from bigfair.store.location import Location

NEWS_PER_FILE = 32_768
NOT_ARTICLES = "rows of the news table with neither id nor title"

UNREADABLE_PUBLISHED = "articles whose published is no time, aged from their first view"

ARTICLES = tables.WHOLE_NEWS.remove(0)
_IDENTIFYING = ["news_id", "title", "category"]


@dataclass(frozen=True)
class NewsFile:
    name: str
    articles: pa.Table

    @classmethod
    def of(cls, name: str, articles: pa.Table, ledger: Ledger) -> "NewsFile":
        """Keep the first row of each id, with its texts' white space evened out."""
        if not articles.num_rows:
            raise InputError(f"{name} holds no articles. Check that it is the news file.")
        articles = tables.conformed(articles, ARTICLES)
        articles = articles.set_column(1, "title", even_spaces(articles["title"]))
        abstracts = even_spaces(articles["abstract"])
        abstracts = pc.if_else(pc.equal(abstracts, ""), None, abstracts)
        articles = articles.set_column(ARTICLES.get_field_index("abstract"), "abstract", abstracts)
        distinct = _first_of_each_id(articles)
        variants = articles.group_by(["news_id", "title"]).aggregate([]).num_rows
        ledger.noted["duplicate articles, counted once"] += articles.num_rows - variants
        ledger.noted["other titles of an article, of which the first is kept"] += (
            variants - distinct.num_rows
        )
        return cls(name, distinct)

    @property
    def ids(self) -> pa.Array:
        return self.articles["news_id"].combine_chunks()

    def digest(self) -> str:
        columns = self.articles.select(_IDENTIFYING).columns
        rows = pc.binary_join_element_wise(*columns, "\t", null_handling="replace")
        return f"{int(hash_text(rows).sum()):016x}"[:12]


def read_articles(
    name: str, batches: Iterable[Rows], ledger: Ledger, time_format: str | None = None
) -> NewsFile:
    """From a table with the roles news_id and title, and any of `ARTICLES`' others."""
    articles, rejected, total = [ARTICLES.empty_table()], [tables.REJECTED.empty_table()], 0
    for rows in batches:
        ids = ids_of(rows, "news_id")
        titles = text_of(rows, "title")
        has_title = pc.not_equal(titles, "").fill_null(False)
        rows = rows.reject(pc.and_(ids.is_null(), has_title), "an article without an id")
        # A log may serve as the news table, with its events on other pages.
        is_article = pc.and_(rows.reasons.is_null(), ids.is_valid())
        ledger.noted[NOT_ARTICLES] += rows.reasons.null_count - is_article.true_count
        published = _published(rows, time_format, ledger)
        columns = [ids, titles, names_of(rows, "category"), published, abstracts_of(rows)]
        articles.append(pa.table(columns, ARTICLES).filter(is_article))
        rejected.append(rows.rejected())
        ledger.noted[PREAMBLE] += max(rows.headings - 1, 0)
        ledger.noted.update(rows.noted)
        total += len(rows)
    ledger.set_aside_rows(name, pa.concat_tables(rejected), total)
    table = pa.concat_tables(articles)
    titled = pc.not_equal(table["title"], "").fill_null(False)
    only_untitled = pc.invert(
        pc.is_in(table["news_id"], table["news_id"].filter(titled).combine_chunks())
    )
    kept = table.filter(pc.or_(titled, only_untitled))
    ledger.noted["rows with no title, of an article that has one"] += len(table) - len(kept)
    return NewsFile.of(name, kept, ledger)


def _published(rows: Rows, time_format: str | None, ledger: Ledger) -> pa.Array:
    times = times_if_any(rows, "published", time_format)
    given = rows["published"]
    if pa.types.is_string(given.type):
        given = without_nulls(given)
    ledger.noted[UNREADABLE_PUBLISHED] += times.null_count - given.null_count
    return times.cast(tables.TIME)


def unknown_ids(
    log: str,
    rows: DataFrame,
    ids_in: Callable[[pa.Table], pa.Array],
    news: NewsFile,
    strict: bool = True,
) -> list[str]:
    """The ids that a log names but its news file lacks. Too many mean the wrong news file."""
    known = news.ids
    schema = pa.schema({"news_id": pa.string(), "uses": pa.int64()})

    def survey(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        for batch in batches:
            ids = ids_in(batch)
            # Ids that have an article are counted together, under null.
            counts = pc.value_counts(pc.if_else(pc.is_in(ids, known), None, ids))
            yield pa.table(counts.flatten(), schema)

    surveyed = map_tables(rows, survey, schema).groupBy("news_id")
    uses = collect_table(surveyed.agg(F.sum("uses").alias("uses")))
    missing = uses.drop_null()
    count, total = (pc.sum(table["uses"], min_count=0).as_py() for table in (missing, uses))
    if 2 * count > total:
        finding = (
            f"{log}: {count / total:.0%} of its news ids are not in {news.name} "
            f"(such as {pc.min(missing['news_id'])})."
        )
        if strict:
            raise InputError(
                f"{finding}\nUse the news file that came with this log. "
                "MIND's demo, small and large editions, for one, use different ids."
            )
        warn(f"{finding} A later run will take their titles in, once the table has them.")
    return list(missing["news_id"].to_pylist())


def _first_of_each_id(articles: pa.Table) -> pa.Table:
    return articles.take(pc.index_in(pc.unique(articles["news_id"]), articles["news_id"]))


def merge_news(files: list[NewsFile], ledger: Ledger) -> pa.Table:
    """All articles of several files, which must agree on what their shared ids mean."""
    first, *others = files
    merged = first.articles
    for other in others:
        earlier = merged["title"].take(pc.index_in(other.ids, merged["news_id"]))
        differs = pc.not_equal(earlier, other.articles["title"])
        changed, shared = pc.sum(differs, min_count=0).as_py(), pc.count(differs).as_py()
        if 2 * changed > shared:
            example = other.ids.filter(differs.fill_null(False))[0]
            raise InputError(
                f"{other.name}: {changed / shared:.0%} of the ids that it shares with {first.name} "
                f"have another title there (such as {example}).\nMIND's demo, small and large "
                "editions number their articles differently. Take all splits from one edition."
            )
        ledger.noted["other titles of an article, of which the first is kept"] += changed
        merged = _first_of_each_id(pa.concat_tables([merged, other.articles]))
    return merged


def index_news(
    articles: pa.Table, ids_in_logs: Iterable[str], previous: pa.Table | None = None
) -> pa.Table:
    """The news table. Ids of `previous` keep their index, and new ones follow in sorted order."""
    previous = tables.WHOLE_NEWS.empty_table() if previous is None else previous
    known = previous["news_id"].combine_chunks()
    seen = [articles["news_id"].combine_chunks(), pa.array(ids_in_logs, pa.string())]
    fresh = pc.unique(pa.concat_arrays(seen))
    ids = pa.concat_arrays([known, fresh.filter(pc.invert(pc.is_in(fresh, known))).sort()])
    # An article that has left the publisher's table is still in old histories, so it stays.
    newest_first = pa.concat_tables([articles, previous.select(ARTICLES.names)])
    found = newest_first.take(pc.index_in(ids, newest_first["news_id"]))
    columns = [pa.array(range(len(ids)), pa.int32()), ids, *found.columns[1:]]
    return pa.table(columns, tables.WHOLE_NEWS)


def write_news(location: Location, news: pa.Table) -> list[tables.DataFile]:
    files = []
    for start in range(0, news.num_rows, NEWS_PER_FILE):
        some = news.slice(start, NEWS_PER_FILE)
        empty = [name for name in tables.NEWS_DETAILS.names if not pc.count(some[name]).as_py()]
        files.append(tables.write_table(location, "news", some.drop_columns(empty)))
    return files
