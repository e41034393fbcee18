"""The word vocabulary, GloVe, and plugins."""

import json
import re
import zipfile

import pytest
from safetensors.torch import load_file

from bigfair.core.errors import InputError
from bigfair.store.run import Run
from bigfair.train.start import read_glove
from support import ROOT, bigfair, config_file, finish, losses_of, refused, start

GLOVE = "The 9 9\nthe 1 2\n. . . 7 7\nPasta 3 4\nunrelated 5 6\n"
VOCABULARY = {"the": 2, "pasta": 3, ".": 4}


@pytest.mark.parametrize("text", [GLOVE, "\ufeff5 2\r\n" + GLOVE.replace("\n", " \r\n") + "\r\n"])
def test_glove_prefers_a_words_own_case(tmp_path, text):
    with zipfile.ZipFile(tmp_path / "glove.zip", "w") as archive:
        archive.writestr("glove.2d.txt", text)
        archive.writestr("glove.3d.txt", "the 1 2 3")
    vectors = read_glove(str(tmp_path / "glove.zip"), VOCABULARY, 2)
    assert {index: list(vector) for index, vector in vectors.items()} == {2: [1, 2], 3: [3, 4]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a 1 2 3\n", "line 1: 3 numbers"),
        (GLOVE + "the 1", "line 6: 1 numbers"),
        ("the 1 nan", "line 1"),
        ("a 1 2", "none of"),
    ],
)
def test_a_wrong_glove_file_is_named(tmp_path, text, cause):
    (tmp_path / "glove.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_glove(str(tmp_path / "glove.txt"), VOCABULARY, 2)


def test_a_run_keeps_its_words_and_says_where_their_vectors_came_from(planted, tmp_path):
    (tmp_path / "glove.txt").write_text(GLOVE)
    config = config_file(
        tmp_path / "small.toml", model="naml", embedding_size=2, lr=1e-30, max_steps=1
    )
    train = ["train", planted, "--config", config]
    assert "started at random" in bigfair(*train, "--out", tmp_path / "plain").err
    bigfair(*train, "--out", tmp_path / "run", "--glove", tmp_path / "glove.txt")
    assert Run.open(tmp_path / "run").record.notes == [
        "2 of 10 word embeddings started from GloVe."
    ]
    words = json.loads((tmp_path / "run/tokenizer.json").read_text())["model"]["vocab"]
    assert set(list(words)[-3:]) == {"pasta", "quarterback", "senator"}  # the rarest come last
    table = load_file(tmp_path / "run/checkpoints/step-1.safetensors")["news.title.words.table"]
    assert table[words["pasta"]].tolist() == [3, 4]


@pytest.mark.slow
def test_the_documented_plugin_trains_and_is_loaded_only_when_named(planted, tmp_path):
    page = (ROOT / "docs/guides/extend.md").read_text()
    for kind, suffix in (("python", "py"), ("toml", "toml")):
        (tmp_path / f"fading.{suffix}").write_text(re.search(f"```{kind}\n(.*?)```", page, re.S)[1])
    run, plugin = tmp_path / "run", ["--plugin", tmp_path / "fading.py"]
    settings = ["--preset", "laptop", "--config", tmp_path / "fading.toml", "--eval-every", 999]
    bigfair("train", planted, "--out", run, *settings, *plugin, "--epochs", 4)
    assert losses_of(run)[0]["small_scores_loss"] > 0
    assert "--plugin" in finish(start("bigfair", "score", run), status=2).err
    [result] = bigfair("evaluate", run, *plugin, "--json").json()["runs"]
    assert result["checkpoints"][-1]["overall"]["auc"] > 0.9


def test_a_broken_plugin_and_an_unknown_model_are_named(planted, tmp_path):
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    train = ["train", planted, "--out", tmp_path / "run"]
    assert "broken.py, line 2: ZeroDivisionError" in refused(
        *train, "--plugin", tmp_path / "broken.py"
    )
    assert "no model 'nmrs'. Choose one of plm-nr, naml" in refused(*train, "--model", "nmrs")
