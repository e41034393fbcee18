import pytest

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
    assert "no cold users" in bigfair(*command, "--min-cold-auc", 0, status=2).err


@pytest.mark.parametrize("limit", [60, "nan"])
def test_a_limit_must_be_a_fraction(tables, limit):
    assert "fractions, not points" in refused("audit", *tables, "--min-cold-auc", limit)


def test_gates_judge_the_last_run_by_its_held_out_figure_and_its_worst_bucket(runs):
    measured = bigfair("evaluate", *runs, "--json").json()
    worst = max(-measured["comparisons"][0][b]["difference"] for b in ("overall", "heavy", "cold"))
    held_out = measured["runs"][1]["held_out"]["unfairness"]
    bigfair("evaluate", *runs, f"--max-auc-drop={worst}", f"--max-unfairness={held_out}")
    tighter = [f"--max-auc-drop={worst - 1e-9}", f"--max-unfairness={held_out - 1e-9}"]
    told = bigfair("evaluate", *runs, *tighter, status=3).err
    assert "AUC from plain" in told
    assert "fair's held-out unfairness" in told
