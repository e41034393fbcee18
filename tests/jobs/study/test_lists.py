"""Settings that a study's file gives as lists."""

import pytest

from bigfair.core.errors import InputError
from bigfair.jobs.study.plan import read_study
from support import ROOT, refused

ONE_ARM = 'models = ["nrms"]\ndrop_ratios = [0]\nseeds = [0]\n'


@pytest.fixture
def cells_of(tmp_path):
    def read(text):
        (tmp_path / "study.toml").write_text(text)
        return {cell.name: cell.settings for cell in read_study(tmp_path / "study.toml")[1]}

    return read


def test_lists_for_all_grids_and_for_one_are_crossed(cells_of):
    cells = cells_of(
        f"{ONE_ARM}[settings]\nlr = [1e-5, 0.01]\n[[grid]]\n"
        '[[grid]]\nlabel = "b"\nsettings.batch-size = [8, 16]\n'
        '[[grid]]\nlabel = "c"\nsettings.lr = 0.5\n'
    )
    assert {name: (each.lr, each.batch_size) for name, each in cells.items()} == {
        "nrms-lr-1e-05-p0-s0": (1e-5, 32),
        "nrms-lr-0.01-p0-s0": (0.01, 32),
        "nrms-b-batch_size-8-lr-1e-05-p0-s0": (1e-5, 8),
        "nrms-b-batch_size-8-lr-0.01-p0-s0": (0.01, 8),
        "nrms-b-batch_size-16-lr-1e-05-p0-s0": (1e-5, 16),
        "nrms-b-batch_size-16-lr-0.01-p0-s0": (0.01, 16),
        "nrms-c-p0-s0": (0.5, 32),
    }


@pytest.mark.parametrize(
    ("line", "name", "values"),
    [
        ('fields = ["title", "category"]', "fields", [["title", "category"]]),
        ('fields = [["title"], "category,title"]', "fields", [["title"], ["title", "category"]]),
        ("context = []", "context", [[]]),
        ('ranker = true\ncontext = ["a", "b"]', "context", [["a", "b"]]),
        ('ranker = true\ncontext = [[], ["a", "b"]]', "context", [[], ["a", "b"]]),
        ("popularity = [false, true]", "popularity", [False, True]),
        ('preset = ["paper", "laptop"]', "hidden_size", [400, 100]),
        ("clip_norm = [3, 3.0, 3]", "clip_norm", [3]),
    ],
)
def test_each_kind_of_setting_tells_one_value_from_several(cells_of, line, name, values):
    cells = cells_of(f"{ONE_ARM}[settings]\n{line}")
    assert [getattr(each, name) for each in cells.values()] == values


def test_a_loss_terms_weight_takes_a_list(cells_of, monkeypatch):
    monkeypatch.setattr("bigfair.train.presets.registered", lambda kind, name: None)
    for line in ("loss_terms = {a = 1, b = [2, 3]}", "loss_terms = [{a=1, b=2}, {a=1, b=3}]"):
        cells = cells_of(f"{ONE_ARM}[settings]\n{line}")
        assert [each.loss_terms for each in cells.values()] == [{"a": 1, "b": 2}, {"a": 1, "b": 3}]


def test_a_model_is_not_repeated_for_a_setting_that_it_has_no_use_for(cells_of):
    text = ONE_ARM.replace('"nrms"', '"nrms", "plm-nr"') + "[settings]\nhidden_size = [8, 16]"
    assert list(cells_of(text)) == [
        "nrms-hidden_size-8-p0-s0",
        "nrms-hidden_size-16-p0-s0",
        "plm-nr-bert-base-uncased-p0-s0",
    ]


def test_widening_a_list_or_moving_its_line_keeps_the_runs_folders(cells_of):
    before = cells_of(f"{ONE_ARM}[settings]\nlr = [0.1]\nepochs = [1, 2]")
    after = cells_of(f"{ONE_ARM}[settings]\nepochs = [3, 2, 1]\nlr = [0.2, 1e-1]")
    assert {name: after[name] for name in before} == before


def test_a_file_without_lists_keeps_the_folders_of_earlier_releases():
    names = {cell.name for cell in read_study(ROOT / "study/remedies.toml")[1]}
    assert {
        "plm-nr-all-minilm-l6-v2-p0.5-s2",
        "plm-nr-all-minilm-l6-v2-popularity-p0.5-s0",
    } < names


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("[settings]\nlr = []", "lr is an empty list"),
        ("[settings]\nlr = [0.1, -1]", "lr should be greater than 0, but is -1"),
        ("[settings]\nlr = [[0.1]]", "lr should be a valid number"),
        ("[settings]\nepoch = [1, 2]", "Did you mean epochs"),
        ("[settings]\nlora_rank = [4, -4]", "lora_rank should be greater"),
        ('[settings]\nfields = [["title"], ["titel"]]', "fields should be title"),
        ('preset = ["paper", "lapto"]', "no preset 'lapto'"),
        ("epochs = [1, 2]", r"go under \[settings\]"),
        (f'[settings]\nglove = ["{"x" * 300}"]', "too long a name"),
        (
            "[settings]\n"
            + "".join(
                f"{n} = {list(range(1, 1001))}\n" for n in ("epochs", "max_steps", "patience")
            ),
            "a grid of 1,000,000,000 cells, which is more than the limit of 2,000",
        ),
    ],
)
def test_a_bad_list_is_refused_with_its_file(cells_of, lines, cause):
    with pytest.raises(InputError, match=f"study.toml.*{cause}"):
        cells_of(ONE_ARM + lines)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "lines", "cause"),
    [
        ("nrms", 'glove = ["./gone.txt"]', "glove = ./gone.txt"),
        ("nrms", "refit = [false, true]", "refit = true: --refit needs"),
        ("nrms", 'ranker = true\ncontext = [[], ["contry"]]', "no such segment"),
        ("nrms", 'fields = [["title"], ["title", "abstract"]]', "has an abstract"),
        ("plm-nr", "trainable_layers = [1, 3]", "has 2 layers"),
    ],
)
def test_a_value_that_does_not_suit_is_refused_before_any_work(
    tmp_path, planted, backbone, model, lines, cause
):
    text = f'models = ["{model}"]\nbackbones = ["{backbone}"]\n[settings]\n{lines}'
    (file := tmp_path / "study.toml").write_text(text)
    assert cause in refused("study", file, "--dataset", planted, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
