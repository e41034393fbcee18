"""The news table, with one row for each id at a `news_index` that never changes, and its tokens.

The driver holds it whole, as the trainer will. It grows with the articles, not with the logs.
Each title is tokenized once for each vocabulary.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text
from bigfair.core.spark import collect_table, map_tables, scatter, scatter_and_collect
from bigfair.core.tokenizer import (
    TITLE_TOKENS,
    fingerprint,
    ids_with_abstracts,
    load_tokenizer,
    title_ids,
)
from bigfair.etl.writing.rejects import Ledger
from bigfair.events.articles import (
    ARTICLE_ROLES,
    ARTICLES,
    OTHER_TITLES,
    articles_of,
    distinct_articles,
)
from bigfair.inputs.reader import read_table_rows
from bigfair.inputs.roles import Roles
from bigfair.inputs.rows import Rows
from bigfair.store import tables
from bigfair.store.location import Location, Place
from bigfair.store.manifest import Manifest, TokenFile, TokenTable
from bigfair.store.run import RUN, TOKENIZER_FILE
from bigfair.store.service import SERVICE_LOG, ServiceLog

NEWS_PER_FILE = 32_768
MOST_WORDS = 100_000

_UNKNOWN_TOKENS = ("[UNK]", "<unk>")
_IDENTIFYING = ["news_id", "title", "category"]


@dataclass(frozen=True)
class NewsFile:
    name: str
    articles: pa.Table
    unpublished: Sequence[str] = ()  # ids that the file has, and that must not be recommended

    @classmethod
    def of(cls, name: str, articles: pa.Table, ledger: Ledger) -> "NewsFile":
        if not articles.num_rows:
            raise InputError(f"{name} holds no published article. Check that it is the news file.")
        return cls(name, distinct_articles(articles, ledger.noted))

    @property
    def ids(self) -> pa.Array:
        return self.articles["news_id"].combine_chunks()

    def digest(self) -> str:
        columns = self.articles.select(_IDENTIFYING).columns
        rows = pc.binary_join_element_wise(*columns, "\t", null_handling="replace")
        return f"{int(hash_text(rows).sum()):016x}"[:12]


def read_news_table(
    name: str,
    batches: Iterable[Rows],
    roles: Roles,
    ledger: Ledger,
    time_format: str | None = None,
    known: pa.Table | None = None,
) -> NewsFile:
    """A `known` article that is no longer published loses its title, and so is not recommended."""
    found = articles_of(batches, roles, time_format)
    ledger.noted.update(found.noted)
    ledger.set_aside_rows(name, found.rejected, found.rows, found.is_ours)
    news = NewsFile.of(name, found.table, ledger)
    news = replace(news, unpublished=found.unpublished.to_pylist())
    if known is None:
        return news
    gone = known.filter(pc.field("news_id").isin(found.unpublished)).select(["news_id"])
    articles = pa.concat_tables([news.articles, tables.conformed(gone, ARTICLES)])
    return replace(news, articles=articles)


def with_edits(news: NewsFile, events: Place) -> NewsFile:
    """If the events are a service's log, its editors' changes hold here as they do in the service."""
    if not (log := log_around(Location.of(events))):
        return news
    times = ServiceLog(log).edit_times()
    # What the publisher's own table has withdrawn stays so.
    if not (ids := {each for each in times if times[each]}.difference(news.unpublished)):
        return news
    logged = articles_of(read_table_rows(log / "news", ARTICLE_ROLES), ARTICLE_ROLES).table
    edited = logged.filter(pc.field("news_id").isin(list(ids)))
    own = news.articles.take(pc.index_in(edited["news_id"], news.ids))
    # A service that never had an article logs only that it is blocked or deleted.
    has_texts = pc.or_(pc.not_equal(edited["title"], ""), own["title"].is_null())
    columns = {name: pc.if_else(has_texts, edited[name], own[name]) for name in ARTICLES.names}
    for name in ("published", "tags", "data"):  # The service may never have been told these.
        columns[name] = pc.coalesce(edited[name], own[name])
    columns["withheld"] = edited["withheld"]
    others = news.articles.filter(~pc.field("news_id").isin(edited["news_id"].combine_chunks()))
    return replace(news, articles=pa.concat_tables([others, pa.table(columns, ARTICLES)]))


def log_around(events: Location) -> Location | None:
    """Of LOG/events, or of some days in it."""
    for folder in (events.parent, events.parent.parent):
        with suppress(OSError, InputError):  # It may lie beyond the bucket, or beyond our rights.
            if SERVICE_LOG.is_one(folder):
                return folder
    return None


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
        ledger.noted[OTHER_TITLES] += changed
        merged = distinct_articles(pa.concat_tables([merged, other.articles]), Counter())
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


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer as text, so that executors need no model hub."""

    name: str
    fingerprint: str
    json: str

    @classmethod
    def load(cls, name: str) -> "Vocabulary":
        """From a Hugging Face name, a model folder or a run."""
        folder = Location.of(name)
        if RUN.is_one(folder):
            return cls.of(name, Tokenizer.from_buffer((folder / TOKENIZER_FILE).read()))
        return cls.of(name, load_tokenizer(name))

    @classmethod
    def of(cls, name: str, tokenizer: Tokenizer) -> "Vocabulary":
        return cls(name, fingerprint(tokenizer), tokenizer.to_str())


