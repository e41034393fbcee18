"""A researcher's own remedy in a study, and what the study says and does before it trains."""

import json
import re
import sys
from pathlib import Path

import pytest

from bigfair import api
from bigfair.jobs.study import runner
from bigfair.jobs.study.plan import read_study
from bigfair.model import registry
from bigfair.store import Dataset
from bigfair.store.run import Run
from support import ROOT, bigfair, refused, stored_training

PAGE = (ROOT / "docs/guides/extend.md").read_text().partition("### Try your own remedy")[2]
TINY = "max_steps = 4\neval_every = 2\nembedding_size = 8\nhidden_size = 8\nattention_heads = 2\n"
STUDY = ["study", "rivals.toml", "--dataset", "dataset", "--plugin", "latest.py", "--out", "out"]


@pytest.fixture(autouse=True)
def with_the_documented_files(tmp_path, monkeypatch):
    monkeypatch.chdir(stored_training(tmp_path))
    for kind, name in (("python", "latest.py"), ("toml", "rivals.toml")):
        Path(name).write_text(re.search(f"```{kind}\n(.*?)```", PAGE, re.S)[1])
    append("rivals.toml", f"seeds = [0]\n[settings]\n{TINY}")


def append(file, text):
    Path(file).write_text(Path(file).read_text() + text)


def planned():
    """Each cell's row of the dry run."""
    [table] = api.study(
        "rivals.toml", "out", dataset="dataset", plugin="latest.py", dry_run=True
    ).tables
    return {row[0]: row[1:] for row in table.rows}


def train(out, student="latest"):
    Path("one.toml").write_text(f'model = "nrms"\nstudent = "{student}"\n{TINY}')
    return [
        "train",
        "dataset",
        "--preset",
        "laptop",
        "--config",
        "one.toml",
        "--plugin",
        "latest.py",
        "--out",
        out,
    ]


def test_an_edited_plugins_run_is_not_taken_for_done_and_other_runs_are():
    bigfair(*train(ours := "out/runs/nrms-latest-p0.5-s0"))
    bigfair(*train(theirs := "out/runs/nrms-p0.5-s0", "bigfair"))
    assert Run.open(ours).weights(4).read() != Run.open(theirs).weights(4).read()
    work = {"nrms-p0-s0": "train, score", "nrms-p0.5-s0": "score", "nrms-latest-p0.5-s0": "score"}
    assert {name: row[0] for name, row in planned().items()} == work | {"All": ""}
    append("latest.py", "register_student('latest', lambda seen, chances, _: chances < 0.5)")
    work["nrms-latest-p0.5-s0"] = "train, score"
    assert {name: row[0] for name, row in planned().items()} == work | {"All": ""}
    assert "other code for its student latest" in refused(*train(ours))


def test_a_student_that_fails_at_once_can_be_mended_in_the_same_folder():
    sound = Path("latest.py").read_text()
    append("latest.py", "register_student('latest', lambda seen, *_: seen.sum(1))")
    assert "must return a boolean array" in refused(*train("run"))
    Path("latest.py").write_text(sound)
    assert "finished at step 4" in bigfair(*train("run")).out


@pytest.mark.parametrize("helper", ["near.py", "kit/__init__.py", "kit/deep.py", "kit/deeper.py"])
def test_a_plugins_code_includes_what_it_imports_from_its_folder(helper):
    Path("kit").mkdir()
    for name in ("near.py", "unused.py", "kit/__init__.py", "kit/deeper.py"):
        Path(name).touch()
    Path("kit/deep.py").write_text("from . import deeper\n")
    append("latest.py", "def later():\n    import near\n    from kit.deep import deeper\n")

    def code_after_editing(file):
        append(file, "# edited\n")
        registry.load_plugins([Path("latest.py")])
        return registry.code_of("nrms", "latest", [])

    assert (
        code_after_editing("unused.py")
        == code_after_editing("unused.py")
        != code_after_editing(helper)
    )


def test_the_dry_run_counts_what_a_real_cell_takes_and_names_those_that_cannot_start():
    text = (
        Path("rivals.toml")
        .read_text()
        .replace('["nrms"]', '["nrms", "plm-nr"]\nbackbones = ["bert", "./unilm"]')
    )
    Path("rivals.toml").write_text(text)
    rows = planned()
    assert rows["plm-nr-unilm-p0-s0"] == ["cannot start", "-", "-", "-", "-"]
    assert rows["plm-nr-bert-p0-s0"][:2] == rows["nrms-p0-s0"][:2] == ["train, score", "4"]
    assert rows["All"][1] == "24" and not Path("out").exists()


def test_cells_that_run_together_get_different_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7,9")
    monkeypatch.setattr(runner.torch.cuda, "device_count", lambda: 3)
    registry.load_plugins([Path("latest.py")])
    launcher = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]
    cells = read_study(Path("rivals.toml"))[1]
    spread = runner.Runner(
        Dataset.open("dataset"), Path("out"), launcher, [], runner.visible_gpus()
    )
    assert spread.run(cells, jobs=3) == {}
    logs = sorted(log.read_text().split() for log in Path("out/cells").glob("*.log"))
    assert logs == [["4", "4"], ["7", "7"], ["9", "9"]]


def run_with(script):
    """The script stands for `train` and `score`, and gets their arguments."""
    registry.load_plugins([Path("latest.py")])
    launcher, cells = ["sh", "-c", script, "sh"], read_study(Path("rivals.toml"))[1]
    return runner.Runner(Dataset.open("dataset"), Path("out"), launcher, []).run(cells, jobs=1)


def test_a_failed_cell_is_named_with_its_latest_cause_and_stops_no_other():
    script = 'case "$*" in train*-p0-*) {}; exit 2;; *) echo $1;; esac'
    assert run_with(script.format("echo error: no luck")) == {"nrms-p0-s0": "no luck"}
    assert Path("out/cells/nrms-p0.5-s0.log").read_text().split() == ["train", "score"]
    assert run_with(script.format("true")) == {"nrms-p0-s0": "exit status 2"}


def test_an_error_of_the_study_itself_starts_no_other_cell():
    Path("out/cells/nrms-p0-s0.log").mkdir(parents=True)
    with pytest.raises(IsADirectoryError):
        run_with("echo $1")
    assert [log.name for log in Path("out/cells").glob("*.log")] == ["nrms-p0-s0.log"]


def test_a_signal_stops_the_running_cell_and_starts_no_other():
    with pytest.raises(api.BigfairError, match="Repeat the command"):
        run_with("echo $1; kill $PPID; exec sleep 600")
    assert [log.read_text() for log in Path("out/cells").glob("*.log")] == ["train\n"]


@pytest.mark.parametrize(
    "launcher", [f"{sys.executable} mine.py", "torchrun mine.py", "./deepspeed"]
)
def test_a_studys_file_cannot_name_a_program_of_its_own(launcher):
    Path("rivals.toml").write_text(f'launcher = "{launcher}"')
    assert "give --launcher" in refused(*STUDY)


@pytest.mark.slow
def test_the_documented_student_is_an_arm_beside_bigfair_and_trains_again_once_edited():
    bigfair(*STUDY)
    found = json.loads(Path("out/metrics.json").read_text())
    assert [(each["arm"], each["against"]) for each in found["cold_effects"]] == [
        ("nrms, P = 0.5", "nrms, P = 0"),
        ("nrms (latest), P = 0.5", "nrms, P = 0"),
        ("nrms (latest), P = 0.5", "nrms, P = 0.5"),
    ]
    assert "latest" not in Path("out/bigfair.csv").read_text()
    before = Run.open(run := "out/runs/nrms-latest-p0.5-s0").weights(4).read()
    Path("latest.py").write_text(Path("latest.py").read_text().replace("> dropped", "<= dropped"))
    assert "2 of 3 cells are done already" in bigfair(*STUDY).err
    [kept] = Path("out/runs").glob("*.until-*")
    assert Run.open(kept).weights(4).read() == before != Run.open(run).weights(4).read()
