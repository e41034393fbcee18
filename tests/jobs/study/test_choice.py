"""Validation chooses among a study's arms, whatever the test split says."""

import csv
import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from bigfair import api
from bigfair.evaluate.options import EvaluateOptions
from bigfair.evaluate.runs import total_runs
from bigfair.jobs.study.plan import read_study
from bigfair.jobs.study.report import write_study_report
from bigfair.jobs.study.results import OverSeeds, ranked, study_of
from bigfair.store import Dataset
from bigfair.store.ownership import LOCK_FILE
from bigfair.store.run import Run
from bigfair.train.presets import recorded
from support import bigfair, mind_folder

STUDY = """
dataset = "{dataset}"
models = ["nrms"]
seeds = [0, 1]
[settings]
lr = [1e-9, 0.03]
max_steps = 8
eval_every = 4
attention_heads = 2
embedding_size = 8
hidden_size = 8
"""
UNTAUGHT, TAUGHT = "nrms (lr = 1e-09)", "nrms (lr = 0.03)"


def logs_that_turn(folder):
    """Everyone clicks on pasta, until the test split, where everyone clicks on anything else."""
    chance, filler = random.Random(0), ["the", "new", "best", "morning", "after", "old", "big"]
    news = [
        [f"N{n}", "all", "", " ".join([*chance.sample(filler, 3), "pasta" if n % 2 else "senator"])]
        for n in range(60)
    ]

    def impression(number, liked):
        shown = [f"N{chance.randrange(liked, 60, 2)}-1"]
        shown += [f"N{n}-0" for n in chance.sample(range(1 - liked, 60, 2), 4)]
        history = " ".join(f"N{n}" for n in chance.sample(range(60), chance.randint(1, 10)))
        return [str(number), f"U{number}", "2019-11-09 12:00", history, " ".join(shown)]

    return {
        split: mind_folder(folder / split, [impression(n, liked) for n in range(size)], news)
        for split, size, liked in (("train", 300, 1), ("valid", 120, 1), ("test", 120, 0))
    }


@pytest.fixture(scope="module")
def study(tmp_path_factory, backbone):
    """Its runs are trained in this process, which is quicker, and the study finds them done."""
    folder = tmp_path_factory.mktemp("turning")
    dataset, file, out = folder / "dataset", folder / "study.toml", folder / "out"
    api.etl_mind(**logs_that_turn(folder), out=dataset, tokenizer=[backbone, "words"])
    file.write_text(STUDY.format(dataset=dataset))
    (out / "cells").mkdir(parents=True)  # These two make the folder a study's.
    (out / LOCK_FILE).touch()
    for cell in read_study(file)[1]:
        settings = {k: v for k, v in recorded(cell.settings).items() if v is not None}
        api.score(api.train(dataset, out / "runs" / cell.name, **settings))
    return Dataset.open(dataset), out, bigfair("study", file, "--out", out).out


def auc_of(study, variant, drop_ratio, split):
    """By counting pairs, in the stored scores of each seed's best checkpoint on validation."""
    dataset, out, _ = study

    def auc(run, on, step):
        rows = run.scores(dataset.identity(on), step).read().to_pylist()
        clicked, scores = (np.array([row[name] for row in rows]) for name in ("labels", "scores"))
        leads = scores[clicked == 1][:, None] - scores[clicked == 0].reshape(len(rows), -1)
        return np.mean((np.sign(leads) + 1) / 2)

    def selected(run):
        return auc(run, split, max(run.steps(), key=lambda step: auc(run, "valid", step)))

    lr = variant.split()[-1].rstrip(")")
    runs = [out / f"runs/nrms-lr-{lr}-p{drop_ratio:g}-s{seed}" for seed in (0, 1)]
    return np.mean([selected(Run.open(run)) for run in runs])


def rows_of(file):
    return list(csv.DictReader(file.read_text().splitlines()))


@pytest.mark.slow
def test_where_the_splits_disagree_validations_choice_is_reported(study):
    _, out, printed = study
    arms = [(variant, p) for variant in (UNTAUGHT, TAUGHT) for p in (0, 0.5)]
    valid, test = ({arm: auc_of(study, *arm, split) for arm in arms} for split in ("valid", "test"))
    best = max(arms, key=valid.get)
    assert (best[0], max(arms, key=test.get)[0]) == (TAUGHT, UNTAUGHT)

    label, findings = f"{TAUGHT}, P = {best[1]:g}", json.loads((out / "metrics.json").read_text())
    said = f"Chosen on validation: {label}."
    assert findings["chosen"] == label
    assert said in printed
    assert said in (out / "report.html").read_text()
    assert f"{100 * valid[best]:.2f} on validation, and {100 * test[best]:.2f} on test" in printed
    assert {choice["among"]: choice["chosen"] for choice in findings["choices"]} == {
        "all arms": label,
        "nrms, P = 0": f"{TAUGHT}, P = 0",
        "nrms, P = 0.5": f"{TAUGHT}, P = 0.5",
    }
    [effect] = findings["cold_effects"]
    assert (effect["arm"], effect["against"]) == (f"{TAUGHT}, P = 0.5", f"{TAUGHT}, P = 0")

    rows = rows_of(out / "selected.csv")
    rows = [row for row in rows if (row["figure"], row["bucket"]) == ("selected", "overall")]
    for arm, row in zip(arms, rows, strict=True):
        figures = [float(row["validation_mean"]), float(row["mean"])]
        assert figures == pytest.approx([valid[arm], test[arm]], abs=1e-5)
        assert (row["model"], row["chosen_on_validation"]) == (arm[0], str(arm == best))


