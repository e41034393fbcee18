"""Half precision gives what fp32 gives, or is refused."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from bigfair.core.errors import InputError
from bigfair.core.tokenizer import pretrained_file
from bigfair.model.stored import read_weights
from bigfair.recommend.model import Encoders
from bigfair.store.model import ModelFolder
from bigfair.store.run import Run
from bigfair.train.runs import TOLERANCES, LoadedModel, titles_for
from grids import slow
from support import (
    assert_losses_as_stored,
    bigfair,
    generated_backbone,
    logged,
    refused,
    released_command,
    stored_training,
)

CPU = torch.device("cpu")
FLAN = "google/flan-t5-small"
SGD = {"optimizer": "sgd", "lr": 0.02, "clip_norm": 0.0, "dropout": 0.0}


def change_weights(folder, ending, change):
    weights = load_file(folder / "model.safetensors")
    changed = {name: change(w) if name.endswith(ending) else w for name, w in weights.items()}
    save_file(changed, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def wide_t5(tmp_path_factory, backbone):
    """As FLAN-T5's, its states are beyond fp16's range between its layers."""
    folder = tmp_path_factory.mktemp("t5")
    generated_backbone(folder, "t5", backbone / "vocab.txt", d_kv=8, d_ff=24)
    return change_weights(folder, "wo.weight", lambda weight: 6e4 * weight / weight.abs().max())


def distance(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def trained(run):
    return read_weights(run.weights(run.steps()[-1]))


@torch.no_grad()
def vectors_as_scored(run, dtype):
    """Of the first 20 articles, of which the cache holds every other one."""
    titles, model = titles_for(run, run.dataset()), LoadedModel(run, CPU, dtype)
    uses = (np.arange(len(titles)) < 20) & (np.arange(len(titles)) % 2 == 0)
    model.fill_cache(titles, uses.astype(int), 1.0, None)
    packed, places = titles.pack(np.arange(20))
    return model.encode(model.trained(trained(run)), packed, 4_096)[places].float().numpy()


def served_against_scored(run, model):
    bigfair("export", run.location, "--out", model)
    titles = run.dataset().read_news(["title"])["title"].to_pylist()[:20]
    served = Encoders(ModelFolder.open(model)).news(titles, [None] * 20, [None] * 20).numpy()
    return distance(vectors_as_scored(run, torch.float16), served)


@pytest.mark.parametrize(
    "settings",
    [
        {"trainable_layers": 1, "zero_stage": 2},
        slow({"trainable_layers": 0}),
        slow({"trainable_layers": 3, "zero_stage": 3}),
        slow({"trainable_layers": 2, "lora_rank": 2}),
        slow({"trainable_layers": 2, "activation_gb": 1e-6, "micro_batch_tokens": 64}),
    ],
    ids=str,
)
def test_what_a_model_asks_for_stays_in_fp32(planted, wide_t5, tiny_with, tmp_path, settings):
    for precision in ("fp16", "fp32"):
        flags = tiny_with(**SGD, **settings, max_steps=2, eval_every=2, precision=precision)
        bigfair("train", planted, *flags, "--backbone", wide_t5, "--out", tmp_path / precision)
    half, full = (logged(tmp_path / each, "click_loss") for each in ("fp16", "fp32"))
    np.testing.assert_allclose(half, full, rtol=3e-3)
    assert logged(tmp_path / "fp16", "overflows")[-1] == 0
    assert served_against_scored(Run.open(tmp_path / "fp16"), tmp_path / "model") < 0.005


@pytest.mark.parametrize(
    ("ending", "change", "precision", "cause"),
    [
        # A layer norm takes the shift out again, but by then the rest has been rounded away.
        ("position_embeddings.weight", lambda w: w + 30, "fp16", "% off fp32's"),
        ("position_embeddings.weight", lambda w: w + 30, "bf16", "% off fp32's"),
        ("intermediate.dense.weight", lambda w: w * 1e6, "fp16", "not finite"),
    ],
)
def test_a_precision_that_is_off_is_refused_and_leaves_nothing(
    planted, backbone, tiny, tmp_path, ending, change, precision, cause
):
    own = change_weights(shutil.copytree(backbone, tmp_path / "backbone"), ending, change)
    flags = [*tiny, "--backbone", own, "--fields", "title,category", "--precision", precision]
    told = refused("train", planted, *flags, "--out", tmp_path / "run")
    assert cause in told and "--precision fp32" in told
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_scoring_checks_a_precision_that_the_run_never_had(planted, backbone, tiny, tmp_path):
    own = shutil.copytree(backbone, tmp_path / "backbone")
    change_weights(own, "position_embeddings.weight", lambda weight: weight + 30)
    bigfair("train", planted, *tiny, "--backbone", own, "--max-steps", 1, "--out", tmp_path / "run")
    assert "off fp32's" in refused("score", tmp_path / "run", "--precision", "fp16")


@pytest.mark.slow
@pytest.mark.parametrize("layers", [0, 2])
def test_real_flan_t5_in_fp16_is_within_half_a_percent(planted, tiny_with, tmp_path, layers):
    from transformers import T5EncoderModel

    try:
        pretrained_file(FLAN, "model.safetensors")
    except InputError:
        pytest.skip(f"{FLAN} cannot be fetched")
    dataset = shutil.copytree(planted, tmp_path / "dataset")
    bigfair("etl", "tokenize", dataset, "--tokenizer", FLAN)
    flags = tiny_with(trainable_layers=layers, max_steps=2, batch_size=2, precision="fp16", lr=1e-5)
    bigfair("train", dataset, *flags, "--backbone", FLAN, "--out", tmp_path / "run")
    run = Run.open(tmp_path / "run")
    served = served_against_scored(run, tmp_path / "model")
    print(f"With {layers} tuned layers, the export is {served:.3%} off the vectors in fp16.")
    assert served < 0.005
    assert logged(tmp_path / "run", "overflows")[-1] == 0
    if not layers:
        titles, frozen = titles_for(run, run.dataset()), LoadedModel(run, CPU, torch.float16).frozen
        original, first = T5EncoderModel.from_pretrained(FLAN), titles.tokens.take(np.arange(1))
        packed, _ = titles.pack(np.arange(1))
        with torch.no_grad():
            expected = original(torch.from_numpy(first.values).long()[None])[0][0]
            states = distance(frozen(packed)[packed.slots >= 0].float().numpy(), expected.numpy())
        print(f"Its states are {states:.3%} off transformers' in fp32.")
        assert states < 0.005


def test_a_resume_that_fails_the_check_can_follow_the_remedy(tmp_path, monkeypatch):
    monkeypatch.chdir(stored_training(tmp_path))
    resume = released_command("plm-nr", "runs/plm-nr")  # It began with the precision `auto`.
    (tmp_path / "fp16.json").write_text('{"fp16": {"enabled": true}}')
    resume += ["--deepspeed-config", tmp_path / "fp16.json"]  # As a GPU would, it picks fp16.
    monkeypatch.setitem(TOLERANCES, "fp16", 0.0)
    assert "--precision fp32" in refused(*resume)
    assert "finished at step 20" in bigfair(*resume, "--precision", "fp32").out
    assert_losses_as_stored("runs/plm-nr", "plm-nr", 2e-5)
    assert "nothing to do" in bigfair(*resume, "--precision", "fp32").err
    assert "precision: was" in refused(*resume, "--precision", "bf16")
