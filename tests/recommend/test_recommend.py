"""`Recommender`, `recommend` and `embed`."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair.core.errors import InputError
from support import NEWS, bigfair, refused, tsv, without_copies

NO_COUNTS_LEFT = "2024-03-01T12:00"  # of the export


def ids_of(recommendations):
    return [each.news_id for each in recommendations]


@pytest.mark.parametrize("clicks", [0, 3, 70])
def test_the_catalogues_best_are_the_unread_with_the_highest_scores(recommender, clicks):
    distinct = without_copies(recommender)
    history, unread = distinct[:clicks], distinct[clicks:]
    everything = recommender.recommend(history, top=None)
    assert sorted(ids_of(everything)) == sorted(unread)
    scores = [each.score for each in everything]
    assert scores == sorted(scores, reverse=True)
    assert ids_of(recommender.recommend(history)) == ids_of(everything)[:10]


def test_a_new_article_scores_as_a_known_one_with_its_title(recommender, news):
    first, second, third = news["news_id"][:3]
    recommender.add_news({"new": f" {news['title'][0]}  ", second: news["title"][2]})
    scores = recommender.score([third], ["new", first, second, third], time=NO_COUNTS_LEFT)
    assert scores[::2] == pytest.approx(scores[1::2], abs=1e-5)
    assert recommender.score(["new"], [third]) == pytest.approx(
        recommender.score([first], [third]), abs=1e-5
    )


def test_fresh_counts_lift_an_article_for_a_reader_with_no_history(recommender):
    last = recommender.recommend(top=None)[-1].news_id
    recommender.observe([{"news_id": last, "time": "2024-03-01T11:00", "clicked": True}] * 900)
    assert ids_of(recommender.recommend(top=1)) == [last]


def test_a_readers_own_views_move_only_those_articles(recommender, news):
    shown, view = news["news_id"][:3], {"time": "2024-03-01T11:00", "clicked": False}
    recommender.observe([view | {"news_id": each, "user_id": "U"} for each in (shown[1], "?")])
    own, others = (recommender.score([], shown, user_id=u, time=NO_COUNTS_LEFT) for u in "UV")
    assert (own != others).tolist() == [False, True, False]


def test_unknown_clicks_are_warned_of_and_bad_arguments_refused(recommender, news):
    known = news["news_id"][:5]
    with pytest.warns(UserWarning, match="no article"):
        assert recommender.recommend(["?", *known]) == recommender.recommend(known)
    for call, cause in [
        (lambda: recommender.score([], ["?"]), "does not know 1 of"),
        (lambda: recommender.recommend("N1"), "not a list"),
        (lambda: recommender.recommend(top=0), "at least 1"),
        (lambda: recommender.add_news({"new": None}), "title as text"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


def test_the_command_ranks_as_the_api_does(model, recommender, news, tmp_path):
    history, shown = news["news_id"][:2], ["new", *news["news_id"][2:9]]
    (tmp_path / "new.csv").write_text("id,Title\nnew,Pasta\n")
    recommender.add_news({"new": "Pasta"})
    command = ["recommend", model, "--history", ", ".join([*history, "GONE"]), "--top", 8]
    command += ["--candidates", ",".join(shown), "--news", tmp_path / "new.csv"]
    command += ["--column", "news_id=id"]
    outcome, expected = bigfair(*command, "--json"), recommender.recommend(history, shown)
    assert outcome.json()["recommendations"] == [each._asdict() for each in expected]
    assert "GONE" in outcome.err
    assert [line.split()[1] for line in bigfair(*command).out.splitlines()] == ids_of(expected)


def test_empty_titles_are_counted(model, tmp_path):
    (tmp_path / "new.csv").write_text("news_id,title\nA,\nB,Pasta\n")
    told = bigfair("recommend", model, "--news", tmp_path / "new.csv").err
    assert "1 of 2 articles have no title" in told


def embedded(model, option, file):
    bigfair("embed", model, option, file, "--out", file.parent / "vectors.parquet")
    return pq.read_table(file.parent / "vectors.parquet").to_pydict()


def test_embed_gives_articles_the_vectors_that_export_gave(model, news, logs, tmp_path):
    (tmp_path / "news.tsv").write_bytes((logs / "dev/news.tsv").read_bytes())
    ours = embedded(model, "--news", tmp_path / "news.tsv")
    assert len(ours["news_id"]) == len((tmp_path / "news.tsv").read_text().splitlines())
    stored = dict(zip(news["news_id"], news["vector"], strict=True))
    np.testing.assert_allclose(ours["vector"], [stored[i] for i in ours["news_id"]], atol=1e-5)

    (tmp_path / "plain.tsv").write_text(tsv(NEWS))
    (tmp_path / "named.tsv").write_text(
        tsv([["Export"], ["News ID", "Category", "", "TITLE"], *NEWS])
    )
    assert embedded(model, "--news", tmp_path / "plain.tsv") == embedded(
        model, "--news", tmp_path / "named.tsv"
    )


def test_embed_reads_histories_in_every_form(model, recommender, news, tmp_path):
    users = {"007": news["news_id"][:60], "7": [], "U": news["news_id"][5:6]}
    texts = {
        "behaviors.tsv": tsv(
            [["1", u, "11/9/2019", " ".join(h), "N1-0"] for u, h in users.items()]
        ),
        "lists.csv": tsv([["History", "User ID"], *([f'"{h}"', u] for u, h in users.items())], ","),
        "lines.jsonl": "\n".join(
            json.dumps({"user_id": u, "history": h}) for u, h in users.items()
        ),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    pq.write_table(pa.table({"user_id": [*users], "history": [*users.values()]}), tmp_path / "t.pq")
    expected = [recommender.embed_histories([history])[0] for history in users.values()]
    for name in (*texts, "t.pq"):
        ours = embedded(model, "--histories", tmp_path / name)
        assert ours["user_id"] == list(users)
        np.testing.assert_allclose(ours["vector"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("option", "text", "cause"),
    [
        ("--news", "news_id,title\nN1,Pasta\n,Pasta\n", "line 3: an article without an id"),
        ("--news", "id,a,b,headline\nN1,a,b,Pasta\n", "--column news_id=NAME"),
        ("--news", "news_id,title\n", "has no rows"),
        ("--histories", "user_id,history\nU1,A B C\n", "3 of 3 clicks"),
    ],
)
def test_embed_refuses_bad_input_and_writes_nothing(model, tmp_path, option, text, cause):
    (tmp_path / "in.csv").write_text(text)
    assert cause in refused(
        "embed", model, option, tmp_path / "in.csv", "--out", tmp_path / "v.parquet"
    )
    assert [file.name for file in tmp_path.iterdir()] == ["in.csv"]
