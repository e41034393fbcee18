"""The production folder decides what a night starts from, what it may ship and what it removes."""

import shutil
import signal

import psutil
import pytest

from bigfair import api
from bigfair.report.page import PAGE
from support import ROOT, bigfair, files_below, finish, refused, start, wait_for

DAYS = [f"2024-03-0{day}" for day in range(1, 7)]
STORED = ROOT / "tests/stored/3"


def go_back(nights):
    bigfair("promote", "--back", "--to", nights.store / "production")


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


def test_after_going_back_twice_both_nights_stay_withdrawn(nights):
    nights.with_nights(*DAYS[:3])
    go_back(nights)
    assert nights.source_of(DAYS[3]) == DAYS[1]
    go_back(nights)
    assert nights.source_of(DAYS[3]) == DAYS[0]
    for day in DAYS[1:3]:
        with pytest.raises(api.GateError, match="was withdrawn"):
            api.nightly(nights.file(), day=day)
    nights.promote(nights.store / "models" / DAYS[2])
    assert "nothing to do" in bigfair("nightly", nights.file(), "--day", DAYS[2]).out
    assert "has replaced its model" in refused("nightly", nights.file(), "--day", DAYS[0])
    assert not nights.steps()


def test_a_model_that_no_night_made_is_followed_by_the_run_that_is_named(nights):
    assert nights.source_of(DAYS[0]) is None
    nights.with_nights(DAYS[0])
    nights.promote(STORED / "model")
    assert nights.source_of(DAYS[1]) == DAYS[0]
    named = f'start_from = "{STORED}/runs/plm-nr"'
    assert nights.source_of(DAYS[1], named) == "plm-nr"
    go_back(nights)
    assert nights.source_of(DAYS[1], named) == DAYS[0]
    shutil.rmtree(nights.store / "runs" / DAYS[0])
    assert "start_from" in refused("nightly", nights.file(), "--day", DAYS[1])


def test_the_night_after_a_failed_check_takes_nothing_in_unchecked(nights):
    bigfair("nightly", nights.file(spark="exit 3"), "--day", DAYS[0], status=3)
    nights.steps()
    for text, flag in (("", "--check"), ("check = false", "--accept-day=all")):
        bigfair("nightly", nights.file(text), "--day", DAYS[1], status=1)
        etl, _ = nights.steps()
        assert etl.endswith(f"--until={DAYS[1]} {flag}")


def test_a_model_that_was_promoted_twice_stays_withdrawn(nights):
    nights.with_nights(*DAYS[:3])
    nights.promote(nights.store / "models" / DAYS[1])
    for day in (DAYS[2], DAYS[0]):
        go_back(nights)
        assert nights.production().model.name == day
    assert "no earlier model" in refused("promote", "--back", "--to", nights.store / "production")


def test_going_back_skips_a_withdrawn_candidate_that_was_once_in_production(nights):
    nights.with_nights(*DAYS[:3])
    model, production = nights.store / "models" / DAYS[1], nights.store / "production"
    bigfair("promote", model, "--to", production, "--share", 0.1)
    go_back(nights)
    go_back(nights)
    assert nights.production().model.name == DAYS[0]


def test_old_nights_go_only_if_asked_and_never_production_or_the_way_back(nights):
    nights.with_nights(*DAYS[:4])
    nights.with_nights(*DAYS[4:], promoted=False)
    runs, models = nights.store / "runs", nights.store / "models"
    shutil.copytree(runs / DAYS[3], runs / f"{DAYS[3]}-refit")
    shutil.copytree(runs / DAYS[0], runs / "mine")
    (runs / "2024-02-01").mkdir()
    (runs / "2024-02-01/run.json").write_text("mine")
    (runs / "2024-02-02").symlink_to(runs / "mine")
    (runs / DAYS[0] / "notes.txt").write_text("mine")
    (models / DAYS[1] / "README.md").write_text("mine")
    before = files_below(nights.store)
    bigfair("nightly", nights.file(), "--day", DAYS[3])
    assert before.items() <= files_below(nights.store).items()

    bigfair("nightly", nights.file("keep_nights = 1"), "--day", DAYS[3])
    assert names_in(models) == [DAYS[1], DAYS[2], DAYS[3], DAYS[5]]
    kept = ["2024-02-01", "2024-02-02", DAYS[0], DAYS[2], DAYS[3], DAYS[5], "mine"]
    assert names_in(runs) == kept
    assert names_in(runs / DAYS[0]) == ["notes.txt"]
    assert names_in(runs / "2024-02-01") == ["run.json"]
    assert names_in(models / DAYS[1]) == ["README.md"]
    assert files_below(runs / "mine") == files_below(runs / DAYS[2])
    go_back(nights)
    assert nights.source_of("2024-03-09") == DAYS[2]
    assert "no earlier model" in refused("promote", "--back", "--to", nights.store / "production")


def test_during_an_experiment_a_night_neither_promotes_nor_removes_an_arm(nights):
    nights.with_nights(*DAYS[:2], promoted=False)
    nights.with_nights(DAYS[2])
    nights.with_nights(*DAYS[3:5], promoted=False)
    runs, models = nights.store / "runs", nights.store / "models"
    bigfair("promote", models / DAYS[0], "--to", nights.store / "production", "--share", 0.1)
    before, report = nights.production(), nights.store / "reports" / DAYS[5]
    steps = {"spark": f"mkdir -p {report}; touch {report / PAGE}", "gpus": "exit 0"}
    night = nights.file("keep_nights = 1", **steps)
    told = bigfair("nightly", night, "--day", DAYS[5], status=3).err
    assert before.experiment.id in told and "not promoted" in told
    assert nights.steps()[-1].startswith("export") and nights.production() == before
    assert names_in(models) == names_in(runs) == [DAYS[0], DAYS[2], DAYS[4]]

    assert "is the candidate" in bigfair("nightly", night, "--day", DAYS[0], status=3).err
    assert not nights.steps()
    assert "goes on" in bigfair("nightly", night, "--back", status=1).err
    go_back(nights)
    assert nights.production().models == before.models
    assert "was withdrawn" in bigfair("nightly", night, "--day", DAYS[0], status=3).err


def test_the_files_of_the_first_release_are_taken_in_once(nights):
    nights.with_nights(DAYS[0])
    nights.with_nights(*DAYS[1:3], promoted=False)  # as going back twice left them
    named, runs = nights.folder / "production.txt", nights.store / "runs"
    withdrawn = named.with_suffix(".txt.withdrawn")
    named.write_text(f"{runs / DAYS[0]}\n")
    withdrawn.write_text(f"{runs / DAYS[1]}\n")
    for day in DAYS[1:3]:
        outcome = bigfair("nightly", nights.file(), "--day", day, "--take-in", named, status=3)
        assert "was withdrawn" in outcome.err
        withdrawn.write_text(f"{runs / DAYS[0]}\n")
    assert nights.source_of(DAYS[4]) == DAYS[0]


def test_a_night_that_the_first_release_held_back_is_taken_in_once_and_stays_checked(nights):
    named, held = (nights.folder / name for name in ("production.txt", "production.txt.held"))
    night = ["nightly", nights.file(), "--day", DAYS[3], "--take-in", named]
    held.write_text("soon\n")
    assert "production.txt.held holds 'soon'" in refused(*night)
    held.write_text(f"{DAYS[2]}\n")  # It was the first night, so no run is in production.
    assert f"accept_day = [{DAYS[1]}]" in bigfair(*night, status=1).err
    assert nights.production().has_taken_in_files
    assert nights.steps()[0].endswith(f"--until={DAYS[3]} --check")
    assert "accept_day" not in bigfair(*night, status=1).err


def test_a_file_that_a_plain_going_back_left_stale_is_not_believed(nights):
    nights.with_nights(DAYS[0])
    nights.with_nights(DAYS[1], promoted=False)
    (named := nights.folder / "production.txt").write_text(f"{nights.store}/runs/{DAYS[1]}\n")
    assert nights.source_of(DAYS[2], "", "--take-in", named) == DAYS[0]
    assert [each.name for each in nights.production().withdrawn] == [DAYS[1]]


def test_a_run_that_the_file_names_by_hand_is_started_from_and_another_file_is_refused(nights):
    named = nights.folder / "production.txt"
    for text in ("", "a list\nof things\n", "a note"):
        named.write_text(text)
        assert "production.txt" in refused("nightly", nights.file(), "--take-in", named)
    named.write_text(f"{STORED}/runs/plm-nr\n")
    assert nights.source_of(DAYS[0], "", "--take-in", named) == "plm-nr"
    assert nights.source_of(DAYS[1]) == "plm-nr"


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_all_below_a_night_ends_with_it_and_a_second_is_refused_meanwhile(nights, ending):
    pid = nights.folder / "pid"
    file = nights.file(gpus=f"sleep 300 & echo $! >{pid}.new; mv {pid}.new {pid}; wait")
    night = start("bigfair", "nightly", file, "--day", DAYS[0])
    wait_for(lambda: pid.exists() or night.poll() is not None)
    rank = psutil.Process(int(pid.read_text()))
    assert "another job" in refused("nightly", file, "--day", DAYS[0])
    night.send_signal(ending)
    if ending == signal.SIGTERM:
        assert "stopped by a signal" in finish(night, status=1).err
    else:
        finish(night, status=-ending)
    wait_for(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE, seconds=60)
    assert [step.split()[0] for step in nights.steps()] == ["etl", "train"]
