"""`export --news`, from the tables that content systems write to what is recommended."""

import pytest

from bigfair import Recommender
from bigfair.core.errors import InputError
from bigfair.core.tokenizer import load_tokenizer
from bigfair.recommend.commands import STARTER_BACKBONE
from bigfair.recommend.starter import MULTILINGUAL, require_known_script
from support import ROOT, bigfair, refused

CASES = ROOT / "tests/cases"


@pytest.fixture
def export(backbone, tmp_path):
    def command(table, *columns, out="model"):
        flags = [f"--column={each}" for each in columns]
        return [
            "export",
            "--news",
            CASES / table,
            *flags,
            "--backbone",
            backbone,
            "--out",
            tmp_path / out,
        ]

    return command


def recommended(command, **asked):
    bigfair(*command)
    return Recommender.load(command[-1]).recommend(**asked)


def test_drafts_and_private_and_trashed_posts_are_not_recommended(export):
    columns = "news_id=ID", "title=post_title", "published=post_date_gmt"
    best = recommended(export("unpublished-rows/wp_posts.csv", *columns))
    assert [each.news_id for each in best] == ["2", "1"]


def test_published_at_is_an_embargo(export, tmp_path):
    rows = "news_id,title,published_at\n1,Pasta,2024-03-01\n2,Senator,2099-01-01\n"
    (table := tmp_path / "news.csv").write_text(rows)
    assert [each.news_id for each in recommended(export(table))] == ["1"]


def test_a_nested_title_and_rows_inside_one_object_are_refused_with_their_cause(export):
    told = refused(*export("nested-title/posts.json", "news_id=id"))
    assert "--column title=title.rendered" in told
    columns = "news_id=db.data.posts.id", "title=db.data.posts.title"
    assert "a list inside one object" in refused(*export("json-envelope/export.json", *columns))


def test_titles_with_entities_have_the_neighbours_of_decoded_ones(export):
    coded = export("html-title/posts.json", "news_id=id", "title=title.rendered", out="coded")
    commands = coded, export("html-title/decoded.csv")
    asked = {"history": ["1"], "candidates": list("23456")}
    ours, expected = (recommended(each, **asked) for each in commands)
    assert ours == expected and len({each.score for each in ours}) > 2


def test_a_script_that_the_backbone_does_not_know_is_refused(export, tmp_path):
    told = refused(*export("starter-unknown-script/articles.csv"))
    assert "multilingual --backbone" in told and not (tmp_path / "model").exists()
    (table := tmp_path / "news.csv").write_text("news_id,title\n1,Pasta\n2,Café\n3,央行降息\n")
    assert "script of 33% of the titles" in bigfair(*export(table)).err


@pytest.mark.slow
@pytest.mark.parametrize(
    "title", ["暴雨导致学校停课", "폭우로 학교 휴교", "Ливень закрыл школы", "கனமழையால் பள்ளிகள் மூடல்"]
)
def test_real_tokenizers_tell_the_scripts_that_they_know_from_those_they_spell_out(title):
    require_known_script(MULTILINGUAL, load_tokenizer(MULTILINGUAL), [title])
    with pytest.raises(InputError, match="does not know the script"):
        require_known_script("English", load_tokenizer(STARTER_BACKBONE), [title])
