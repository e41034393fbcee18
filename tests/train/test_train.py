import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bigfair.core.errors import InputError
from bigfair.model.backbones.transformer import TransformerShape
from bigfair.model.network import Architecture
from bigfair.model.registry import build_network
from bigfair.store import Dataset
from bigfair.store.run import Run, default_step
from bigfair.train.loop import Schedule
from bigfair.train.presets import resolve_settings
from bigfair.train.runs import titles_for
from bigfair.train.settings import TrainSettings
from padded import PaddedRecommender, padded_titles
from support import bigfair, config_file, losses_of, refused, stored_training


def test_the_default_is_the_papers_table_3():
    settings = resolve_settings(None, None, {})
    assert (settings.lr, settings.batch_size, settings.epochs) == (3e-6, 32, 2)
    assert (settings.dropout, settings.drop_ratio, settings.attention_heads) == (0.2, 0.5, 16)
    assert (settings.optimizer, settings.trainable_layers) == ("adam", None)
    sizes = {"vocabulary": 30_522, "positions": 512, "size": 768, "inner_size": 3072}
    bert = TransformerShape(**sizes, heads=12, layers=12, activation="gelu", epsilon=1e-12)
    with torch.device("meta"):
        architecture = Architecture(
            model=settings.model,
            backbone=bert,
            trainable_layers=12,
            attention_heads=settings.attention_heads,
            projection_size=settings.projection_size,
        )
        network = build_network(architecture, 0.2)
    assert round(sum(parameter.numel() for parameter in network.parameters()) / 1e6) == 111


@pytest.mark.parametrize(
    ("samples", "batch_size", "lr"),
    [(3_400_000, 1_024, 2e-5), (153_600, 1_024, 2e-5), (19_200, 128, 1e-5), (9, 32, 6.3e-6)],
)
def test_fast_keeps_150_steps_an_epoch_unless_it_is_given_a_batch(samples, batch_size, lr):
    fitted = resolve_settings("fast", None, {}).fitted_to(samples)
    assert (fitted.batch_size, fitted.lr) == (batch_size, pytest.approx(lr, rel=1e-3))
    given = resolve_settings("fast", None, {"batch_size": 128}).fitted_to(samples)
    assert (given.batch_size, given.lr) == (128, pytest.approx(1e-5))


def test_fast_trains_a_small_log_with_a_small_batch(tmp_path, monkeypatch):
    monkeypatch.chdir(stored_training(tmp_path))
    flags = ["--preset", "fast", "--backbone", "bert", "--max-steps", 1]
    train = ["train", "dataset", *flags, "--out", "run"]
    told = bigfair(*train).err
    assert "too few for batches of 1,024" in told and "1 steps of 32 on" in told
    assert Run.open("run").record.settings["batch_size"] == 32
    assert "ended already" in bigfair(*train).err
    assert "lr: was" in refused(*train, "--lr", 1e-4)


def test_flags_override_the_file_which_overrides_the_preset(tmp_path):
    file = tmp_path / "settings.toml"
    file.write_bytes(b"\xef\xbb\xbfpreset = 'laptop'\r\nLR = 1\r\nbatch-size = 4\r\n")
    settings = resolve_settings(None, file, {"batch_size": 2, "seed": None})
    assert (settings.trainable_layers, settings.lr, settings.batch_size) == (0, 1, 2)


@pytest.mark.parametrize("weight", ["nan", "inf"])
def test_a_loss_terms_weight_must_be_finite(tmp_path, weight):
    (tmp_path / "settings.toml").write_text(f"loss_terms = {{ own = {weight} }}")
    with pytest.raises(InputError, match="loss_terms should be finite"):
        resolve_settings(None, tmp_path / "settings.toml", {})


@pytest.mark.parametrize(
    ("steps_per_epoch", "expected"),
    [
        (100, [20, 40, 60, 80, 100]),
        (12, [3, 6, 9, 12]),
        (160_000, [*range(30_000, 160_000, 30_000), 160_000]),
    ],
)
def test_validation_comes_five_times_an_epoch_and_at_the_end(steps_per_epoch, expected):
    schedule = Schedule.of(TrainSettings(epochs=1), steps_per_epoch)
    assert [s for s in range(schedule.steps + 1) if schedule.validates_at(s)] == expected


def test_a_run_keeps_its_checkpoints_and_its_record(runs, dataset):
    run = Run.open(runs[1])
    assert (run.steps(), run.record.status) == ([10, 20, 30], "finished")
    assert run.record.dataset.identity == Dataset.open(dataset).identity("train", "valid", "test")
    assert run.record.versions["torch"].split("+")[0] == torch.__version__.split("+")[0]
    first, last = (load_file(run.weights(step).path) for step in (10, 30))
    assert all(not torch.equal(first[name], last[name]) for name in first)

    events = EventAccumulator(str(runs[1] / "tensorboard")).Reload()
    logged = [record["cold_auc"] for record in losses_of(runs[1]) if "cold_auc" in record]
    assert [event.value for event in events.Scalars("cold_auc")] == pytest.approx(logged)
    wanted = {"click_loss", "distillation_loss", "loss_scale", "samples_per_second", "heavy_auc"}
    assert wanted | {"data_wait_seconds"} <= set(events.Tags()["scalars"])


