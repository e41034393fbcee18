"""Runs that began with a window, a backward share or grouping go on with the exact step."""

import json
from pathlib import Path

import pytest

from bigfair.jobs.study.plan import read_study
from bigfair.jobs.study.runner import Runner
from bigfair.store import Dataset
from bigfair.store.location import Location
from bigfair.store.run import Run
from bigfair.train.presets import with_preset
from bigfair.train.states import States
from support import bigfair, config_of, logged, refused, released_command, stored_training


@pytest.fixture(autouse=True)
def in_a_copy_of_the_stored_files(tmp_path, monkeypatch):
    monkeypatch.chdir(stored_training(tmp_path))


@pytest.mark.parametrize(("case", "stage"), [("fast", 0), ("fast-fp16", 2)])
def test_a_run_with_a_window_resumes_with_its_own_settings(case, stage):
    run = f"runs/{case}"
    assert "no setting window" in refused(*released_command(case, run))
    # Today's preset has another batch size and rate, and a warm-up.
    config = config_of(case, window=None, batch_size=None, lr=None)
    told = bigfair("train", "dataset", "--config", config, "--zero-stage", stage, "--out", run)
    assert "from step 8" in told.err and "finished at step 20" in told.out
    assert "began with window and group_by_user" in Run.open(run).record.notes[-1]
    losses, unbroken = logged(run, "click_loss"), logged(f"unbroken/{case}", "click_loss")
    assert len(losses) == 2 + 12 and losses[:2] == unbroken[:2]  # A window logged once.
    assert logged(run, "overflows")[-1] == 0
    assert "are scored" in bigfair("score", run).out


def test_it_keeps_its_encoders_loss_scale_and_all_moments():
    stored = json.loads(Path("runs/fast-fp16/states/step-8/state.json").read_text())
    _, state = States(Location.of("runs/fast-fp16")).load(8)
    assert state.scaler == stored["encoder"]["scaler"] != {}
    assert state.moments["exp_avg"].keys() == state.weights.keys()


def test_a_setting_that_the_command_changes_is_still_refused():
    assert "lr: was" in refused("train", "dataset", "--lr", 0.5, "--out", "runs/fast")


def test_a_resume_that_is_refused_for_its_dataset_leaves_no_note(dataset):
    before = Run.open("runs/fast").record
    assert "dataset: was" in refused("train", dataset, "--out", "runs/fast")
    assert Run.open("runs/fast").record == before


def test_a_study_keeps_such_a_run_and_adds_none_beside_it():
    def study(seeds):
        grid = f'dataset = "dataset"\npreset = "fast"\nbackbones = ["bert"]\nseeds = {seeds}\n'
        Path("study.toml").write_text(f"{grid}drop_ratios = [0.5]")
        return ["study", "study.toml", "--out", "out", "--dry-run"]

    Path("out/runs").mkdir(parents=True)
    Path("runs/fast").rename("out/runs/plm-nr-bert-p0.5-s0")
    assert "train, score" in bigfair(*study([0])).out
    assert "a recipe that no longer exists" in refused(*study([0, 1]))


def test_a_run_from_before_our_remedy_keeps_its_presets_former_settings():
    old = Run.open("runs/plm-nr")
    new, resumed = (with_preset("laptop", {}, begun) for begun in (None, old))
    warm = with_preset("laptop", {"init_from": "runs/plm-nr"})
    found = [(each.cosine_scale, each.average_weights) for each in (new, resumed, warm)]
    assert found == [(6, True), (0, False), (0, True)]


def test_a_study_from_before_our_remedy_gives_it_to_no_new_cell():
    Path("out/runs").mkdir(parents=True)
    Path("runs/lstur").rename("out/runs/lstur-p0-s0")
    Path("study.toml").write_text(
        'preset = "laptop"\nmodels = ["lstur", "nrms"]\ndrop_ratios = [0]'
    )
    _, cells = read_study(Path("study.toml"))
    runner = Runner(Dataset.open("dataset"), Path("out"), [], [], [])
    assert {cell.settings.cosine_scale for cell in cells} == {6}
    assert {cell.settings.cosine_scale for cell in runner.like_those_begun(cells)} == {0}
