"""What the answer says of simulated models whose faults were planted."""

import re

import numpy as np
import pytest

from bigfair.evaluate.gates import decided, summary_of_checks
from bigfair.evaluate.options import RunGates
from bigfair.evaluate.report import result_of
from bigfair.evaluate.results import Difference, GateResult, Harm, WhatIf
from report_cases import audit, audit_of, scores
from support import bigfair


def regated(evaluation, flags):
    """Judged again, by the flags in a text alone."""
    pairs = re.findall(r"--([a-z-]+) (-?[\d.]*\d)", flags)
    limits = {flag.replace("-", "_"): float(limit) for flag, limit in pairs}
    return decided(evaluation.model_copy(update={"decision": None}), RunGates(**limits))


def headline_of(evaluation):
    return result_of(evaluation).answer.headline


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return audit_of("ship", tmp_path_factory.mktemp("good")).evaluation


@pytest.fixture(scope="module")
def thin(tmp_path_factory):
    return audit_of("thin", tmp_path_factory.mktemp("thin")).evaluation


def test_a_model_that_is_better_for_everyone_ships_with_no_warning(good):
    assert (headline_of(good), good.warnings) == ("Ship new.parquet", [])
    assert f"{100 * good.comparisons[0].cold.difference:.2f} points higher for cold" in good.reason


def test_noise_is_stated_as_neither_gain_nor_loss(thin):
    cold, heavy = thin.comparisons[0].cold, thin.comparisons[0].heavy
    assert (
        cold.interval[0] < 0 < 0.03 < cold.difference and heavy.difference < 0 < heavy.interval[1]
    )
    assert thin.reason.endswith("its AUC is not clearly different overall or for cold readers")
    [warning] = thin.warnings
    assert (
        f"to rule out a loss: it may be {-100 * heavy.interval[0]:.2f} points for heavy" in warning
    )
    held = regated(thin, "--max-auc-drop 0")
    assert held.decision == "hold" and "that difference may be chance" in held.reason
    assert "test on more days" in held.next_steps[0]


@pytest.mark.parametrize(
    ("fault", "baseline", "warning"),
    [
        ({"cold": 0.6, "heavy": 0.6}, {}, "serves all readers worse than production.parquet does"),
        ({"cold": 0, "heavy": 0}, None, "ranks no better than chance"),
        ({"cold": 0}, None, "ranks no better than chance for cold readers"),
        ({"heavy": 0, "cold": 2}, None, "ranks no better than chance for heavy readers"),
        ({"cold": 0.4}, None, "serves cold readers far worse than heavy ones"),
        ({"tv": 0}, None, "ranks no better than chance for device tv"),
        ({"tv": 0.4}, None, "serves device tv far worse than the rest"),
        (
            {},
            {"cold": 0.7, "heavy": 0.7, "tv": 1.8},
            "serves device tv worse than production.parquet does",
        ),
        ({"crowding": 5}, {"cold": 0.5, "heavy": 0.5}, "crowds all readers onto a few articles"),
    ],
)
def test_a_ship_warns_of_a_fault_that_no_gate_stopped(tmp_path, fault, baseline, warning):
    old = None if baseline is None else scores(**baseline, seed=1)
    gate = {"min_cold_auc": 0.1} if old is None else {"max_auc_drop": 1}
    result = audit(tmp_path, scores(**fault), old, by="device", **gate)
    evaluation = result.evaluation
    assert (evaluation.decision, result.answer.headline) == (
        "ship",
        f"Ship new.parquet, but it {warning}",
    )
    assert evaluation.warnings[0].startswith(f"It {warning}: ")
    assert evaluation.warnings[0] in repr(result) and warning in result._repr_html_()
    if "--" in (step := evaluation.next_steps[0]):
        held = regated(evaluation, step)
        assert (held.decision, held.warnings) == ("hold", [])


@pytest.mark.parametrize(("skill", "decision"), [(0.6, "hold"), (1.0, "ship")])
def test_a_floor_alone_ships_no_model_that_is_clearly_worse_than_its_baseline(
    tmp_path, skill, decision
):
    result = audit(tmp_path, scores(cold=skill, heavy=skill), scores(seed=1), min_cold_auc=0.55)
    floor, *others = result.evaluation.gates
    assert (floor.passed, result.decision, bool(others)) == (True, decision, decision == "hold")
    assert ("unless --max-auc-drop sets another" in result.evaluation.reason) == (
        decision == "hold"
    )
    assert regated(result.evaluation, "--min-cold-auc 0.55 --max-auc-drop 0.5").decision == "ship"
    assert regated(result.evaluation, "").decision is None


def test_a_ship_warns_of_a_click_that_does_harm(good):
    harmed = good.model_copy(deep=True)
    loss = Difference(difference=0.068, interval=(0.06, 0.076))
    harm = Harm(clicks=1, fewer_clicks=0, loss=loss)
    curve = [{"clicks": n, "auc": 0.7, "auc_interval": (0.6, 0.8), "loss": loss} for n in (0, 1)]
    harmed.candidate.what_if = WhatIf(step=1, impressions=100, curve=curve, harm=harm)
    shipped = regated(harmed, "--min-cold-auc 0.5")
    assert "with 1 against 0, AUC is 6.80 points lower" in shipped.warnings[0]
    assert regated(harmed, shipped.next_steps[0]).decision == "hold"


def test_with_no_gate_it_says_what_it_found_and_gives_a_gate_that_works(good, tmp_path):
    alone = audit_of("no gate", tmp_path).evaluation
    compared = regated(good, "")
    assert headline_of(alone) == "new.parquet serves cold readers worse than heavy ones"
    assert headline_of(compared) == "new.parquet ranks better than production.parquet"
    assert (alone.decision, compared.decision) == (None, None)
    assert regated(compared, compared.next_steps[0]).decision == "ship"
    assert (
        alone.next_steps[0].replace("today's model as --baseline, and ", "")
        == compared.next_steps[0]
    )


@pytest.mark.parametrize(
    ("flags", "step"),
    [
        ("--min-cold-auc 0.95", "To serve cold readers better"),
        ("--max-auc-drop -0.5", "Find what differs"),
        ("--max-drop -0.5", "Find what differs"),
        ("--max-segment-drop -0.5", "Check that device "),
        ("--max-concentration 0.01", "Show your editors"),
        ("--max-unfairness 0.01", "two checkpoints or more"),
        ("--max-click-harm 0.01", "bigfair score"),
    ],
)
def test_a_hold_says_what_to_do_about_the_gate_that_stopped_it(good, flags, step):
    [told] = regated(good, flags).next_steps
    assert told.startswith("Keep production.parquet. ") and step in told


@pytest.mark.parametrize(
    ("checks", "told"),
    [
        ("FFFFFF", "all 6 checks failed"),
        ("PPF", "1 of 3 checks failed"),
        ("PFFU", "2 of 4 checks failed, and 1 could not be judged"),
        ("UU", "both checks could not be judged"),
        ("PPP", "all 3 checks passed"),
    ],
)
def test_checks_are_counted_by_what_became_of_them(checks, told):
    same = {"gate": "", "limit": 0, "finding": "", "sentence": ""}
    results = [GateResult(**same, value=None if c == "U" else 0, passed=c == "P") for c in checks]
    assert summary_of_checks(results) == told


def test_a_comparison_is_named_by_its_metric(tmp_path):
    worse = scores(cold=0.5, heavy=0.5)
    evaluation = audit(tmp_path, worse, scores(seed=1), metric="mrr", max_drop=1).evaluation
    loss = -100 * evaluation.comparisons[0].metrics["mrr"]["overall"].difference
    assert f"its MRR is {loss:.2f} points lower overall" in evaluation.reason
    assert "--max-drop 0.005" in evaluation.next_steps[0]
    assert all("MRR is" in v.sentence for v in evaluation.verdicts if v.topic.endswith("change"))


def test_a_few_readers_are_not_called_worst_or_at_chance(tmp_path):
    evaluation = audit(tmp_path, scores(users=60, cold=0, tv=0), by="device").evaluation
    said = {finding.topic: finding.sentence for finding in evaluation.verdicts}
    assert said["gap"].startswith("The data cannot tell") and "only 15 readers." in said["gap"]
    assert said["segment device"].startswith("The data cannot tell")
    assert evaluation.warnings == [] and "cold" not in evaluation.reason


def test_a_loss_among_logged_out_visitors_is_warned_of(tmp_path):
    new, old = (
        rows.assign(user_id=rows.user_id.astype("Int64").mask(rows.history_length <= 5))
        for rows in (scores(cold=0.5, heavy=1.2), scores(seed=1))
    )
    [warning] = audit(tmp_path, new, old, max_auc_drop=1).evaluation.warnings
    assert warning.startswith("It serves cold readers worse than production.parquet does")
    assert audit(tmp_path, new, old, min_cold_auc=0.1).decision == "hold"


def test_the_terminal_gives_the_warnings_right_after_the_decision(tmp_path):
    scores(cold=0).to_parquet(tmp_path / "new.parquet")
    told = bigfair("audit", "--scores", tmp_path / "new.parquet", "--min-cold-auc", 0.1).out
    assert [line.split()[0] for line in told.splitlines()[:4]] == [
        "Ship",
        "Why:",
        "Warning:",
        "Next:",
    ]


def test_a_value_far_behind_is_warned_of_though_a_smaller_one_is_lower(tmp_path):
    table = scores(users=8000, cold=0, heavy=0)
    turn = table["user_id"] % 20
    table["device"] = np.select([turn == 0, turn <= 12], ["tablet", "phone"], "desktop")
    skills = table["device"].map({"tablet": 0.33, "phone": 0.4, "desktop": 1.0})
    table["score"] += skills * table["clicked"]
    found = audit(tmp_path, table, by="device", min_cold_auc=0.55).evaluation
    assert min(found.candidate.segments["device"], key=lambda each: each.auc).label == "tablet"
    assert "device phone far worse" in headline_of(found)


def test_an_interval_on_both_sides_of_zero_names_each_side():
    told = str(Difference(difference=-0.0007, interval=(-0.012, 0.0106)))
    assert told == "0.07 points lower (95% interval 1.20 lower to 1.06 higher)"
