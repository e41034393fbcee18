import shutil
import zipfile
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair.store import Dataset
from bigfair.store.manifest import SPLITS
from grids import slow
from support import bigfair, impressions_of, real_data

NOON = datetime(2023, 5, 18, 12)


@pytest.mark.parametrize("is_segment_late", [False, slow(True)])
def test_a_download_is_read_as_its_zip(tmp_path, backbone, tiny, is_segment_late):
    def write(name, **columns):
        (tmp_path / "demo" / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), tmp_path / "demo" / name)

    write(
        "articles.parquet",
        article_id=range(70),
        title=["Two\nlines"] * 70,
        category_str=["nyt"] * 70,
        published_time=[NOON] * 70,
    )
    shown = {"impression_id": [1, 2, 3], "user_id": [10, 11, 10], "impression_time": [NOON] * 3}
    shown["article_ids_inview"] = [[1, 2, 3], [4, 99], [5, 6]]
    shown["device_type"] = [2, 1, None]
    write("train/behaviors.parquet", **shown, article_ids_clicked=[[3, 3], [4], [7]])
    # Of the last test row's articles, one was shown before and one was only ranked.
    tested = {"impression_time": [NOON + timedelta(1, hours=n) for n in range(3)]}
    tested |= {
        "impression_id": [1, 1, 3],
        "article_ids_inview": [[60, 61], [62, 62], [61, 62]],
        "is_beyond_accuracy": [False, True, False],
    }
    write("test/behaviors.parquet", **shown | tested)
    for split in ("train", "test"):
        write(f"{split}/history.parquet", user_id=[10], article_id_fixed=[list(range(60))])
    archive = shutil.make_archive(tmp_path / "download", "zip", tmp_path / "demo")
    flags = ["--out", tmp_path / "out", "--tokenizer", backbone, "--max-rejected", 0.5]
    etl = ["etl", "ebnerd", "--train", archive, "--test", archive, *flags]
    bigfair(*etl, *([] if is_segment_late else ["--segment", "device_type"]))

    dataset = Dataset.open(tmp_path / "out")
    heavy, newcomer = impressions_of(dataset, "train")["1"], impressions_of(dataset, "valid")["2"]
    assert (heavy["history"], heavy["history_length"]) == ([str(n) for n in range(10, 60)], 60)
    assert (heavy["labels"], heavy["time"]) == ([0, 0, 1], NOON.replace(tzinfo=UTC))
    assert (newcomer["history"], newcomer["cold"], newcomer["candidates"]) == (
        [],
        True,
        ["4", "99"],
    )
    assert dataset.impressions("test").to_table()["labels"].to_pylist() == [None] * 3
    assert dataset.read_news(["published"])[0][0].as_py() == NOON.replace(tzinfo=UTC)
    assert dataset.manifest.rejected == {"a click on an article that was not in view": 1}
    assert dataset.news().head(1).to_pylist()[0]["title"] == "Two lines"

    seen_before, never_seen = impressions_of(dataset, "test")["3"]["signals"]
    assert seen_before != never_seen == [0] * 9
    bigfair("train", tmp_path / "out", "--out", tmp_path / "run", *tiny, "--max-steps", 1)
    bigfair("predict", tmp_path / "run", "--out", tmp_path / "p.zip")
    lines = zipfile.ZipFile(tmp_path / "p.zip").read("predictions.txt").decode().splitlines()
    assert [line.split()[0] for line in lines] == ["1", "1", "3"]

    # A segment that is added later leaves the impressions, and so a run's scores, as they are.
    bigfair(*etl, "--segment", "device_type")
    assert Dataset.open(tmp_path / "out").identity(*SPLITS) == dataset.identity(*SPLITS)
    bigfair(
        "predict", tmp_path / "run", "--dataset", tmp_path / "out", "--out", tmp_path / "p.parquet"
    )
    flat = pq.read_table(tmp_path / "p.parquet").sort_by("time").to_pydict()
    assert (flat["device_type"], flat["clicked"]) == (["2", "2", "1", "1", None, None], [None] * 6)
    assert set(flat["impression_id"]) == {"1#1", "1#2", "3"}
    assert flat["position"] == [1, 2] * 3


@pytest.mark.slow
def test_the_real_demo_equals_a_plain_reading(tmp_path, backbone):
    demo = real_data("ebnerd-demo")
    splits = ["--train", demo / "train", "--test", demo / "validation", "--tokenizer", backbone]
    bigfair("etl", "ebnerd", *splits, "--out", tmp_path / "out", "--check")
    stored = impressions_of(Dataset.open(tmp_path / "out"), "test")
    histories = pq.read_table(demo / "validation/history.parquet").to_pylist()
    past = {row["user_id"]: row["article_id_fixed"] for row in histories}
    logged = pq.read_table(demo / "validation/behaviors.parquet").to_pylist()
    assert len(stored) == len(logged) == 25_356
    for row in logged:
        ours, history = stored[str(row["impression_id"])], past[row["user_id"]]
        assert (ours["history"], ours["history_length"]) == (
            [*map(str, history[-50:])],
            len(history),
        )
        assert ours["labels"] == [
            n in row["article_ids_clicked"] for n in row["article_ids_inview"]
        ]
