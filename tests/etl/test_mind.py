import json
import zipfile
from datetime import UTC, datetime

import pytest

from bigfair.store import Dataset
from support import BEHAVIORS, NEWS, bigfair, impressions_of, mind_folder, real_data, refused


def etl(train, test, out, backbone):
    return ["etl", "mind", "--train", train, "--test", test, "--out", out, "--tokenizer", backbone]


def zipped(folder):
    with zipfile.ZipFile(folder.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED) as archive:
        for file in folder.iterdir():
            archive.write(file, f"MINDsmall/{file.name}")
            archive.writestr(f"__MACOSX/MINDsmall/._{file.name}", b"\0\5")
    return folder.with_suffix(".zip")


def test_every_impression_and_sample_equals_a_plain_reading_of_the_logs(dataset, logs):
    opened, expected_samples = Dataset.open(dataset), []
    stored = {split: impressions_of(opened, split) for split in ("train", "valid", "test")}
    for folder, splits in (("train", stored["train"] | stored["valid"]), ("dev", stored["test"])):
        lines = (logs / folder / "behaviors.tsv").read_text().splitlines()
        assert len(splits) == len(lines)
        for number, line in enumerate(lines, 1):
            impression, user, time, history, shown = line.split("\t")
            candidates, labels = zip(*(word.split("-") for word in shown.split()), strict=True)
            assert len(splits[impression].pop("signals")) == len(candidates)
            del splits[impression]["counted"], splits[impression]["recent"]
            assert splits[impression] == {
                "impression_id": impression,
                "user_id": user,
                "time": datetime.strptime(time, "%m/%d/%Y %I:%M:%S %p").replace(tzinfo=UTC),
                "history": history.split()[-50:],
                "history_length": len(history.split()),
                "cold": len(history.split()) <= 5,
                "candidates": list(candidates),
                "labels": [int(label) for label in labels],
                "source_row": number,
            }
    for row in opened.impressions("train").to_table().to_pylist():
        pairs = list(zip(row["candidates"], row["labels"], strict=True))
        others = [news for news, label in pairs if not label]
        expected_samples += [
            (row["history"], news, others, row["cold"]) for news, label in pairs if label and others
        ]
    samples = opened.samples().to_table(["history", "click", "non_clicks", "cold"]).to_pylist()
    assert [tuple(sample.values()) for sample in samples] == expected_samples


def test_validation_is_the_latest_tenth_of_training(dataset):
    train, valid = (
        Dataset.open(dataset).impressions(s).to_table()["time"].to_pylist()
        for s in ("train", "valid")
    )
    assert len(valid) == (len(train) + len(valid)) // 10
    assert max(train) <= min(valid)


@pytest.fixture(scope="module")
def odd(tmp_path_factory, backbone):
    """A zip with a duplicate, an unknown id and a malformed row, and an unlabelled test folder."""
    folder = tmp_path_factory.mktemp("odd")
    extra = [
        BEHAVIORS[0],
        ["4", "U3", "11/13/2019 1:00:00 PM", "GONE N1", "LOST-1 N2-0"],
        ["5", "U3", "yesterday", "", "N1-1 N2-0"],
    ]
    train = zipped(mind_folder(folder / "train", BEHAVIORS + extra))
    test = mind_folder(folder / "test", [["1", "U9", "11/15/2019 1:00:00 PM", "N1", "N2 007"]])
    command = [
        *etl(train, test, folder / "dataset", backbone),
        "--valid",
        mind_folder(folder / "valid"),
    ]
    return command, bigfair(*command, "--max-rejected", 0.2), folder / "dataset"


def test_odd_rows_are_counted_and_the_malformed_one_is_kept_with_its_reason(odd):
    stats = bigfair("stats", odd[2], "--json").json()
    assert stats["news"] == len(NEWS)
    assert stats["splits"]["train"]["impressions"] == 4
    assert stats["noted"] == {"exact duplicates, counted once": 1, "news ids with no article": 2}
    [rejected] = Dataset.open(odd[2]).rejected().to_table().to_pylist()
    assert stats["rejected"] == {rejected["reason"]: 1}
    assert (rejected["line"], rejected["content"]) == (6, "5\tU3\tyesterday\t\tN1-1 N2-0")
    assert rejected["file"].endswith("train.zip:MINDsmall/behaviors.tsv")


