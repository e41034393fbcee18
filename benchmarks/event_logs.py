"""EB-NeRD's demo set or MovieLens 100K as an event log, for the front page's figures.

python benchmarks/event_logs.py ebnerd|movielens SOURCE FOLDER

EB-NeRD gets a row for each article in view. Its history.parquet is left out, so histories are the
log's own earlier clicks. Each of MovieLens's ratings is a click.
"""

import sys
from pathlib import Path

import pandas as pd


def ebnerd(source: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    weeks = [pd.read_parquet(source / n / "behaviors.parquet") for n in ("train", "validation")]
    views = pd.concat(weeks).explode("article_ids_inview", ignore_index=True)
    pairs = zip(views["article_ids_inview"], views["article_ids_clicked"], strict=True)
    views["clicked"] = [article in clicks for article, clicks in pairs]
    views["page"] = views["article_id"].astype("Int64")
    views = views.rename(columns={"article_ids_inview": "news_id", "impression_time": "time"})
    kept = ["user_id", "impression_id", "news_id", "time", "clicked", "page"]
    news = pd.read_parquet(source / "articles.parquet").rename(columns={"article_id": "news_id"})
    return views[[*kept, "device_type", "is_subscriber"]], news


def movielens(source: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    ratings = pd.read_csv(source / "ml-100k.inter", sep="\t")
    ratings.columns = ["user_id", "news_id", "rating", "time"]
    films = pd.read_csv(source / "ml-100k.item", sep="\t")
    films.columns = ["news_id", "title", "year", "category"]
    return ratings.drop(columns="rating"), films.drop(columns="year")


if __name__ == "__main__":
    kind, source, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    folder.mkdir(exist_ok=True)
    tables = {"ebnerd": ebnerd, "movielens": movielens}[kind](source)
    for name, table in zip(("events", "news"), tables, strict=True):
        table.to_parquet(folder / f"{name}.parquet")
