"""A generated checkpoint in UniLMv2's layout, against a plain reading of that layout."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from bigfair.core.errors import InputError
from bigfair.core.ragged import Ragged
from bigfair.model.backbones.loading import load_backbone
from bigfair.model.titles import pack
from support import bigfair

BIAS = "bert.encoder.rel_pos_bias.weight"


@pytest.fixture(scope="module")
def weights(backbone):
    torch.manual_seed(0)
    shapes = {
        f"bert.{key}": value.shape
        for key, value in load_file(backbone / "model.safetensors").items()
    }
    shapes = {key: shape for key, shape in shapes.items() if ".self." not in key}
    for layer in range(2):
        prefix = f"bert.encoder.layer.{layer}.attention.self"
        shapes |= {
            f"{prefix}.qkv_linear.weight": (96, 32),
            f"{prefix}.q_bias": (1, 1, 32),
            f"{prefix}.v_bias": (1, 1, 32),
        }
    shapes |= {BIAS: (2, 32), "cls.predictions.bias": (7,)}
    return {key: torch.randn(shape) * (1 if key == BIAS else 0.3) for key, shape in shapes.items()}


def checkpoint(folder, backbone, weights):
    config = json.loads((backbone / "config.json").read_text()) | {
        "rel_pos_bins": 32,
        "max_rel_pos": 128,
    }
    del config["model_type"]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(backbone / "vocab.txt", folder)
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def bucket(offset):
    distance = abs(offset)
    if distance >= 8:
        distance = min(15, 8 + int(math.log2(distance / 8) / math.log2(128 / 8) * 8))
    return distance + 16 * (offset > 0)


def plain_unilm(weights, ids):
    def of(name):
        return weights[f"bert.{name}"]

    def dense(name, states):
        return states @ of(f"{name}.weight").T + of(f"{name}.bias")

    def norm(name, states):
        return F.layer_norm(
            states, [32], of(f"{name}.LayerNorm.weight"), of(f"{name}.LayerNorm.bias"), 1e-12
        )

    places = range(len(ids))
    states = (
        of("embeddings.word_embeddings.weight")[ids]
        + of("embeddings.token_type_embeddings.weight")[0]
    )
    states = norm("embeddings", states + of("embeddings.position_embeddings.weight")[: len(ids)])
    bias = weights[BIAS][:, torch.tensor([[bucket(j - i) for j in places] for i in places])]
    for layer in (f"encoder.layer.{number}" for number in range(2)):
        query, key, value = (states @ of(f"{layer}.attention.self.qkv_linear.weight").T).chunk(3, 1)
        query = query + of(f"{layer}.attention.self.q_bias")[0]
        value = value + of(f"{layer}.attention.self.v_bias")[0]
        heads = zip(query.chunk(2, 1), key.chunk(2, 1), value.chunk(2, 1), bias, strict=True)
        mixed = torch.cat([(q @ k.T / 4 + b).softmax(1) @ v for q, k, v, b in heads], 1)
        states = norm(
            f"{layer}.attention.output", states + dense(f"{layer}.attention.output.dense", mixed)
        )
        inner = F.gelu(dense(f"{layer}.intermediate.dense", states))
        states = norm(f"{layer}.output", states + dense(f"{layer}.output.dense", inner))
    return states


def test_packed_states_and_the_biass_gradient_equal_a_plain_implementations(
    backbone, weights, tmp_path
):
    ours = load_backbone(checkpoint(tmp_path / "unilm", backbone, weights)).whole().requires_grad_()
    plain = weights | {BIAS: weights[BIAS].clone().requires_grad_()}
    lengths = np.array([30, 3, 12, 17, 9])
    titles = Ragged(np.random.default_rng(0).integers(5, 100, lengths.sum()), lengths)
    packed, places = pack(titles, np.arange(5))
    states, loss = ours(packed), 0
    for title, place in enumerate(places.tolist()):
        row, slot = divmod(place, packed.news.shape[1])
        found = states[row, packed.slots[row] == slot]
        expected = plain_unilm(plain, torch.tensor(titles.values[titles.rows == title]))
        torch.testing.assert_close(found, expected)
        loss = loss + found.square().sum() + expected.square().sum()
    loss.backward()
    assert plain[BIAS].grad.abs().max() > 1e-3
    torch.testing.assert_close(
        ours.distance_bias.table.grad.T, plain[BIAS].grad, rtol=1e-3, atol=1e-5
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({BIAS: None}, f"lacks the weight {BIAS}"),
        ({"bert.encoder.layer.1.attention.self.v_bias": None}, "lacks the weight .*v_bias"),
        (
            {"bert.encoder.layer.1.attention.self.k_bias": torch.ones(32)},
            "does not use, such as .*k_bias",
        ),
        ({BIAS: torch.ones(2, 16)}, "does not fit"),
    ],
)
def test_missing_and_unused_weights_are_refused(backbone, weights, tmp_path, change, cause):
    changed = {key: value for key, value in (weights | change).items() if value is not None}
    with pytest.raises(InputError, match=cause):
        load_backbone(checkpoint(tmp_path / "unilm", backbone, changed))


def test_it_trains_with_a_frozen_layer(backbone, weights, dataset, tiny, tmp_path):
    flags = [
        "--backbone",
        checkpoint(tmp_path / "unilm", backbone, weights),
        "--trainable-layers",
        1,
    ]
    bigfair("train", dataset, "--out", tmp_path / "run", *tiny, *flags, "--max-steps", 2)
    tuned = load_file(tmp_path / "run/checkpoints/step-2.safetensors")
    moved = (tuned["news.transformer.distance_bias.table"].T - weights[BIAS]).abs().max()
    assert 0 < moved < 0.01
