"""Made-up inputs in the shapes that public tools write. Each was once misread or destroyed."""

import shutil
import zipfile

import pandas as pd
import pytest

from bigfair.etl.events.clicks_only import REREADS
from bigfair.etl.job import EARLY_STRAYS
from bigfair.inputs.reader import read_table_rows
from bigfair.inputs.roles import Roles
from bigfair.inputs.rows import floats_of
from bigfair.recommend.ranker.impressions import vocabulary_of
from bigfair.store import Dataset
from bigfair.store.manifest import SPLITS
from support import ROOT, bigfair, files_below, impressions_of, refused

ESCAPE = "\x1b"


@pytest.fixture
def case(tmp_path, monkeypatch):
    def enter(name):
        monkeypatch.chdir(shutil.copytree(ROOT / "tests/cases" / name, tmp_path / name))
        return tmp_path / name

    return enter


@pytest.fixture
def etl(backbone):
    return lambda words: ["etl", *words.split(), "--tokenizer", backbone, "--out", "out"]


def totals(command):
    bigfair(*command)
    return bigfair("stats", "out", "--json").json()


def audited(*arguments):
    return bigfair("audit", "--scores", *arguments, "--json").json()["runs"][0]["checkpoints"]


def test_a_report_is_not_written_over_its_input_or_other_files(case):
    before = files_below(folder := case("report-folder"))
    assert "Choose another --out" in refused("audit", "--scores", "history.csv", "--out", ".")
    assert files_below(folder) == before


def test_a_mistyped_column_does_not_give_way_to_the_roles_own(case):
    case("column-typo")
    gate = ["audit", "--scores", "s.csv", "--min-cold-auc", 0.6, "--column"]
    assert "Did you mean score_new?" in refused(*gate, "score=new_score")
    bigfair(*gate, "score=score_new", status=3)


def test_a_tie_does_not_hide_ranks(case):
    case("tied-ranks")
    assert "look like ranks" in refused("audit", "--scores", "s.csv")


@pytest.mark.parametrize(
    "name", ["comma.csv", "six.csv", "000000_0", "s.parquet.gzip", "uuid.parquet"]
)
def test_ordinary_tables_give_what_the_clean_one_gives(case, name):
    case("ordinary-tables")
    [ours], [clean] = audited(name), audited("clean.csv")
    for bucket in ("overall", "cold", "heavy"):
        assert [ours[bucket][key] for key in ("auc", "users")] == [
            clean[bucket][key] for key in ("auc", "users")
        ]


def test_points_beside_decimal_commas_group_thousands(case):
    case("thousands-points")
    names = list(pd.read_csv("en.csv"))[1:]
    [rows] = read_table_rows("de.csv", Roles(names, numeric=names))
    expected = pd.read_csv("en.csv", thousands=",")[names].to_dict("list")
    assert {name: floats_of(rows, name).to_pylist() for name in names} == expected


def test_escape_codes_reach_no_terminal(case):
    folder = case("terminal-escapes")
    assert r"a\x1b]0;hi\x07" in refused("audit", "--scores", "cols.csv")
    assert r"\x1b[2Jx has several users" in refused("audit", "--scores", "id.csv")
    named = shutil.copy("s.csv", folder / f"{ESCAPE}[2J\x9b.csv")
    for flags in ([], ["--json"], ["--out", f"{ESCAPE}c"]):
        outcome = bigfair("audit", "--scores", named, *flags)
        assert "[2J" in outcome.out
        assert not {ESCAPE, "\x9b"} & set(outcome.out + outcome.err)


def test_hive_partitions_are_columns(case):
    pd.read_parquet(case("hive-partitions") / "scores").to_csv("flat.csv")
    assert audited("scores") == audited("flat.csv")


@pytest.mark.slow
def test_histories_that_pandas_saved_as_lists_are_read(case, etl):
    case("pandas-list-history")
    assert "news ids with no article" not in totals(etl("mind --train train --test dev"))["noted"]
    first = impressions_of(Dataset.open("out"), "test")["1"]
    assert (first["history"][:2], first["history_length"]) == (["N72", "N36"], 20)


def test_clicks_in_their_own_history_are_called_a_leak(case, etl, tiny):
    case("click-in-own-history")
    assert "leaks the answer" in bigfair(*etl("mind --train train --valid valid --test test")).err
    bigfair("train", "out", "--out", "run", *tiny, "--max-steps", 1)
    assert "leaks the answer" in " ".join(
        bigfair("evaluate", "run", "--split", "valid").out.split()
    )
    bigfair("stats", "out", "--check", status=3)


