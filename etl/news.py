"""The news table, with one row for each id at a `news_index` that never changes, and its tokens.

The driver holds it whole, as the trainer will. It grows with the articles, not with the logs.
Each title is tokenized once for each vocabulary.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from bigfair.core.console import note, warn
from bigfair.core.errors import InputError
from bigfair.core.spark import collect_table, map_tables, scatter, scatter_and_collect
from bigfair.core.tokenizer import (
    TITLE_TOKENS,
    fingerprint,
    ids_with_abstracts,
    load_tokenizer,
    title_ids,
)
from bigfair.events.articles import ARTICLES, Articles, first_rows
from bigfair.store import Dataset, tables
from bigfair.store.location import Location
from bigfair.store.manifest import Manifest, TokenFile, TokenTable
from bigfair.store.run import RUN, TOKENIZER_FILE
from bigfair.store.tables import DataFile

NEWS_PER_FILE = 32_768
MOST_WORDS = 100_000

_USES = pa.schema({"text": pa.string(), "uses": pa.int64()})


def unknown_ids(
    log: str,
    rows: DataFrame,
    ids_in: Callable[[pa.Table], pa.Array],
    news: Articles,
    strict: bool = True,
) -> list[str]:
    """The ids that a log names but its news file lacks. Too many mean the wrong news file."""
    known = news.table["news_id"].combine_chunks()

    def survey(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        for ids in map(ids_in, batches):
            # Ids that have an article are counted together, under null.
            counts = pc.value_counts(pc.if_else(pc.is_in(ids, known), None, ids))
            yield pa.table(counts.flatten(), _USES)

    uses = collect_table(_summed(map_tables(rows, survey, _USES)))
    missing = uses.drop_null()
    count, total = (pc.sum(table["uses"], min_count=0).as_py() for table in (missing, uses))
    if 2 * count > total:
        finding = (
            f"{log}: {count / total:.0%} of its news ids are not in {news.name} "
            f"(such as {pc.min(missing['text'])})."
        )
        if strict:
            raise InputError(
                f"{finding}\nUse the news file that came with this log. "
                "MIND's demo, small and large editions, for one, use different ids."
            )
        warn(f"{finding} A later run will take their titles in, once the table has them.")
    return list(missing["text"].to_pylist())


def _summed(uses: DataFrame) -> DataFrame:
    return uses.groupBy("text").agg(F.sum("uses").alias("uses"))


def index_news(news: Articles, ids_in_logs: Iterable[str], known: pa.Table | None) -> pa.Table:
    """The news table. Ids that are `known` keep their index, and new ones follow in sorted order."""
    known = tables.WHOLE_NEWS.empty_table() if known is None else known
    old = known["news_id"].combine_chunks()
    seen = [news.table["news_id"].combine_chunks(), pa.array(ids_in_logs, pa.string())]
    fresh = pc.unique(pa.concat_arrays(seen))
    ids = pa.concat_arrays([old, fresh.filter(pc.invert(pc.is_in(fresh, old))).sort()])
    # An article that has left the publisher's table is still in old histories, so it stays.
    # One that is no longer published loses its title, and so is not recommended.
    is_gone = pc.field("news_id").isin(pa.array(news.unpublished, pa.string()))
    staying = known.select(ARTICLES.names).filter(~is_gone)
    found = first_rows(pa.concat_tables([news.table, staying]), ids)
    columns = [pa.array(range(len(ids)), pa.int32()), ids, *found.columns[1:]]
    return pa.table(columns, tables.WHOLE_NEWS)


def write_news(location: Location, news: pa.Table) -> list[DataFile]:
    files = []
    for start in range(0, news.num_rows, NEWS_PER_FILE):
        some = news.slice(start, NEWS_PER_FILE)
        empty = [name for name in tables.NEWS_DETAILS.names if not pc.count(some[name]).as_py()]
        files.append(tables.write_table(location, "news", some.drop_columns(empty)))
    return files


def tokenizer_named(name: str) -> Tokenizer:
    """From a Hugging Face name, a model folder or a run."""
    if RUN.is_one(folder := Location.of(name)):
        return Tokenizer.from_buffer((folder / TOKENIZER_FILE).read())
    return load_tokenizer(name)


def tokenize_news(
    spark: Callable[[], SparkSession], dataset: Dataset, tokenizers: Mapping[str, Tokenizer]
) -> Manifest:
    """With tables for old and new vocabularies. Spark starts only if a news file lacks its tokens."""
    location, manifest = dataset.location, dataset.manifest
    wanted = {table.fingerprint: table for table in manifest.token_tables}
    for name, tokenizer in tokenizers.items():
        if (key := fingerprint(tokenizer)) not in wanted:
            path = f"tokens/{key}/tokenizer.json"  # so that executors need no model hub
            (location / path).write(tokenizer.to_str().encode())
            wanted[key] = TokenTable(name=name, fingerprint=key, tokenizer_path=path, files=[])
    for key, table in wanted.items():
        done = {entry.news_path: entry for entry in table.files}
        if missing := [file for file in manifest.news if file.path not in done]:
            note(f"Tokenizing titles for {table.name}")
            work = partial(_tokenize, location, table)
            done |= {e.news_path: e for e in scatter_and_collect(spark(), missing, work, TokenFile)}
        wanted[key] = table.model_copy(update={"files": [done[f.path] for f in manifest.news]})
    return manifest.model_copy(update={"token_tables": list(wanted.values())})


def _tokenize(
    location: Location, vocabulary: TokenTable, files: Iterator[DataFile]
) -> Iterator[TokenFile]:
    tokenizer = Tokenizer.from_buffer((location / vocabulary.tokenizer_path).read())
    room = TITLE_TOKENS - tokenizer.num_special_tokens_to_add(False)
    unknown = {tokenizer.token_to_id(token) for token in ("[UNK]", "<unk>")}
    for file in files:
        news = tables.read_table(location, file)
        titles, abstracts = news["title"].fill_null("").to_pylist(), []
        encodings = tokenizer.encode_batch_fast(titles, add_special_tokens=False)
        # These come first, since `title_ids` cuts an encoding short.
        lengths = [len(each) for each in encodings]
        unknown_tokens = sum(token in unknown for each in encodings for token in each.ids)
        ids = [title_ids(tokenizer, each) for each in encodings]
        table = pa.table([news["news_index"], ids, pc.is_valid(news["title"])], tables.TOKENS)
        if "abstract" in news.column_names:
            abstracts, field = news["abstract"].fill_null("").to_pylist(), tables.WITH_ABSTRACT
            whole = pa.array(ids_with_abstracts(tokenizer, titles, abstracts), field.type)
            table = table.append_column(field, whole)
        yield TokenFile(
            news_path=file.path,
            file=tables.write_table(location, f"tokens/{vocabulary.fingerprint}", table),
            words=sum(len(title.split()) for title in titles),
            tokens=sum(lengths),
            unknown_tokens=unknown_tokens,
            truncated_titles=sum(length > room for length in lengths),
            abstracts=sum(map(bool, abstracts)),
        )


def word_tokenizer(spark: SparkSession, dataset: Dataset) -> Tokenizer:
    """For the small models: of the titles' most frequent words, in lower case."""
    location, tokenizer = dataset.location, Tokenizer(models.WordLevel({"[UNK]": 0}, "[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()

    def count(files: Iterator[DataFile]) -> Iterator[pa.Table]:
        split = tokenizer.pre_tokenizer.pre_tokenize_str
        for file in files:
            titles = tables.read_table(location, file, ["title"])["title"].drop_null().to_pylist()
            texts = map(tokenizer.normalizer.normalize_str, titles)
            uses = Counter(word for text in texts for word, _ in split(text))
            yield pa.table([list(uses), list(uses.values())], _USES)

    counted = _summed(scatter(spark, dataset.manifest.news, count, _USES))
    frequent = counted.orderBy(F.desc("uses"), "text").head(MOST_WORDS)
    words = ["[PAD]", "[UNK]", *(word for word, _ in frequent)]
    tokenizer.model = models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]")
    return tokenizer
