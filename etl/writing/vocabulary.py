"""The small models' word vocabulary. It is just another tokenizer, so a run keeps it as any."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from bigfair.core.spark import scatter
from bigfair.store import tables
from bigfair.store.location import Location

MOST_WORDS = 100_000


def build_word_tokenizer(
    spark: SparkSession, location: Location, news: Sequence[tables.DataFile]
) -> Tokenizer:
    """Of the titles' most frequent words, in lower case."""
    schema = pa.schema({"word": pa.string(), "uses": pa.int64()})

    def count(files: Iterator[tables.DataFile]) -> Iterator[pa.Table]:
        plain = _tokenizer([])
        for file in files:
            titles = tables.read_table(location, file, ["title"])["title"].drop_null().to_pylist()
            texts = map(plain.normalizer.normalize_str, titles)
            uses = Counter(
                word for t in texts for word, _ in plain.pre_tokenizer.pre_tokenize_str(t)
            )
            yield pa.table([list(uses), list(uses.values())], schema)

    counted = scatter(spark, news, count, schema).groupBy("word").agg(F.sum("uses").alias("uses"))
    return _tokenizer(
        [word for word, _ in counted.orderBy(F.desc("uses"), "word").head(MOST_WORDS)]
    )


def _tokenizer(words: list[str]) -> Tokenizer:
    ids = {word: number for number, word in enumerate(["[PAD]", "[UNK]", *words])}
    tokenizer = Tokenizer(models.WordLevel(ids, "[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer
