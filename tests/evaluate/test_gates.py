from dataclasses import fields

import numpy as np
import pandas as pd
import pytest

from bigfair import api
from bigfair.core.errors import BigfairError
from bigfair.evaluate import plan
from bigfair.evaluate.gates import check_gates
from bigfair.evaluate.options import RunGates
from support import bigfair, refused, scores_table


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Two checkpoints. The second is better overall, and far worse for cold users."""
    folder = tmp_path_factory.mktemp("checkpoints")
    for name, skills in (("1.csv", (1.5, 0.5)), ("2.csv", (0.5, 2.0))):
        scores_table(400, *skills).to_csv(folder / name)
    return ["--scores", folder / "1.csv", "--scores", folder / "2.csv"]


@pytest.mark.parametrize(
    ("flags", "status", "told"),
    [
        (["--max-unfairness", 0.5, "--min-cold-auc", 0.55], 0, ""),
        (["--max-unfairness", 0.01], 3, "--max-unfairness 0.01 failed"),
        (["--min-cold-auc", 0.75], 3, "--min-cold-auc 0.75 failed"),
    ],
)
def test_a_gate_sets_the_exit_status_and_the_report_is_written_anyway(
    tables, tmp_path, flags, status, told
):
    outcome = bigfair("audit", *tables, *flags, "--json", "--out", tmp_path, status=status)
    assert told in outcome.err
    assert all(gate["passed"] for gate in outcome.json()["gates"]) == (status == 0)
    assert told in (tmp_path / "report.html").read_text()


def test_a_gate_with_nothing_to_measure_never_passes(tables, runs, tmp_path):
    assert "one checkpoint" in bigfair("audit", *tables[:2], "--max-unfairness", 1, status=2).err
    assert "no baseline" in bigfair("evaluate", runs[0], "--max-auc-drop", 1, status=2).err
    scores_table(50).assign(history_length=9).to_csv(tmp_path / "heavy.csv")
    command = ["audit", "--scores", tmp_path / "heavy.csv", "--out", tmp_path / "report"]
    assert "no cold readers" in bigfair(*command, "--min-cold-auc", 0, status=2).err


@pytest.mark.parametrize(
    ("limit", "cause"), [(60, "fractions, not points"), ("nan", "should be a finite number")]
)
def test_a_limit_must_be_a_fraction(tables, limit, cause):
    assert cause in refused("audit", *tables, "--min-cold-auc", limit)


def test_gates_judge_the_last_run_by_its_held_out_figure_and_its_worst_bucket(runs):
    runs = [*runs, "--cold-threshold", 15]  # A gate needs 30 cold readers.
    measured = bigfair("evaluate", *runs, "--json").json()
    worst = max(-measured["comparisons"][0][b]["difference"] for b in ("overall", "heavy", "cold"))
    held_out = measured["runs"][1]["held_out"]["unfairness"]
    bigfair("evaluate", *runs, f"--max-auc-drop={worst}", f"--max-unfairness={held_out}")
    tighter = [f"--max-auc-drop={worst - 1e-9}", f"--max-unfairness={held_out - 1e-9}"]
    told = bigfair("evaluate", *runs, *tighter, status=3).err
    assert "than plain's" in told
    assert "fair's held-out unfairness" in told


def test_a_gate_names_the_file_whose_figure_it_gives(tables):
    best_first = [*tables[2:], *tables[:2]]
    [alone] = bigfair("audit", *tables[2:], "--json").json()["runs"]
    auc = alone["checkpoints"][0]["cold"]["auc"]
    told = bigfair("audit", *best_first, "--min-cold-auc", 0.99, status=3).err
    assert f"2.csv's cold AUC is {100 * auc:.2f}, and must be at least 99.00 " in told


@pytest.mark.parametrize(
    ("flags", "status", "decision", "first_line"),
    [
        ([], 0, None, "2.csv serves cold readers far worse than heavy ones\nNo decision: no gate"),
        (
            ["--min-cold-auc", 0.5],
            0,
            "ship",
            "Ship 2.csv, but it serves cold readers far worse than heavy ones\nWhy: it passes",
        ),
        (["--min-cold-auc", 0.9], 3, "hold", "Hold 2.csv\nWhy: 2.csv's cold AUC is"),
        (["--max-auc-drop", 0.1], 2, "hold", "Hold 2.csv\nWhy: --max-auc-drop cannot be judged"),
        (["--max-concentration", 0.5], 2, "hold", "Hold 2.csv\nWhy: --max-concentration cannot be"),
        (["--max-segment-drop", 0.5], 2, "hold", "Hold 2.csv\nWhy: --max-segment-drop cannot be"),
    ],
)
def test_the_first_lines_say_ship_or_hold_and_why(tables, flags, status, decision, first_line):
    assert bigfair("audit", *tables, *flags, status=status).out.startswith(first_line)
    assert bigfair("audit", *tables, *flags, "--json", status=status).json()["decision"] == decision


def audited(table, baseline=None, **options):
    try:
        return api.audit(scores=table, baseline=baseline, **options).to_dict()
    except BigfairError as error:
        return error.result.to_dict()


def with_countries(sizes):
    """Country 0 has the first size, in users."""
    table = scores_table(sum(sizes))
    countries = np.repeat(np.arange(len(sizes)), sizes)
    return table.assign(country=countries[table.user_id.rank(method="dense").astype(int) - 1])


def reversed_for(table, harmed):
    return table.assign(score=table.score.where(~harmed, -table.score))


def test_a_small_country_among_forty_is_judged_by_its_name():
    table = with_countries([40, *[50] * 39])
    [gate] = audited(
        reversed_for(table, table.country == 0), table, by="country", max_segment_drop=0.1
    )["gates"]
    assert not gate["passed"]
    assert "for country 0, its worst" in gate["finding"]


def test_values_too_small_to_judge_alone_are_judged_together():
    table = with_countries([200, 20, 20, 20])
    [gate] = audited(
        reversed_for(table, table.country > 0), table, by="country", max_segment_drop=0.1
    )["gates"]
    assert not gate["passed"]
    assert "the small values of country together" in gate["finding"]


def test_frequent_values_past_the_limit_are_not_shipped_in_a_pool(monkeypatch):
    monkeypatch.setattr(plan, "MOST_VALUES", 3)
    table = with_countries([50] * 6)
    [gate] = audited(table, table, by="country", max_segment_drop=0.1)["gates"]
    assert (gate["passed"], gate["value"]) == (False, None)
    assert "3 frequent values past the limit" in gate["finding"]


@pytest.mark.parametrize(("filled", "cause"), [(0, "is empty"), (5, "no value of country has 30")])
def test_a_column_that_is_empty_or_nearly_so_passes_no_gate(filled, cause):
    table = scores_table(200)
    table["country"] = np.where(table.user_id < filled, "se", "")
    [gate] = audited(table, table, by="country", max_segment_drop=0.1)["gates"]
    assert not gate["passed"]
    assert cause in gate["finding"]


@pytest.mark.parametrize("gate", ["min_cold_auc", "max_auc_drop", "max_drop", "max_unfairness"])
@pytest.mark.parametrize(("cold_users", "decision"), [(1, "hold"), (29, "hold"), (30, "ship")])
def test_no_gate_passes_on_a_few_cold_readers(gate, cold_users, decision):
    table = scores_table(100)
    table["history_length"] = np.where(table.user_id < cold_users, 0, 20)
    assert audited([table, table], table, **{gate: 0.1})["decision"] == decision


def test_a_young_site_with_few_heavy_readers_can_ship():
    table = scores_table(100)
    table["history_length"] = np.where(table.user_id < 10, 20, 0)
    assert audited(table, table, max_auc_drop=0.1)["decision"] == "ship"


def test_comparisons_and_gates_go_by_the_metric_that_is_named():
    """The click is ninth of ten or first, against always fourth: AUC falls, and MRR rises."""
    rank = np.tile(np.arange(1, 11), 400)
    impression = np.repeat(np.arange(400), 10)
    shown = {
        "impression_id": impression,
        "user_id": impression,
        "news_id": rank,
        "clicked": rank == 1,
    }
    table = pd.DataFrame(shown).assign(history_length=impression // 2 % 12, site="a")
    steady = table.assign(score=-np.where(rank == 1, 4.5, rank))
    bold = table.assign(score=-np.where(rank == 1, np.where(impression % 2, 0.5, 9.5), rank))
    gates = {"max_drop": 0, "max_segment_drop": 0, "by": "site"}
    by_auc, by_mrr = audited(bold, steady, **gates), audited(bold, steady, metric="MRR", **gates)
    assert (by_auc["decision"], by_mrr["decision"]) == ("hold", "ship")
    [comparison] = by_mrr["comparisons"]
    assert comparison["overall"]["difference"] == pytest.approx((1 + 1 / 9) / 2 - 1 / 4)
    assert comparison["metrics"]["auc"]["overall"]["difference"] == pytest.approx(5 / 9 - 6 / 9)
    assert audited(bold, steady, metric="mrr", max_auc_drop=0)["decision"] == "hold"


def test_a_run_can_be_the_baseline(runs):
    as_first = bigfair("evaluate", *runs, "--json").json()
    assert bigfair("evaluate", runs[1], "--baseline", runs[0], "--json").json() == as_first
    dataset = as_first["data"]
    assert "is a dataset, which holds no scores" in refused(
        "evaluate", runs[1], "--baseline", dataset
    )


@pytest.mark.slow
def test_an_audit_takes_a_run_as_its_baseline(runs, tmp_path):
    expected = bigfair("evaluate", *runs, "--json").json()
    bigfair("predict", runs[1], "--out", scores := tmp_path / "scores.parquet")
    for inputs in (["--scores", scores], [expected["data"], scores]):
        [comparison] = bigfair("audit", *inputs, "--baseline", runs[0], "--json").json()[
            "comparisons"
        ]
        assert comparison["baseline"] == "plain"
        assert comparison["overall"] == expected["comparisons"][0]["overall"]


def test_every_gate_that_is_declared_is_checked():
    evaluation = api.audit(scores=scores_table(100, 1.0, 1.0)).evaluation
    names = [each.name for each in fields(RunGates)]
    checks = check_gates(RunGates(**dict.fromkeys(names, 0.5)), evaluation)
    assert {check.gate for check in checks} == {"--" + name.replace("_", "-") for name in names}


def test_segments_may_come_from_a_generator():
    table = scores_table(100, 1.0, 1.0).assign(device="tv")
    result = api.audit(scores=table, by=(name for name in ["device"]))
    assert list(result.to_dict()["runs"][0]["segments"]) == ["device"]
