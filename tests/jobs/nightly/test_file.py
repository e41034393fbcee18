"""A night's file, and the commands that it comes to."""

from unittest import mock

import pytest

from bigfair.jobs.nightly.job import Training
from bigfair.jobs.nightly.settings import Launchers, read_settings
from support import bigfair, config_file, refused

DAY = ["--day", "2024-03-09"]
WRITES_A_REPORT = """
while [ $# -gt 0 ]; do
  case "$1 $2" in "--out "*/reports/*) mkdir -p "$2" && touch "$2/report.html";; esac
  shift
done
"""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("keep_night = 3", "there is no key keep_night. Did you mean keep_nights?"),
        ("keep_nights = 0", "keep_nights should be greater than or equal to 1"),
        ("refit = 1", "refit should be a valid boolean"),
        ("launchers.gpu = 'deepspeed'", "no key launchers.gpu. Did you mean gpus?"),
        ("refit: true", "is not TOML"),
        ("[train]\nepoch = 1", "[train] has no option epoch. Did you mean epochs?"),
        ("[train]\nepochs = 1.5", "--epochs"),
        ("[train]\nepochs = [1, 2]", "epochs should be a text or a number"),
        ("[train]\nranker = 'yes'", "ranker should be true or false"),
        ("train = ['--ranker']", "train should be a table"),
        ("production_file = 'production.txt'", "give its path to --take-in"),
        ("[etl]\nuntil = 2024-03-01", "the night sets until itself"),
        ("[etl]\ntest_days = 0", "no day to judge"),
        ("[evaluate]\nmin_cold_auc = 55", "Gates take fractions"),
        ("refit = true\n[evaluate]\nmax_heavy_loss = 0.01", "a refit would ship another"),
    ],
)
def test_a_mistake_is_refused_before_any_step(nights, text, cause):
    message = refused("nightly", nights.file(text), *DAY)
    assert "night.toml" in message and cause in message
    assert not nights.steps() and not nights.store.exists()


def test_a_missing_key_a_wrong_day_and_an_absent_launcher_are_refused(nights):
    assert "Give a UTC day" in refused("nightly", nights.file(), "--day", "03/09/2024")
    assert "Leave out --day" in refused("nightly", nights.file(), "--back", *DAY)
    assert "no earlier model" in refused("nightly", nights.file(), "--back")
    file = nights.file()
    (nights.folder / "one_machine").unlink()
    assert "no such program" in refused("nightly", file, *DAY)
    file.write_text('events = "e"\nnews = "n"')
    assert "where store is" in refused("nightly", file)
    assert not nights.steps() and not nights.store.exists()


def test_each_gate_reaches_evaluate_and_what_it_selects_is_exported(nights):
    nights.with_nights("2024-03-08")
    options = """
        [etl]
        since = 2024-03-01
        column = ["user_id=uid", "time=at"]
        [train]
        popularity = false
        last-days = 5
        [evaluate]
        by = ["device"]
        max_segment_drop = -0.01
        min_front_page_gain = 0
        cold_threshold = 3
    """
    trains = f"cp -r {nights.store}/runs/2024-03-08/. {nights.store}/runs/2024-03-09"
    file = nights.file(options, spark=WRITES_A_REPORT, gpus=trains)
    assert "`promote` exited with 0, but" in bigfair("nightly", file, *DAY, status=1).err
    assert [step.replace(f"{nights.store}/", "") for step in nights.steps()] == [
        "etl events --events=e --news=n --out dataset --since=2024-03-01 --column=user_id=uid "
        "--column=time=at --tokenizer=runs/2024-03-08 --until=2024-03-09 --check",
        "train dataset --out runs/2024-03-09 --ranker --last-days=5 --no-popularity "
        "--init-from=runs/2024-03-08",
        "score runs/2024-03-08 --dataset dataset --front-page --checkpoint=1",
        "score runs/2024-03-09 --dataset dataset --front-page --checkpoint=1",
        "etl prune dataset --keep=14",
        "evaluate runs/2024-03-08 runs/2024-03-09 --dataset dataset --out reports/2024-03-09 "
        "--min-cold-auc=0.55 --max-unfairness=0.005 --max-auc-drop=0.005 "
        "--by=device --max-segment-drop=-0.01 --min-front-page-gain=0 --cold-threshold=3",
        "export runs/2024-03-09 --dataset dataset --out models/2024-03-09 --cold-threshold=3",
        "promote models/2024-03-09 --to production --dataset dataset",
    ]


def test_a_first_night_passes_on_all_but_the_gates_that_compare_two_runs(nights):
    options = """
        etl.position_effect = "1,0.5"
        [evaluate]
        position_effect = "1,0.5"
        max_click_harm = 0.01
        min_cold_auc = 0.6
        max_unfairness = false
        max_auc_drop = 0.01
        max_drop = 0.01
        max_segment_drop = 0.01
    """
    bigfair("nightly", nights.file(options, gpus="exit 0"), *DAY, status=1)
    etl, *_, evaluate = nights.steps()
    assert "--position-effect=1,0.5" in etl
    assert evaluate.endswith("09 --min-cold-auc=0.6 --position-effect=1,0.5 --max-click-harm=0.01")


@pytest.mark.parametrize(
    ("options", "gates"),
    [
        ("min_cold_auc = 0.6", "--min-cold-auc=0.6 --max-unfairness=0.005 --max-auc-drop=0.005"),
        ("max-auc-drop = false\nmax_drop = false", "--min-cold-auc=0.55 --max-unfairness=0.005"),
        ("max_auc_drop = 0", "--min-cold-auc=0.55 --max-unfairness=0.005 --max-auc-drop=0"),
    ],
)
def test_a_default_gate_stays_unless_it_is_turned_off_by_name(nights, options, gates):
    nights.with_nights("2024-03-08")
    bigfair("nightly", nights.file(f"[evaluate]\n{options}", gpus="exit 0"), *DAY, status=1)
    assert nights.steps()[-1].endswith(f"reports/2024-03-09 {gates}")


def test_with_no_train_table_a_ranker_suits_the_machine_and_gets_its_tokens(nights, tmp_path):
    bigfair("nightly", file := nights.file(), *DAY, status=1)
    etl, train = nights.steps()
    assert "--tokenizer=google-bert/bert-base-uncased" in etl
    assert train.endswith("--preset=fast --ranker --last-days=28")

    here = read_settings(file).model_copy(update={"launchers": Launchers()})
    with mock.patch("torch.cuda.is_available", return_value=False):
        training = Training.of(here, None)
    assert training.flags == ["--preset=laptop", "--ranker", "--last-days=28"]
    assert training.new_backbone == "sentence-transformers/all-MiniLM-L6-v2"

    config = config_file(tmp_path / "train.toml", preset="paper", ranker=False, last_days=3)
    bigfair("nightly", nights.file(f'train.config = "{config}"'), *DAY, status=1)
    assert nights.steps()[-1].endswith(f"2024-03-09 --config={config}")


def test_the_first_night_keeps_the_backbone_of_the_starter(nights, backbone, tmp_path):
    (news := tmp_path / "news.csv").write_text("news_id,title\nN1,Pasta\nN2,Storm\n")
    bigfair("export", "--news", news, "--backbone", backbone, "--out", tmp_path / "starter")
    nights.promote(tmp_path / "starter")
    bigfair("nightly", nights.file(), *DAY, status=1)
    etl, train = nights.steps()
    assert f"--tokenizer={backbone}" in etl and f"--backbone={backbone}" in train


def test_a_new_backbone_trains_from_scratch_and_is_judged_against_production(nights):
    nights.with_nights("2024-03-08")
    bigfair("nightly", nights.file('train.backbone = "new"', gpus="exit 0"), *DAY, status=1)
    etl, train, *_, evaluate = (step.replace(f"{nights.store}/", "") for step in nights.steps())
    assert "--tokenizer=new --tokenizer=runs/2024-03-08" in etl
    assert "--backbone=new" in train and "--init-from" not in train
    assert evaluate.startswith("evaluate runs/2024-03-08 runs/2024-03-09")


def test_a_launcher_that_does_not_wait_for_the_gates_ships_nothing(nights):
    outcome = bigfair("nightly", nights.file(gpus="exit 0"), *DAY, status=1)
    assert "`evaluate` exited with 0, but" in outcome.err
    assert nights.steps()[-1].endswith("--min-cold-auc=0.55 --max-unfairness=0.005")


def test_a_model_that_is_withdrawn_during_a_night_leaves_no_heir(nights):
    nights.with_nights("2024-03-07")
    earlier = (record := nights.store / "production/production.json").read_text()
    (nights.folder / "earlier.json").write_text(earlier)
    nights.with_nights("2024-03-08")
    goes_back = f"cp {nights.folder}/earlier.json {record}"
    file = nights.file(spark=WRITES_A_REPORT, gpus=goes_back)
    assert "while this night ran" in bigfair("nightly", file, *DAY, status=3).err
    assert nights.steps()[-1].startswith("export")
