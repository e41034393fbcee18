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
        ([], 0, None, "No decision on 2.csv: no gate was set, and its AUC is"),
        (["--min-cold-auc", 0.5], 0, "ship", "Ship 2.csv: it passes its gate"),
        (["--min-cold-auc", 0.9], 3, "hold", "Hold 2.csv: 2.csv's cold AUC is"),
        (["--max-auc-drop", 0.1], 2, "hold", "Hold 2.csv: --max-auc-drop cannot be judged"),
        (["--max-concentration", 0.5], 2, "hold", "Hold 2.csv: --max-concentration cannot be"),
        (["--max-segment-drop", 0.5], 2, "hold", "Hold 2.csv: --max-segment-drop cannot be"),
    ],
)
def test_the_first_line_says_ship_or_hold_and_why(tables, flags, status, decision, first_line):
    assert bigfair("audit", *tables, *flags, status=status).out.startswith(first_line)
    assert bigfair("audit", *tables, *flags, "--json", status=status).json()["decision"] == decision
