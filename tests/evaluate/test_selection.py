"""Gates, reports, `predict` and `export` mean the same checkpoint, whatever the options."""

import json
import re
import shutil
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from bigfair.core.ragged import Ragged
from bigfair.store.run import Checkpoint, Run
from support import bigfair, refused

STEPS = (10, 20, 30)


def with_planted_scores(source, folder, validated):
    """Later checkpoints are better for long histories, and worse for short ones."""
    run = Run.open(shutil.copytree(source, folder))
    identities = run.record.dataset.valid_identity, run.dataset().identity("test")
    checkpoints = []
    for step, (short, middling, long) in zip(STEPS, [(4, 0, 1), (1, 4, 1), (0, 0, 3)], strict=True):
        for identity in identities:
            scored = (table := run.scores(identity, step)).read()
            labels, lengths = (
                Ragged.from_arrow(scored["labels"]),
                scored["history_length"].to_numpy(),
            )
            skill = np.select([lengths <= 5, lengths <= 12], [short, middling], long)[labels.rows]
            noisy = np.random.default_rng(step).normal(skill * labels.values)
            planted = scored.set_column(5, "scores", Ragged(noisy, labels.lengths).to_arrow())
            table.complete([table.add(planted)], None)
        aucs = run.scores(identities[0], step).aucs(5)
        checkpoints.append(Checkpoint(step=step, **(aucs if validated else dict.fromkeys(aucs))))
    run.update(checkpoints=checkpoints)
    return run


@pytest.fixture(scope="module")
def planted_runs(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("selection")
    return {each: with_planted_scores(runs[1], folder / str(each), each) for each in (True, False)}


@cache
def validation_aucs(place, step):
    run = Run.open(place)
    rows = run.scores(run.record.dataset.valid_identity, step).read().to_pylist()
    usable = (row for row in rows if len(set(row["labels"])) == 2)
    return np.array(
        [(r["history_length"], roc_auc_score(r["labels"], r["scores"])) for r in usable]
    ).T


def expected_step(run, validated, checkpoint, max_heavy_loss, threshold):
    if checkpoint or not validated:
        return checkpoint or STEPS[-1]
    overall, heavy, cold = {}, {}, {}
    for step in STEPS:
        lengths, aucs = validation_aucs(run.location, step)
        is_cold = lengths <= (threshold or 5)
        overall[step], heavy[step], cold[step] = (
            aucs.mean(),
            aucs[~is_cold].mean(),
            aucs[is_cold].mean(),
        )
    best = max(STEPS, key=overall.get)
    if max_heavy_loss is None:
        return best
    return max(
        (step for step in STEPS if heavy[step] >= heavy[best] - max_heavy_loss), key=cold.get
    )


@settings(max_examples=10)
@given(
    validated=st.booleans(),
    choice=st.sampled_from([(None, None), (10, None), (None, 0), (None, 0.1), (None, 0.4)]),
    threshold=st.sampled_from([None, 2, 12]),
)
def test_the_judged_checkpoint_is_the_one_predicted_with_and_exported(
    planted_runs, tmp_path_factory, validated, choice, threshold
):
    run, out = planted_runs[validated], tmp_path_factory.mktemp("out")
    names = "--checkpoint", "--max-heavy-loss", "--cold-threshold"
    flags = [f"{n}={v}" for n, v in zip(names, [*choice, threshold], strict=True) if v is not None]
    commands = [
        ["evaluate", run.location, "--min-cold-auc", 0, "--max-unfairness", 1, "--json", *flags],
        ["predict", run.location, "--out", out / "scores.parquet", *flags],
        ["export", run.location, "--out", out / "model", *flags],
    ]
    if not validated and choice[1] is not None:
        assert all("nothing to choose by" in refused(*command) for command in commands)
        return
    with patch("bigfair.evaluate.gates.FEWEST_USERS", 1):  # This dataset is small.
        judged, predicted, _ = (bigfair(*command) for command in commands)
    step = expected_step(run, validated, *choice, threshold)
    [result], gates = judged.json()["runs"], {g["gate"]: g["value"] for g in judged.json()["gates"]}
    exported = json.loads((out / "model/model.json").read_text())["source"]["checkpoint"]
    assert result["selected_step"] == exported == step
    assert re.search(r"by step (\d+)", predicted.out)[1] == str(step)
    cold = {each["step"]: each["cold"]["auc"] for each in result["checkpoints"]}
    best_for_cold = (result["held_out"] or result)["best_cold_step"]
    assert gates == {
        "--min-cold-auc": cold[step],
        "--max-unfairness": cold[best_for_cold] - cold[step],
    }


def test_the_options_choose_different_checkpoints(planted_runs):
    def selected(*flags):
        evaluation = bigfair("evaluate", planted_runs[True].location, *flags, "--json").json()
        return evaluation["runs"][0]["selected_step"]

    lenient = "--max-heavy-loss", 0.4
    assert [selected(*lenient), selected(*lenient, "--cold-threshold", 12)] == [10, 20]


def test_the_checkpoint_that_a_hold_advises_is_the_one_that_its_flag_chooses(planted_runs):
    command = ["evaluate", planted_runs[True].location, "--min-cold-auc", 0.9, "--json"]
    with patch("bigfair.evaluate.gates.FEWEST_USERS", 1):  # This dataset is small.
        [step] = bigfair(*command, status=3).json()["next_steps"]
        flag = re.search(r"Step 10 would pass.* (--max-heavy-loss) (\S+)\.$", step).groups()
        assert bigfair(*command, *flag).json()["runs"][0]["selected_step"] == 10
        [step] = bigfair(*command, flag[0], float(flag[1]) - 0.002, status=3).json()["next_steps"]
    assert "--max-heavy-loss" not in step


def test_options_that_contradict_or_are_points_are_refused(runs):
    assert "not points" in refused("evaluate", runs[0], "--max-heavy-loss", 1)
    assert "Give one" in refused("evaluate", runs[0], "--max-heavy-loss", 0, "--checkpoint", 10)
    assert "It has: 10, 20, 30" in refused("evaluate", runs[0], "--checkpoint", 11)
