"""Tables of articles as content systems export them."""

import json
from datetime import UTC, datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair.core.errors import InputError
from bigfair.etl.news import index_news
from bigfair.events.articles import ARTICLE_ROLES, articles_of, listed_articles, plain_text
from bigfair.inputs.reader import read_table_rows
from bigfair.store.location import Location
from bigfair.store.service import NEWS, ServiceLog
from support import ROOT

CASES = ROOT / "tests/cases"


@pytest.fixture(params=["parquet", "json", "csv"])
def read(request, tmp_path):
    def articles(rows, column=None):
        file = tmp_path / "news"
        rows = [{"news_id": f"N{n}", "title": "T"} | row for n, row in enumerate(rows)]
        if request.param == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), file)
        else:
            file.write_text(
                json.dumps(rows) if request.param == "json" else pd.DataFrame(rows).to_csv()
            )
        return listed_articles(file, column).table.to_pydict()

    return articles


def test_only_published_posts_are_articles(capsys):
    column = {"news_id": "ID", "title": "post_title", "published": "post_date_gmt"}
    news = listed_articles(CASES / "unpublished-rows/wp_posts.csv", column).table
    assert news["news_id"].to_pylist() == ["1", "2"]
    [warning] = capsys.readouterr().err.splitlines()
    assert "5 × rows of articles that are not published" in warning


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("status", ["Published", "DRAFT", "auto-draft", "scheduled"]),
        ("is_published", [True, False]),
        ("published", [True, False]),
        ("status", [1, 0]),
    ],
)
def test_a_status_in_any_spelling_keeps_drafts_out(read, name, values):
    assert read([{name: value} for value in values])["news_id"] == ["N0"]


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("draft", [False, True]),
        ("isDeleted", [0, 1]),
        ("deleted_at", [None, "2024-03-05 10:00:00"]),
        ("deleted_at", ["0000-00-00 00:00:00", "2024-03-05 10:00:00"]),
    ],
)
def test_a_column_of_its_own_may_mark_drafts_or_deletions(read, name, values, is_named):
    rows = [{name: value} | ({} if is_named else {"status": "publish"}) for value in values]
    assert read(rows, {"status": name} if is_named else None)["news_id"] == ["N0"]


def test_a_scheduled_article_has_an_embargo(read):
    news = read([{"status": "future", "published_at": "2031-01-02"}])
    assert news["published"] == [datetime(2031, 1, 2, tzinfo=UTC)]


@pytest.mark.parametrize(
    "time",
    ["15.03.2098", "March 5, 2098", "03/04/98", "9999-12-31", "72000.25", "5 Mar 2098 06:00 +1000"],
)
def test_an_unreadable_time_that_may_be_an_embargo_is_malformed(read, time):
    with pytest.raises(InputError, match="may be an embargo"):
        read([{"published": time}])


@pytest.mark.parametrize(
    "time", ["15.03.2024", "05/03/21", "45356.25", "0000-00-00 00:00:00", "0001-01-01", "yes"]
)
def test_an_unreadable_time_that_is_no_embargo_costs_no_article(read, time, capsys):
    assert read([{"published": time}])["published"] == [None]
    assert "1 × articles whose published is no time" in capsys.readouterr().err


def test_a_draft_leaves_the_live_version_and_a_deletion_does_not(read):
    rows = [("a", "draft"), ("a", "published"), ("b", "published"), ("b", "deleted")]
    news = read([{"news_id": id, "title": status, "status": status} for id, status in rows])
    assert (news["news_id"], news["title"]) == (["a"], ["published"])


def test_an_unknown_status_is_refused_unless_the_column_means_something_else(read, capsys):
    for values, column in (
        (["publish", "entwurf"], None),
        ([1, -1], None),
        (["entwurf"], "status=status"),
    ):
        with pytest.raises(InputError, match="a status that is unknown"):
            read([{"status": value} for value in values], column)
    assert len(read([{"status": 200}, {"status": 301}])["news_id"]) == 2
    assert "2 × rows whose status is ignored" in capsys.readouterr().err


