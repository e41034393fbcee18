import shutil

import numpy as np
import pytest
from sklearn.metrics import ndcg_score, roc_auc_score

from bigfair.evaluate import workers
from bigfair.store import Dataset
from bigfair.store.run import Run
from support import bigfair, refused, without_connect


@pytest.fixture(scope="module")
def evaluation(runs):
    return bigfair("evaluate", *runs, "--json").json()


def test_every_bucket_equals_a_scikit_learn_loop(evaluation, runs, dataset):
    identity = Dataset.open(dataset).identity("test")
    for checkpoint in evaluation["runs"][1]["checkpoints"]:
        rows = Run.open(runs[1]).scores(identity, checkpoint["step"]).read().to_pylist()
        usable = [row for row in rows if len(set(row["labels"])) == 2]
        assert checkpoint["skipped_impressions"] == len(rows) - len(usable)
        ranges = [
            (0, 999, checkpoint["overall"]),
            (6, 999, checkpoint["heavy"]),
            (0, 5, checkpoint["cold"]),
        ]
        ranges += [
            (b["min"], 999 if b["max"] is None else b["max"], b) for b in checkpoint["by_history"]
        ]
        for shortest, longest, bucket in ranges:
            own = [row for row in usable if shortest <= row["history_length"] <= longest]
            assert bucket["impressions"] == len(own)
            assert bucket["users"] == len({row["user_id"] for row in own})
            aucs = [roc_auc_score(row["labels"], row["scores"]) for row in own]
            ndcgs = [ndcg_score([row["labels"]], [row["scores"]], k=10) for row in own]
            assert bucket["auc"] == (pytest.approx(np.mean(aucs)) if own else None)
            assert bucket["ndcg10"] == (pytest.approx(np.mean(ndcgs)) if own else None)


def test_checkpoints_are_chosen_as_the_method_says(evaluation, runs):
    result, record = evaluation["runs"][0], Run.open(runs[0]).record
    overall, cold = (
        {c["step"]: c[b]["auc"] for c in result["checkpoints"]} for b in ("overall", "cold")
    )
    assert result["unfairness"] == max(cold.values()) - cold[max(overall, key=overall.get)]
    for_all = max(record.checkpoints, key=lambda checkpoint: checkpoint.overall).step
    for_cold = max(record.checkpoints, key=lambda checkpoint: checkpoint.cold).step
    assert result["selected_step"] == result["held_out"]["best_overall_step"] == for_all
    assert result["held_out"]["unfairness"] == cold[for_cold] - cold[for_all]


def test_a_comparison_is_the_run_less_the_baseline(evaluation):
    plain, fair = (
        next(c for c in run["checkpoints"] if c["step"] == run["selected_step"])
        for run in evaluation["runs"]
    )
    [comparison] = evaluation["comparisons"]
    assert (comparison["run"], comparison["baseline"]) == ("fair", "plain")
    assert comparison["cold"]["difference"] == fair["cold"]["auc"] - plain["cold"]["auc"]
    assert evaluation["runs"][1]["gap"]["difference"] == fair["heavy"]["auc"] - fair["cold"]["auc"]


def test_tables_show_points_and_the_drop_ratio(evaluation, runs):
    text = bigfair("evaluate", *runs).out
    fair = evaluation["runs"][1]
    [judged] = (
        c["overall"]["auc"] for c in fair["checkpoints"] if c["step"] == fair["selected_step"]
    )
    assert any(
        line.startswith("fair (P = 0.5)") and f"{100 * judged:.2f}" in line
        for line in text.splitlines()
    )
    assert len(text.splitlines()) <= 22
    assert sum(line.startswith("───") for line in text.splitlines()) == 1


def test_spark_gives_the_very_figures_of_this_process(runs):
    command = ["evaluate", *runs, "--by", "day", "--by", "logged-out", "--json"]
    assert bigfair(*command, "--master", "local[2]").json() == bigfair(*command).json()


@without_connect
def test_little_data_needs_no_java_and_more_does(runs, monkeypatch):
    monkeypatch.setenv("JAVA_HOME", "/nowhere")
    bigfair("evaluate", *runs)
    assert "needs Java" in refused("evaluate", *runs, "--master", "local[2]")
    monkeypatch.setattr(workers, "MOST_IMPRESSIONS_IN_PROCESS", 1000)
    assert "needs Java" in refused("evaluate", *runs)


def test_missing_scores_are_made_first(evaluation, runs, dataset, tmp_path):
    copy = shutil.copytree(runs[1], tmp_path / "fair")
    shutil.rmtree(copy / "scores" / "step-20" / Dataset.open(dataset).identity("test"))
    again = bigfair("evaluate", copy, "--json").json()
    assert again["runs"][0]["checkpoints"] == evaluation["runs"][1]["checkpoints"]


def test_wrong_runs_and_splits_are_named(runs, tmp_path):
    assert "is not a run" in refused("evaluate", tmp_path / "nowhere")
    assert "no split 'dev'" in refused("evaluate", runs[0], "--split", "dev")


def test_a_run_is_evaluated_on_newer_data_only_when_that_is_named(runs, planted, tiny, tmp_path):
    """None of the planted dataset's articles was in the older run's."""
    bigfair("train", planted, "--out", tmp_path / "new", *tiny, "--max-steps", 1)
    old = shutil.copytree(runs[0], tmp_path / "old")
    assert "cannot be compared" in refused("evaluate", old, tmp_path / "new")
    bigfair("score", tmp_path / "new")
    bigfair("score", old, "--dataset", planted)
    measured = bigfair("evaluate", old, tmp_path / "new", "--dataset", planted, "--json").json()
    assert [run["checkpoints"][0]["overall"]["impressions"] for run in measured["runs"]] == [
        100,
        100,
    ]
    assert measured["runs"][0]["held_out"] is not None