def test_drop_ratio_0_turns_bigfair_off(runs):
    plain, fair = (
        [r["distillation_loss"] for r in losses_of(run) if "click_loss" in r] for run in runs
    )
    assert max(plain) == 0 < min(fair)


def test_stored_scores_equal_the_padded_oracles(dataset, backbone, tiny, tmp_path):
    flags = ["--max-steps", 2, "--trainable-layers", 0]
    bigfair("train", dataset, "--out", tmp_path / "run", *tiny, *flags)
    bigfair("score", tmp_path / "run")
    run, opened = Run.open(tmp_path / "run"), Dataset.open(dataset)
    oracle = PaddedRecommender(str(backbone), heads=2, dropout=0.0).requires_grad_(False)
    renames = {"news.attention.": "", "news.": "title_", "user.p": "user_p", "user.": ""}
    for name, weight in load_file(run.weights(2).path).items():
        ours = next(prefix for prefix in renames if name.startswith(prefix))
        oracle.get_parameter(name.replace(ours, renames[ours], 1)).copy_(weight)
    titles = titles_for(run, opened)
    vectors = oracle.news(*padded_titles(titles.tokens, 0))

    scored = run.scores(opened.identity("test"), 2).read().to_pylist()
    impressions = {
        row["impression_id"]: row for row in opened.impressions("test").to_table().to_pylist()
    }
    assert sorted(row["impression_id"] for row in scored) == sorted(impressions)
    for row in scored:
        history, candidates = (
            impressions[row["impression_id"]][k] for k in ("history", "candidates")
        )
        seen = torch.full((1, max(len(history), 1)), bool(history))
        expected = oracle.scores(vectors[history or [0]][None], seen, vectors[candidates][None])[0]
        np.testing.assert_allclose(row["scores"], expected, rtol=1e-4, atol=1e-5)


def test_training_stops_when_validation_stalls(dataset, tiny, tmp_path):
    flags = ["--lr", 1e-30, "--eval-every", 1, "--patience", 2]
    bigfair("train", dataset, "--out", tmp_path / "run", *tiny, *flags)
    run = Run.open(tmp_path / "run")
    assert (run.record.status, run.steps(), default_step(run)) == ("stopped early", [1, 2, 3], 1)


def test_training_never_reads_the_test_split(dataset, tiny, tmp_path):
    copy = Dataset.open(shutil.copytree(dataset, tmp_path / "dataset"))
    for part in copy.parts("test"):
        (copy.location / part.impressions.path).remove()
    bigfair("train", tmp_path / "dataset", "--out", tmp_path / "run", *tiny, "--max-steps", 1)
    assert "missing or damaged" in refused("score", tmp_path / "run")


def test_a_finished_run_is_kept_and_other_settings_are_refused(runs, dataset, tiny):
    command = ["train", dataset, "--out", runs[1], *tiny, "--max-steps", 30, "--eval-every", 10]
    before = (runs[1] / "metrics.jsonl").read_bytes()
    assert "nothing to do" in bigfair(*command).err
    assert "lr: was 0.001, now 0.5" in refused(*command, "--lr", 0.5)
    assert (runs[1] / "metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "file", "cause"),
    [
        ([], {"drop_ration": 0.5}, "no setting drop_ration. Did you mean drop_ratio?"),
        ([], {"epochs": "two"}, "epochs should be a valid integer, but is 'two'"),
        (["--drop-ratio", 1], {}, "--drop-ratio should be less than 1"),
        (["--lr", "nan"], {}, "--lr should be a finite number"),
        (["--preset", "labtop"], {}, "no preset 'labtop'"),
        (["--precision", "fp8"], {}, "--precision should be 'auto'"),
        (["--trainable-layers", 3], {}, "has 2 layers"),
        ([], {"attention_heads": 5}, "does not divide"),
        (["--backbone", "./no/model"], {}, "no such folder"),
    ],
)
def test_a_wrong_setting_is_named_and_nothing_is_written(
    dataset, backbone, tmp_path, flags, file, cause
):
    config = config_file(tmp_path / "settings.toml", **file)
    command = [
        "train",
        dataset,
        "--out",
        tmp_path / "run",
        "--config",
        config,
        "--backbone",
        backbone,
    ]
    assert cause in refused(*command, *flags)
    assert not (tmp_path / "run").exists()


def test_a_backbone_needs_its_own_token_table(dataset, backbone, tiny, tmp_path):
    other = shutil.copytree(backbone, tmp_path / "other")
    words = (other / "vocab.txt").read_text().split("\n")
    (other / "vocab.txt").write_text("\n".join(words[:5] + words[:4:-1]))
    copy = shutil.copytree(dataset, tmp_path / "dataset")
    command = [
        "train",
        copy,
        "--out",
        tmp_path / "run",
        *tiny,
        "--backbone",
        other,
        "--max-steps",
        1,
    ]
    assert f"bigfair etl tokenize {copy} --tokenizer {other}" in refused(*command)
    assert not (tmp_path / "run").exists()
    bigfair("etl", "tokenize", copy, "--tokenizer", other)
    bigfair(*command)


def test_a_folder_of_other_files_is_not_written_into(dataset, tiny, tmp_path):
    (tmp_path / "states").mkdir()
    assert "holds other files" in refused("train", dataset, "--out", tmp_path, *tiny)