def test_an_article_that_is_withdrawn_later_loses_its_title_in_a_dataset(tmp_path):
    known = None
    for status in ("publish", "trash"):
        (tmp_path / "n").write_text(f"news_id,title,status\na,A,publish\nb,B,{status}\nc,C,draft\n")
        news = articles_of("n", read_table_rows(tmp_path / "n", ARTICLE_ROLES), ARTICLE_ROLES)
        known = index_news(news, [], known)
    assert known.select(["news_id", "title"]).to_pydict() == {
        "news_id": ["a", "b"],
        "title": ["A", None],
    }


def test_a_title_that_is_a_record_is_refused_with_its_field(read):
    with pytest.raises(InputError, match=r"--column title=title\.rendered"):
        listed_articles(CASES / "nested-title/posts.json", "news_id=id")
    with pytest.raises(InputError, match=r"title=head\.de or --column title=head\.en"):
        read([{"head": {"de": "Sturm", "en": "Storm"}}], "title=head")
    titles = ['["Live"] from the cup', "{Opinion} Vote", "[2024]"]
    assert read([{"title": title} for title in titles])["title"] == titles


def test_an_abstract_that_is_a_record_is_left_out(read):
    assert read([{"abstract": {"rendered": "Text"}}])["abstract"] == [None]


def test_titles_with_entities_are_those_that_a_reader_sees():
    posts = listed_articles(
        CASES / "html-title/posts.json", ["news_id=id", "title=title.rendered"]
    ).table
    assert posts["title"].to_pylist() == list(
        pd.read_csv(CASES / "html-title/decoded.csv")["title"]
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<p>Fish &amp; <em>chips</em>&#x21;</p>", "Fish & chips! "),
        ("It&amp;#8217;s &lt;b&gt;", "It’s <b>"),
        *((plain, plain) for plain in ("AT&T; R&D", "?a=1&copy=2", "Why <b> is out", "1 < 2 > 0")),
    ],
)
def test_html_is_decoded_and_plain_text_is_left_alone(text, expected):
    assert plain_text(text) == expected


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (["local news", "sport"], "local news"),
        ([7, 8], "7"),
        ('["local news", "sport"]', "local news"),
        ("['arts, culture', 'sport']", "arts, culture"),
        ("['local news' 'sport']", "local news"),
        ("[local news, sport]", "local news"),
        ('{"local news",sport}', "local news"),
        ("[]", None),
        ([{"name": "local"}], None),
    ],
)
def test_a_list_of_categories_gives_its_first_with_a_note(read, capsys, cell, expected):
    assert read([{"category": cell}])["category"] == [expected]
    told = capsys.readouterr().err
    assert "1 × articles whose category is a list" in told and ("no name" in told) == (not expected)


def test_a_category_is_no_list_for_brackets_at_its_ends(read):
    assert read([{"category": "[Video] Sport [HD]"}])["category"] == ["[Video] Sport [HD]"]


def test_the_first_title_of_an_id_holds(read):
    assert read([{"news_id": "7", "title": each} for each in ("", "A", "B")])["title"] == ["A"]


def test_a_services_articles_are_taken_as_they_were_put_and_a_bad_id_costs_its_row(tmp_path):
    story = {"news_id": "[1, 2]", "title": '{"a": "&amp;"}', "category": "[a, b]"}
    put = pa.Table.from_pylist([story, {"news_id": "1.23457E+11", "title": "T"}], NEWS)
    ServiceLog(Location.of(tmp_path)).add_news(put)
    assert listed_articles(tmp_path / "news").table.select(list(story)).to_pylist() == [story]


@pytest.mark.parametrize(
    "column", [None, ["news_id=db.data.posts.id", "title=db.data.posts.title"]]
)
def test_rows_inside_one_object_are_refused_with_their_path(column):
    with pytest.raises(InputError, match=r"(?s)a list inside one object.*db\[0\]\.data\.posts"):
        listed_articles(CASES / "json-envelope/export.json", column)
