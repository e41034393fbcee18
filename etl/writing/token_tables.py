"""Tokenizing each title once for each vocabulary, and the vocabulary of plain words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from bigfair.core.console import note
from bigfair.core.spark import scatter, spark_session
from bigfair.core.tokenizer import (
    TITLE_TOKENS,
    fingerprint,
    ids_with_abstracts,
    load_tokenizer,
    title_ids,
)
from bigfair.etl.writing.rejects import RECORDS
from bigfair.store import tables
from bigfair.store.dataset import Dataset, publish
from bigfair.store.location import Location
from bigfair.store.lock import Claim
from bigfair.store.manifest import TokenFile, TokenTable
from bigfair.store.run import RUN, TOKENIZER_FILE

MOST_WORDS = 100_000

_UNKNOWN_TOKENS = ("[UNK]", "<unk>")


@dataclass(frozen=True)
class NamedTokenizer:
    """A tokenizer as text, so that executors need no model hub."""

    name: str
    fingerprint: str
    json: str

    @classmethod
    def load(cls, name: str) -> "NamedTokenizer":
        """From a Hugging Face name, a model folder or a run."""
        folder = Location.of(name)
        if RUN.is_one(folder):
            tokenizer = Tokenizer.from_buffer((folder / TOKENIZER_FILE).read())
        else:
            tokenizer = load_tokenizer(name)
        return cls.of(name, tokenizer)

    @classmethod
    def of(cls, name: str, tokenizer: Tokenizer) -> "NamedTokenizer":
        return cls(name, fingerprint(tokenizer), tokenizer.to_str())


def add_token_tables(
    dataset: Dataset, vocabularies: Sequence[NamedTokenizer], claim: Claim, master: str | None
) -> Dataset:
    """Publish a version that also has these vocabularies, unless the dataset has them all."""
    manifest = dataset.manifest
    present = {table.fingerprint for table in manifest.token_tables}
    if all(vocabulary.fingerprint in present for vocabulary in vocabularies):
        return dataset
    token_tables = tokenize_news(
        spark_session(master), dataset.location, manifest.news, vocabularies, manifest.token_tables
    )
    claim.confirm()
    changes = {"version": manifest.version + 1, "token_tables": token_tables}
    return publish(dataset.location, manifest.model_copy(update=changes))


def tokenize_news(
    spark: SparkSession,
    location: Location,
    news: list[tables.DataFile],
    vocabularies: Sequence[NamedTokenizer],
    existing: Sequence[TokenTable],
) -> list[TokenTable]:
    """Tables for old and new vocabularies. A news file that has its tokens is not done again."""
    wanted = {table.fingerprint: table for table in existing}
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
    return [_complete(spark, location, table, news) for table in wanted.values()]


def _complete(
    spark: SparkSession, location: Location, table: TokenTable, news: list[tables.DataFile]
) -> TokenTable:
    def tokenize(files: Iterator[tables.DataFile]) -> Iterator[pa.Table]:
        tokenizer = Tokenizer.from_buffer((location / table.tokenizer_path).read())
        for file in files:
            entry = _tokenize_file(location, file, tokenizer, f"tokens/{table.fingerprint}")
            yield pa.table({"json": [entry.model_dump_json()]})

    done = {entry.news_path: entry for entry in table.files}
    if missing := [file for file in news if file.path not in done]:
        note(f"Tokenizing titles for {table.name}")
        for row in scatter(spark, missing, tokenize, RECORDS).collect():
            entry = TokenFile.model_validate_json(row["json"])
            done[entry.news_path] = entry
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
