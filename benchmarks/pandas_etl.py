"""What `etl mind` does, the plain pandas way and without its checks: the baseline of etl_scale.py.

python benchmarks/pandas_etl.py LOGS OUT
"""

import csv
import sys
from pathlib import Path

import pandas as pd

from bigfair.core.tokenizer import load_tokenizer

logs, out = map(Path, sys.argv[1:])
out.mkdir(exist_ok=True)
options = {"sep": "\t", "header": None, "quoting": csv.QUOTE_NONE, "keep_default_na": False}
news = pd.concat(
    pd.read_csv(logs / split / "news.tsv", usecols=[0, 3], **options) for split in ("train", "dev")
).drop_duplicates(0)
news.columns = ["news_id", "title"]
encodings = load_tokenizer("google-bert/bert-base-uncased").encode_batch(list(news.title))
news.assign(tokens=[each.ids[:30] for each in encodings]).to_parquet(out / "news.parquet")
index = {news_id: number for number, news_id in enumerate(news.news_id)}

for split in ("train", "dev"):
    names = ["impression_id", "user_id", "time", "history", "shown"]
    log = pd.read_csv(logs / split / "behaviors.tsv", names=names, **options)
    log["time"] = pd.to_datetime(log.time, format="%m/%d/%Y %I:%M:%S %p")
    log["cold"] = log.history.map(lambda text: len(text.split()) <= 5)
    log["history"] = log.history.map(lambda text: [index[n] for n in text.split()[-50:]])
    log["candidates"] = log.shown.map(lambda text: [index[word[:-2]] for word in text.split()])
    log["labels"] = log.pop("shown").map(lambda text: [int(word[-1]) for word in text.split()])
    log.to_parquet(out / f"{split}.parquet")
    if split == "train":
        for name, wanted in (("click", 1), ("non_clicks", 0)):
            log[name] = [
                [n for n, label in zip(shown, labels, strict=True) if label == wanted]
                for shown, labels in zip(log.candidates, log.labels, strict=True)
            ]
        samples = log[["user_id", "history", "cold", "click", "non_clicks"]].explode("click")
        samples.to_parquet(out / "samples.parquet")