def test_ids_and_titles_are_kept_as_written(odd):
    dataset = Dataset.open(odd[2])
    titles = {row["news_id"]: row["title"] for row in dataset.news().to_table().to_pylist()}
    assert titles == {row[0]: row[3] for row in NEWS} | {"GONE": None, "LOST": None}
    train = impressions_of(dataset, "train")
    assert (train["4"]["history"], train["4"]["history_length"]) == (["GONE", "N1"], 2)
    assert train["3"]["labels"] == [0, 0]


def test_an_unlabelled_test_split_is_scored_but_not_evaluated(odd, tiny, tmp_path):
    assert "has no labels" in odd[1].err
    assert impressions_of(Dataset.open(odd[2]), "test")["1"]["labels"] is None
    bigfair("train", odd[2], "--out", tmp_path / "run", *tiny)
    bigfair("score", tmp_path / "run")
    assert "cannot be evaluated" in refused("evaluate", tmp_path / "run")


def test_the_same_command_keeps_the_dataset_and_another_is_refused(odd):
    command, _, folder = odd
    assert "nothing to do" in bigfair(*command).err
    assert "cold_threshold: was 5, now 3" in refused(*command, "--cold-threshold", 3)
    assert Dataset.open(folder).manifest.version == 1


def test_too_many_malformed_rows_fail_the_job(odd, tmp_path):
    message = refused(*odd[0], "--out", tmp_path / "out")
    assert "1 of 6 rows" in message
    assert "line 6" in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("news", "cause"),
    [
        ([[f"X{row[0]}", *row[1:]] for row in NEWS], "100% of its news ids are not in"),
        ([[*row[:3], f"Another {row[3]}"] for row in NEWS], "have another title there"),
    ],
)
def test_a_news_file_of_another_edition_is_refused(tmp_path, backbone, news, cause):
    train, test = mind_folder(tmp_path / "train"), mind_folder(tmp_path / "dev", news=news)
    message = refused(*etl(train, test, tmp_path / "out", backbone))
    assert cause in message
    assert "dev/news.tsv" in message
    assert not (tmp_path / "out").exists()


def test_wrong_paths_and_truncated_zips_are_refused(tmp_path, backbone):
    folder = mind_folder(tmp_path / "train")
    archive = zipped(folder)
    archive.write_bytes(archive.read_bytes()[:-200])
    for path, cause in (
        (tmp_path / "nowhere", "no such folder or zip"),
        (folder / "news.tsv", "is a single file"),
        (backbone, "has no behaviors.tsv"),
        (archive, "cut short or damaged"),
    ):
        assert cause in refused(*etl(folder, path, tmp_path / "out", backbone))
        assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_stats_warn_of_a_tokenizer_that_does_not_know_the_language(tmp_path, backbone):
    folder = mind_folder(tmp_path / "logs", news=[[*row[:3], "Ωμέγα " * 40] for row in NEWS])
    warnings = bigfair(*etl(folder, folder, tmp_path / "out", backbone)).err
    assert "--test is the same file as --train" in warnings
    assert "100.0% of tokens are unknown; 100% of titles are cut" in warnings
    dataset = Dataset.open(tmp_path / "out")
    tokens = dataset.tokens(dataset.manifest.token_tables[0])["token_ids"].to_pylist()
    assert tokens[0] == [2, *[1] * 28, 3]  # [CLS], 28 × [UNK], [SEP]


def test_a_newer_format_is_refused(dataset, tmp_path):
    manifest = json.loads((dataset / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    assert "Upgrade bigfair" in refused("stats", tmp_path)


@pytest.mark.slow
def test_the_real_sample_has_its_documented_counts(tmp_path, backbone):
    sample = real_data("mind-sample")
    bigfair(
        *etl(sample / "train", sample / "dev", tmp_path / "out", backbone),
        "--valid",
        sample / "dev",
    )
    stats = bigfair("stats", tmp_path / "out", "--json").json()
    keys = ("impressions", "clicks", "users", "cold_impressions")
    assert [stats["splits"]["train"][key] for key in keys] == [5630, 8426, 5126, 952]
    assert [stats["splits"]["test"][key] for key in keys] == [1306, 1977, 1278, 238]
    assert (stats["news"], stats["rejected"], stats["health"]) == (51_282, {}, [])