def tokenize_news(
    spark: SparkSession, location: Location, manifest: Manifest, vocabularies: Sequence[Vocabulary]
) -> list[TokenTable]:
    """Tables for old and new vocabularies. A news file that has its tokens is not done again."""
    wanted = {table.fingerprint: table for table in manifest.token_tables}
    for vocabulary in vocabularies:
        if vocabulary.fingerprint not in wanted:
            path = f"tokens/{vocabulary.fingerprint}/tokenizer.json"
            (location / path).write(vocabulary.json.encode())
            wanted[vocabulary.fingerprint] = TokenTable(
                name=vocabulary.name,
                fingerprint=vocabulary.fingerprint,
                tokenizer_path=path,
                files=[],
            )
    return [_complete(spark, location, table, manifest.news) for table in wanted.values()]


def _complete(
    spark: SparkSession, location: Location, table: TokenTable, news: list[tables.DataFile]
) -> TokenTable:
    def tokenize(files: Iterator[tables.DataFile]) -> Iterator[TokenFile]:
        tokenizer = Tokenizer.from_buffer((location / table.tokenizer_path).read())
        for file in files:
            yield _tokenize_file(location, file, tokenizer, f"tokens/{table.fingerprint}")

    done = {entry.news_path: entry for entry in table.files}
    if missing := [file for file in news if file.path not in done]:
        note(f"Tokenizing titles for {table.name}")
        fresh = scatter_and_collect(spark, missing, tokenize, TokenFile)
        done |= {entry.news_path: entry for entry in fresh}
    return table.model_copy(update={"files": [done[file.path] for file in news]})


def _tokenize_file(
    location: Location, file: tables.DataFile, tokenizer: Tokenizer, folder: str
) -> TokenFile:
    news = tables.read_table(location, file)
    titles = news["title"].fill_null("").to_pylist()
    room = TITLE_TOKENS - tokenizer.num_special_tokens_to_add(False)
    unknown = {tokenizer.token_to_id(token) for token in _UNKNOWN_TOKENS}
    token_ids, tokens, unknown_tokens, truncated = [], 0, 0, 0
    for encoding in tokenizer.encode_batch_fast(titles, add_special_tokens=False):
        tokens += len(encoding)
        unknown_tokens += sum(token in unknown for token in encoding.ids)
        truncated += len(encoding) > room
        token_ids.append(title_ids(tokenizer, encoding))
    table = pa.table([news["news_index"], token_ids, pc.is_valid(news["title"])], tables.TOKENS)
    abstracts = []
    if "abstract" in news.column_names:
        abstracts = news["abstract"].fill_null("").to_pylist()
        ids = pa.array(ids_with_abstracts(tokenizer, titles, abstracts), tables.WITH_ABSTRACT.type)
        table = table.append_column(tables.WITH_ABSTRACT, ids)
    return TokenFile(
        news_path=file.path,
        file=tables.write_table(location, folder, table),
        words=sum(len(title.split()) for title in titles),
        tokens=tokens,
        unknown_tokens=unknown_tokens,
        truncated_titles=truncated,
        abstracts=sum(map(bool, abstracts)),
    )


def build_word_tokenizer(
    spark: SparkSession, location: Location, news: Sequence[tables.DataFile]
) -> Tokenizer:
    """For the small models: of the titles' most frequent words, in lower case."""
    schema = pa.schema({"word": pa.string(), "uses": pa.int64()})

    def count(files: Iterator[tables.DataFile]) -> Iterator[pa.Table]:
        plain = _word_tokenizer([])
        for file in files:
            titles = tables.read_table(location, file, ["title"])["title"].drop_null().to_pylist()
            texts = map(plain.normalizer.normalize_str, titles)
            uses = Counter(
                word for t in texts for word, _ in plain.pre_tokenizer.pre_tokenize_str(t)
            )
            yield pa.table([list(uses), list(uses.values())], schema)

    counted = scatter(spark, news, count, schema).groupBy("word").agg(F.sum("uses").alias("uses"))
    return _word_tokenizer(
        [word for word, _ in counted.orderBy(F.desc("uses"), "word").head(MOST_WORDS)]
    )


def _word_tokenizer(words: list[str]) -> Tokenizer:
    ids = {word: number for number, word in enumerate(["[PAD]", "[UNK]", *words])}
    tokenizer = Tokenizer(models.WordLevel(ids, "[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer
