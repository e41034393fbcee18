"""An exported model against `score`."""

import json
import shutil
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from bigfair import Recommender
from bigfair.store import Dataset
from bigfair.store.run import Run, default_step
from popularity_oracle import all_views, counts_at
from replay import events_of
from support import ROOT, bigfair, files_below, finish, impressions_of, mind_folder, refused, start

# It prints the scores, and then any heavy library that it loaded.
ALONE = """
import json, sys
from bigfair import Recommender
model = Recommender.load(sys.argv[1])
rows = json.loads(sys.argv[2])
print(json.dumps([model.score(*row).tolist() for row in rows]))
print(*{"pyspark", "py4j", "petastorm", "deepspeed", "transformers"} & set(sys.modules), end="")
"""


def scored(run, dataset, table=None):
    """The test impressions that the table holds, each with its scores."""
    run, dataset = Run.open(run), Dataset.open(dataset)
    table = table or run.scores(dataset.identity("test"), default_step(run))
    rows = impressions_of(dataset, "test")
    return [rows[row["impression_id"]] | row for row in table.read().to_pylist()]


def test_alone_in_a_new_process_it_gives_the_scores_that_score_gave(backbone, tiny, tmp_path):
    """With odd titles, an id that has no article, and an empty and an overlong history."""
    titles = ["", " Pasta\u00a0 recipe\u2003", "the " * 60, "Senator zzyzx", "Quarterback"]
    news = [[f"N{n}", "a", "b", title] for n, title in enumerate(titles)]
    histories = ["", "GONE", "N1 GONE N2", "N4 " * 9 + "GONE N3 N0 N1 " * 12]
    shown = "N0-1 N1-0 N2-0 N3-0 GONE-0"
    rows = [[str(n), "U", "2019-11-09 12:00", past, shown] for n, past in enumerate(histories)]
    logs, made = mind_folder(tmp_path / "logs", rows, news), tmp_path / "made"
    own = shutil.copytree(backbone, made / "backbone")
    splits = ["--train", logs, "--valid", logs, "--test", logs]
    bigfair("etl", "mind", *splits, "--out", made / "dataset", "--tokenizer", own)
    flags = [*tiny, "--backbone", own, "--trainable-layers", 1, "--max-steps", 1]
    bigfair("train", made / "dataset", "--out", made / "run", *flags)
    bigfair("score", made / "run")
    bigfair("export", made / "run", "--out", made / "model")
    expected = scored(made / "run", made / "dataset")
    model = shutil.move(made / "model", tmp_path / "elsewhere")
    shutil.rmtree(made)

    asked = json.dumps(
        [[histories[int(r["impression_id"])].split(), r["candidates"]] for r in expected]
    )
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "no-cache")}
    scores, heavy = finish(start(sys.executable, "-c", ALONE, model, asked, **offline)).out.split(
        "\n"
    )
    np.testing.assert_allclose(json.loads(scores), [row["scores"] for row in expected], atol=1e-4)
    assert heavy == ""
    assert pq.read_table(model / "news.parquet")["news_id"].to_pylist() == [n[0] for n in news]


@pytest.mark.parametrize("name", ["plm-nr", "naml", "lstur", "nrms"])
def test_every_model_gives_the_scores_of_its_run(name, tmp_path):
    stored = ROOT / "tests/stored/1"
    bigfair("export", stored / "runs" / name, "--dataset", stored / "dataset", "--out", tmp_path)
    model, rows = Recommender.load(tmp_path), scored(stored / "runs" / name, stored / "dataset")
    ours = [model.score(r["history"], r["candidates"], user_id=r["user_id"]) for r in rows]
    np.testing.assert_allclose(ours, [row["scores"] for row in rows], rtol=1e-4, atol=1e-5)


def test_with_shorter_histories_it_gives_the_what_if_curve(model, dataset, day):
    run, recommender = Run.open(model.parent / "run"), Recommender.load(model)
    curve = run.what_if(Dataset.open(dataset).identity("test"), default_step(run))
    recommender.observe([event for impression in day for event in events_of(impression)])
    for clicks in (0, 3):
        rows = scored(run.location, dataset, curve[clicks])
        rows = [row for row in rows if row["time"] <= day[-1]["time"]]
        assert len(rows) > 20
        for row in rows[::5]:
            asked = {name: row[name] for name in ("candidates", "user_id", "time")}
            ours = recommender.score(row["history"][::-1][:clicks][::-1], **asked)
            np.testing.assert_allclose(ours, row["scores"], atol=2e-3)


def test_a_shorter_history_length_holds_in_scoring_and_serving(dataset, day, tiny_with, tmp_path):
    flags = [
        *tiny_with(history_length=3, non_clicks=7),
        "--popularity",
        "--max-steps",
        20,
        "--eval-every",
        20,
    ]
    bigfair("train", dataset, "--out", run := tmp_path / "run", *flags)
    bigfair("predict", run, "--out", tmp_path / "scores.parquet")
    bigfair("export", run, "--out", tmp_path / "model")
    recommender = Recommender.load(tmp_path / "model")
    recommender.observe([event for impression in day for event in events_of(impression)])
    rows = [
        r for r in scored(run, dataset) if r["time"] <= day[-1]["time"] and len(r["history"]) > 3
    ]
    assert len(rows) > 20
    for row in rows[::5]:
        asked = {name: row[name] for name in ("candidates", "user_id", "time")}
        whole, three, two = (recommender.score(row["history"][-n:], **asked) for n in (50, 3, 2))
        np.testing.assert_allclose(whole, row["scores"], atol=2e-3)
        assert whole == pytest.approx(three, abs=1e-5) != two


def test_the_cards_formula_gives_the_scores_from_the_folders_files(model, dataset):
    weights = {
        name.removeprefix("popularity."): each
        for name, each in load_file(model / "weights.safetensors").items()
    }
    news = pq.read_table(model / "news.parquet").to_pandas().set_index("news_id")
    history, recommender = list(news.index[:3]), Recommender.load(model)
    shown, views = news.index[::25], all_views(dataset)
    time = recommender.recommend().counts_as_of

    def two_terms(half_life):
        clicks, seen, _, _ = np.transpose(
            [counts_at(time, n, views, half_life=half_life) for n in shown]
        )
        return np.log([(1 + clicks) / (1 + seen / 25), 1 + seen])

    age = np.log([1 + min(counts_at(time, each, views)[3], 168) for each in shown])
    zeros = np.zeros(len(shown))
    s = np.array([*two_terms(12), age, *two_terms(3), *two_terms(0.5), zeros, zeros, zeros + 1]).T
    hidden = np.tanh(s @ weights["hidden"].T + weights["hidden_bias"])
    appeal = s @ weights["direct"] + hidden @ weights["output"]
    a, b = np.exp(weights["by_history"] @ [1, np.log(1 + 3) - 3, 1 / (1 + 3)])
    [user] = recommender.embed_histories([history])
    expected = a * (np.stack(news.vector[shown]) @ user) + b * appeal
    np.testing.assert_allclose(recommender.score(history, shown), expected, atol=5e-3)


def test_the_card_has_the_results_that_evaluate_gives(model):
    [run] = bigfair("evaluate", model.parent / "run", "--json").json()["runs"]
    selected = next(each for each in run["checkpoints"] if each["step"] == run["selected_step"])
    aucs = " | ".join(f"{100 * selected[name]['auc']:.2f}" for name in ("overall", "heavy", "cold"))
    card = (model / "README.md").read_text()
    assert f"| Test | {aucs} |" in card
    assert "saw the earlier clicks" in card
    curve = {point["clicks"]: point for point in run["what_if"]["curve"]}
    assert curve[50]["auc"] == selected["heavy"]["auc"] != curve[1]["auc"]
    assert curve[1]["loss"]["difference"] == pytest.approx(curve[50]["auc"] - curve[1]["auc"])


@pytest.mark.parametrize("version", [2, 3])
def test_exporting_into_an_older_export_brings_it_up_to_date(version, tmp_path):
    stored = ROOT / f"tests/stored/{version}"
    older, run = shutil.copytree(stored / "model", tmp_path / "older"), stored / "runs/plm-nr"
    for out in (older, tmp_path / "new"):
        bigfair("export", run, "--dataset", stored / "dataset", "--out", out)
    ours, new = files_below(older), files_below(tmp_path / "new")
    assert ours.keys() == new.keys()
    assert {name for name in new if ours[name] != new[name]} <= {"README.md"}


def test_exporting_again_keeps_the_model_and_refuses_another(model, tmp_path):
    run = Run.open(model.parent / "run")
    assert "exported already" in bigfair("export", run.location, "--out", model).err
    other = next(step for step in run.steps() if step != default_step(run))
    assert "checkpoint: was" in refused(
        "export", run.location, "--out", model, "--checkpoint", other
    )
    (tmp_path / "notes.txt").write_text("mine")
    assert "holds other files" in refused("export", run.location, "--out", tmp_path)
    assert "bigfair export" in refused("recommend", run.location)


@pytest.mark.parametrize(
    "name",
    [
        "weights.safetensors",
        "frozen.safetensors",
        "counter.safetensors",
        "tokenizer.json",
        "news.parquet",
    ],
)
@pytest.mark.parametrize("is_cut", [True, False])
def test_a_damaged_file_is_named(model, tmp_path, name, is_cut):
    file = shutil.copytree(model, tmp_path / "copy") / name
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(file.read_bytes()[:-20] if is_cut else content)
    assert f"{name} is missing or damaged" in refused("recommend", file.parent)
