import csv
import json
import shutil

import numpy as np
import pytest

from bigfair.evaluate.bootstrap import Estimate
from bigfair.jobs.study.plan import read_study
from bigfair.jobs.study.report import published_row
from bigfair.jobs.study.results import over_seeds
from bigfair.store import Dataset
from support import ROOT, bigfair, finish, refused, start, wait_for

STUDY = """
dataset = "{dataset}"
published = true
seeds = [0, 1]
[settings]
max_steps = 4
eval_every = 2
attention_heads = 2
embedding_size = 8
hidden_size = 8
lr = 0.01
[[grid]]
models = ["nrms"]
[[grid]]
label = "50% <b>_"
backbones = ["{backbone}", "./gone"]
drop_ratios = [0]
seeds = [0]
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory, dataset, backbone):
    """A study that was interrupted once. One backbone needs a token table, and one is missing."""
    folder = tmp_path_factory.mktemp("study")
    other = shutil.copytree(backbone, folder / "other")
    (other / "vocab.txt").write_text((other / "vocab.txt").read_text().replace("pasta", "noodles"))
    copy = shutil.copytree(dataset, folder / "dataset")
    (folder / "study.toml").write_text(STUDY.format(dataset=copy, backbone=other))
    command = ["study", folder / "study.toml", "--out", folder / "out", "--launcher", "env A=1"]
    listed = bigfair(*command, "--dry-run").out
    assert not (folder / "out").exists()

    job = start("bigfair", *command)
    wait_for(lambda: (folder / "out/runs/nrms-p0.5-s0/run.json").exists())
    job.terminate()
    assert "Repeat the command" in finish(job, status=1).err
    return folder, command, listed, bigfair(*command, "--jobs", 2, status=1)


@pytest.mark.slow
def test_a_study_resumes_and_carries_on_past_a_failed_cell(study):
    folder, command, listed, outcome = study
    assert listed.count("train, score") == 5 and "cannot start: ./gone: no such folder" in listed
    assert f"A token table will be added for {folder / 'other'}" in listed
    assert len(Dataset.open(folder / "dataset").manifest.token_tables) == 3
    assert "1 of 6 cells are done already" in outcome.err
    assert "1 of 6 cells failed:\n  plm-nr-gone-50-b-_-p0-s0: ./gone: no such folder" in outcome.err
    assert bigfair(*command, "--dry-run").out.count("done") == 5


@pytest.mark.slow
def test_its_tables_hold_the_means_of_what_evaluate_gives(study):
    out = study[0] / "out"
    runs = [out / f"runs/nrms-p{ratio}-s{seed}" for ratio in (0, 0.5) for seed in (0, 1)]
    results = bigfair("evaluate", *runs, "--json").json()["runs"]

    def cold(step):
        at = [next(c for c in run["checkpoints"] if c["step"] == run[step]) for run in results]
        return np.array([checkpoint["cold"]["auc"] for checkpoint in at])

    def stored(table, figure):
        rows = csv.DictReader((out / f"{table}.csv").read_text().splitlines())
        row = next(row for row in rows if (row["figure"], row["bucket"]) == (figure, "cold"))
        return pytest.approx([float(row["mean"]), float(row["spread"])])

    best, effect = (
        cold("best_overall_step")[:2],
        cold("selected_step")[2:] - cold("selected_step")[:2],
    )
    assert [best.mean(), best.std(ddof=1)] == stored("table2", "best_for_all")
    assert [effect.mean(), effect.std(ddof=1)] == stored("bigfair", "bigfair_effect")
    latex, page = (out / "table2.tex").read_text(), (out / "report.html").read_text()
    assert "nrms, as published & 0 & 5 & 68.94" in latex
    assert r"50\% \textless{}b\textgreater{}\_" in latex
    assert "<b>_" not in page
    assert "failed, and is left out" in page
    assert {"figure1-cold", "parameters", "bigfair-effect", "curve-nrms-heavy", "history-nrms"} <= {
        f.stem for f in out.glob("*.svg")
    }
    assert len(json.loads((out / "metrics.json").read_text())["arms"]) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("lr = 0.01", "lr = 0.02", "lr: was 0.01, now 0.02"),
        ("lr = 0.01", "rl = 0.01", "no setting rl"),
        ("lr = 0.01", "seed = 1", "Write seeds"),
        ("seeds = [0, 1]", "seed = [0, 1]", "Did you mean seeds?"),
        ("seeds = [0, 1]", "seeds = 3", "seeds should be a valid list"),
        ("drop_ratios = [0]", "drop_ratios = [1]", "drop_ratio should be less than 1"),
        ('["nrms"]', '["nrms"]\n[[grid]]\nmodels = ["nrms"]\nsettings.lr = 1', "give one a label"),
    ],
)
def test_a_wrong_or_changed_file_is_refused_before_any_work(study, tmp_path, old, new, cause):
    (tmp_path / "study.toml").write_text((study[0] / "study.toml").read_text().replace(old, new))
    assert cause in refused("study", tmp_path / "study.toml", "--out", study[0] / "out")


def test_the_papers_file_has_every_row_of_its_table_2():
    _, cells = read_study(ROOT / "study/paper.toml")
    rows = [published_row(vars(cell.settings)) for cell in cells]
    assert (len(cells), len(set(filter(None, rows))), sum(map(bool, rows))) == (75, 6, 30)
    assert {(cell.is_big, cell.settings.lr, cell.settings.epochs) for cell in cells} == {
        (True, 3e-6, 2),
        (False, 1e-4, 3),
    }
    assert len(read_study(ROOT / "study/laptop.toml")[1]) == 27


@pytest.mark.parametrize(("name", "cells"), [("sizes", 15), ("parts", 24), ("remedies-ebnerd", 12)])
def test_the_other_files_can_be_planned(name, cells):
    assert len(read_study(ROOT / f"study/{name}.toml")[1]) == cells


@pytest.mark.parametrize(("of_seeds", "of_users"), [(1, 0.01), (1, 1), (0.01, 1)])
def test_intervals_over_three_seeds_cover_the_truth_whichever_error_dominates(of_seeds, of_users):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        values, resamples = (
            rng.normal(0, of_users) + rng.normal(0, of_seeds, 3),
            rng.normal(0, of_users, 200),
        )
        by_seed = {seed: Estimate(value, value + resamples) for seed, value in enumerate(values)}
        low, high = over_seeds(by_seed).interval
        covered += low <= 0 <= high
    assert 930 <= covered <= 990