@pytest.mark.slow
def test_every_table_and_chart_names_its_split(study):
    out = study[1]
    for name in ("table2", "selected", "bigfair", "differences", "choices"):
        assert {row["split"] for row in rows_of(out / f"{name}.csv")} == {"test"}
        header = (out / f"{name}.tex").read_text().splitlines()[4].removesuffix(r" \\")
        columns = set(header.split(" & ")) - {"Model", "P", "Seeds", "Among", "Chosen"}
        assert {column.split()[-1] for column in columns} == {"validation", "test"}
    charts = {file.stem: file.read_text() for file in out.glob("*.svg")}
    assert re.search(">validation<.*>test<", charts.pop("values-nrms-lr"), re.S)
    assert re.search(">Test: cold readers<.*>Test: heavy readers<", charts["figure1"], re.S)
    assert {"curve-nrms-cold", "valid-curve-nrms-cold"} < charts.keys()
    for name, svg in charts.items():
        assert (">Validation: " if name.startswith("valid-") else ">Test: ") in svg
        assert "1e-09" not in svg


@pytest.mark.slow
def test_figure_1_and_table_2_have_every_arm_with_its_intervals(study):
    _, out, printed = study
    arms = json.loads((out / "metrics.json").read_text())["arms"]
    curves = {
        (r["model"], float(r["drop_ratio"]), r["step"], r["bucket"]): r
        for r in rows_of(out / "curves.csv")
    }
    latex, chart = (out / "table2.tex").read_text(), (out / "figure1-cold.svg").read_text()
    for arm in arms:
        low, high = (100 * end for end in arm["best_for_all"]["cold"]["interval"])
        assert f"{low:z.2f}, {high:z.2f}]" in latex
        for step, figures in arm["curve"].items():
            row = curves[arm["variant"], arm["drop_ratio"], step, "cold"]
            assert [float(row["low"]), float(row["high"])] == figures["cold"]["interval"]
        assert (f"{arm['variant']}, P = {arm['drop_ratio']:g}<" in chart) == (
            arm["variant"] == TAUGHT
        )
    assert "Training step" in chart
    assert sum(line.startswith("───") for line in printed.splitlines()) == 1


@pytest.mark.slow
def test_the_decline_is_the_last_checkpoint_less_the_selected_one(study):
    file, cells = read_study(study[1].with_name("study.toml"))
    totalled = total_runs(EvaluateOptions([study[1] / "runs" / cell.name for cell in cells]))
    for run in totalled.evaluation.runs:
        run.selected_step = 4  # Validation chose the last step of those that learned anything.
    found = study_of(cells, totalled, {}, file).model_dump()

    def decline(run, bucket):
        aucs = {each["step"]: each[bucket]["auc"] for each in run["checkpoints"]}
        return aucs[max(aucs)] - aucs[run["selected_step"]]

    expected = []
    for arm in found["arms"]:
        runs = [run for run in found["runs"] if run["settings"].items() >= arm["settings"].items()]
        cold, heavy = (np.mean([decline(run, b) for run in runs]) for b in ("cold", "heavy"))
        means = [arm["decline"][name]["mean"] for name in ("cold", "heavy", "cold less heavy")]
        assert len(runs) == 2 and means == pytest.approx([cold, heavy, cold - heavy])
        expected.append(cold - heavy)
    assert any(expected)


@pytest.mark.slow
def test_without_validation_the_test_split_does_not_choose_in_its_place(study, tmp_path):
    dataset, out, _ = study
    file, cells = read_study(out.with_name("study.toml"))
    runs = [out / "runs" / cell.name for cell in cells]
    totalled = total_runs(EvaluateOptions(runs, dataset=str(dataset.location)))
    totalled = replace(totalled, models=[replace(m, validation={}) for m in totalled.models])
    findings = study_of(cells, totalled, {}, file)
    assert (findings.chosen, findings.choices, findings.cold_effects) == (None, [], [])
    write_study_report(findings, False, tmp_path)
    assert "No arm is chosen, since" in (tmp_path / "report.html").read_text()


def test_max_heavy_loss_chooses_the_best_for_cold_users_that_heavy_ones_can_bear():
    def arm(*aucs):
        figures = (OverSeeds(mean=auc, spread=None, interval=None, seeds=1) for auc in aucs)
        return dict(zip(["overall", "heavy", "cold"], figures, strict=True))

    arms = {"a": arm(0.70, 0.72, 0.55), "b": arm(0.69, 0.715, 0.58), "c": arm(0.68, 0.69, 0.62)}
    assert [ranked(arms, limit)[0] for limit in (None, 0, 0.01, 0.05)] == ["a", "a", "b", "c"]