@pytest.mark.slow
def test_a_leaderboard_file_lacks_no_row(case, etl, tiny):
    folder = case("leaderboard-missing-row")
    bigfair(*etl("mind --train train --test test"))
    bigfair("train", "out", "--out", "run", *tiny, "--max-steps", 1)
    message = refused("predict", "run", "--out", "prediction.zip")
    assert "199 impressions for the 200 rows" in message and "Line 7 has a time" in message
    assert not (folder / "prediction.zip").exists()

    # As the message says. The mended row is a copy of another, and still gets its line.
    lines = (log := folder / "test/behaviors.tsv").read_text().splitlines()
    log.write_text("\n".join([*lines[:6], lines[5], *lines[7:]]))
    bigfair(*etl("mind --train train --test test"), "--out", "mended")
    bigfair("predict", "run", "--dataset", "mended", "--out", "prediction.zip")
    assert len(zipfile.ZipFile("prediction.zip").read("prediction.txt").splitlines()) == 200


def test_sampled_non_clicks_do_not_give_a_re_read_away(case, etl):
    case("reread-leak")
    stats = totals(etl("events --events reads.csv --news news.csv --test-days 1"))
    reads, dataset = pd.read_csv("reads.csv").sort_values("time"), Dataset.open("out")
    rereads = reads.duplicated(["user_id", "news_id"]).sum()
    assert rereads > 50 and stats["noted"][REREADS] == rereads
    assert not any("leak" in caveat for caveat in dataset.manifest.caveats)
    rows = [row for split in SPLITS for row in impressions_of(dataset, split).values()]
    measured = [row for row in rows if len(row["candidates"]) > 1]
    assert {row["cold"] for row in measured} == {True, False}
    assert not any(set(row["candidates"]) & set(row["history"]) for row in measured)
    kept = vocabulary_of(dataset, []).counted
    assert kept == ["clicks", "clicks, 3h", "clicks, 30m", "age"]


TYPED = "--view-event view --click-event click"


def columns(pairs):
    return "".join(f" --column {pair}" for pair in pairs.split())


def whole(stats):
    """As the cases were made: 48 impressions of 4 views and a click, by 12 users."""
    dataset = Dataset.open("out")
    rows = [row for split in SPLITS for row in impressions_of(dataset, split).values()]
    assert [(len(row["candidates"]), sum(row["labels"])) for row in rows] == [(4, 1)] * 48
    first = min((row for row in rows if row["user_id"] == "u0"), key=lambda row: row["time"])
    assert (first["candidates"], first["labels"]) == (["a0", "a8", "a27", "a25"], [0, 0, 1, 0])
    assert (stats["all"]["users"], stats["all"]["anonymous_impressions"]) == (12, 0)
    return dataset


@pytest.mark.slow
def test_nights_keep_the_gap_between_views_that_the_first_one_had(case, etl):
    """A dataset with no gap stores none, as those of earlier releases do."""
    case("staggered-views")
    command = etl(f"events --events events.csv --news news.csv --test-days 1 {TYPED}")
    bigfair(*command, "--until", "2024-03-07", "--view-gap", 0)
    assert "view_gap" not in Dataset.open("out").manifest.settings
    assert totals(command)["all"]["impressions"] == 96
    assert "view_gap: was None, now 2" in refused(*command, "--view-gap", 2)
    shutil.rmtree("out")
    bigfair(*command, "--until", "2024-03-07")
    whole(totals(command))


@pytest.mark.slow
def test_a_name_for_the_news_table_does_not_fill_the_gaps_of_a_log(case, etl):
    """Its `id` is the event's. It also has one impression of 1970, which fails no check."""
    case("category-list")
    log = pd.read_csv("events.csv").rename(columns={"news_id": "article"})
    stray = log[:4].assign(impression_id="early", time="1970-01-01T00:00:00Z")
    log = pd.concat([log, stray, log[:3].assign(article=None)])
    log.assign(id=range(len(log))).to_csv("log.csv", index=False)
    pd.read_json("news.jsonl", lines=True).rename(columns={"news_id": "id"}).to_csv("news.csv")
    tables = "events --events log.csv --news news.csv --test-days 1 --check"
    stats = totals(etl(tables + columns("news_id=article news_id=id")))
    assert stats["noted"]["events about no article, left out"] == 3
    assert (stats["all"]["impressions"], stats["noted"][EARLY_STRAYS]) == (49, 1)
