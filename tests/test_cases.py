"""Made-up inputs in the shapes that public tools write. Each was once misread or destroyed."""

import shutil
import zipfile

import pandas as pd
import pytest

from bigfair.etl.sources.events.non_clicks import REREADS
from bigfair.ranker.impressions import vocabulary_of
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
    command = ["recommend", ROOT / "tests/stored/1/model", "--json", "--popularity"]
    assert bigfair(*command, "de.csv").json() == bigfair(*command, "en.csv").json()


def test_escape_codes_reach_no_terminal(case):
    folder = case("terminal-escapes")
    assert r"a\x1b]0;hi\x07" in refused("audit", "--scores", "cols.csv")
    assert r"\x1b[2Jx has several users" in refused("audit", "--scores", "id.csv")
    named = shutil.copy("s.csv", folder / f"{ESCAPE}[2J\x9b.csv")
    for flags in ([], ["--json"], ["--out", f"{ESCAPE}c"]):
        outcome = bigfair("audit", "--scores", named, *flags)
        assert "[2J" in outcome.out
        assert not {ESCAPE, "\x9b"} & set(outcome.out + outcome.err)


@pytest.mark.slow
def test_hive_partitions_are_columns(case, etl):
    folder = case("hive-partitions")
    assert totals(etl("events --events hive --news news.csv --test-days 1"))["all"]["clicks"] == 360
    pd.read_parquet(folder / "scores").to_csv("flat.csv")
    assert audited("scores") == audited("flat.csv")


@pytest.mark.slow
def test_an_id_that_pandas_saved_as_a_float_is_the_same_user(case, etl):
    case("float-user-ids")
    stats = totals(etl("events --events floats --news news.csv --test-days 1"))
    assert stats["all"]["users"] == 30
    assert stats["splits"]["test"]["cold_share"] < 0.5


@pytest.mark.slow
def test_a_typed_label_is_asked_about(case, etl):
    case("recbole-label")
    tables = "events --events mind.inter --news mind.item --test-days 1"
    command = etl(f"{tables} --column news_id=item_id --column time=timestamp")
    assert "--column clicked=label." in refused(*command)
    assert totals([*command, "--column", "clicked=label"])["all"]["clicks"] == 120


def test_event_types_are_asked_about(case, etl):
    case("event-type-column")
    tables = "events --events interactions.csv --news items.csv --test-days 1"
    command = etl(f"{tables} --column news_id=ITEM_ID --column time=TIMESTAMP")
    assert "--column event=EVENT_TYPE" in refused(*command)
    command += ["--column", "event=EVENT_TYPE"]
    assert "click, impression" in refused(*command)
    stats = totals([*command, "--view-event", "impression", "--click-event", "click"])
    assert (stats["all"]["impressions"], stats["all"]["clicks"]) == (60, 60)


@pytest.mark.slow
def test_a_nested_field_plays_a_role(case, etl):
    case("nested-column")
    roles = "user_id=user_pseudo_id time=event_timestamp news_id=page.article_id news_id=ITEM_ID"
    columns = " ".join(f"--column {pair}" for pair in roles.split())
    command = etl(f"events --events events.json --news items.csv --test-days 1 {columns}")
    assert totals(command)["all"]["clicks"] == 120


@pytest.mark.slow
def test_json_lines_need_no_ending_and_events_no_article(case, etl):
    case("jsonl-without-ending")
    columns = "--column user_id=userId --column news_id=id --column category=category1"
    stats = totals(etl(f"events --events one_week --news one_week --test-days 1 {columns}"))
    assert stats["noted"]["events about no article, left out"] == 366
    assert (stats["all"]["clicks"], stats["rejected"]) == (600 - 366, {})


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


@pytest.mark.parametrize(
    ("value", "flags", "is_noted"),
    [("/home", "", True), (None, "", True), (None, "--column news_id=page", False)],
)
@pytest.mark.slow
def test_a_column_called_page_is_no_page_if_it_is_a_url_or_the_click_itself(
    case, etl, value, flags, is_noted
):
    case("reread-leak")
    reads = pd.read_csv("reads.csv")
    reads.assign(page=value or reads["news_id"]).to_csv("reads.csv", index=False)
    told = bigfair(*etl(f"events --events reads.csv --news news.csv --test-days 1 {flags}")).err
    assert ("column page is ignored" in told) == is_noted
    assert not any(part.pages for part in Dataset.open("out").manifest.parts)
