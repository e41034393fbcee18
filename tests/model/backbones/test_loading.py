"""Backbones against transformers itself, which runs each text alone."""

import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer, T5EncoderModel

from bigfair.core.errors import InputError
from bigfair.core.ragged import Ragged
from bigfair.core.tokenizer import load_tokenizer
from bigfair.model.backbones.loading import load_backbone
from bigfair.model.backbones.transformer import TransformerShape
from bigfair.model.titles import pack
from support import NEWS, finish, generated_backbone, start

LENGTHS = np.array([3, 30, 12, 17, 2, 8, 22])
TITLES = Ragged(np.random.default_rng(1).integers(4, 60, LENGTHS.sum()), LENGTHS)


@torch.no_grad()
def states_of(backbone, titles, tuned_layers=0):
    """Through both halves, as [tokens, size] in the titles' order."""
    packed, places = pack(titles, np.arange(len(titles)))
    shape, states = backbone.shape, None
    for half in filter(None, [shape.lower(tuned_layers), shape.upper(tuned_layers, 0, 0.0)]):
        states = backbone.fill(half).eval()(packed, states)
    rows, slots = np.divmod(places.numpy(), packed.news.shape[1])
    return torch.cat([states[r, packed.slots[r] == s] for r, s in zip(rows, slots, strict=True)])


@torch.no_grad()
def each_alone(model, titles):
    encoder = model.encoder if model.config.is_encoder_decoder else model
    texts = torch.from_numpy(titles.values).split(titles.lengths.tolist())
    return torch.cat([encoder(input_ids=text[None])[0][0] for text in texts])


@pytest.mark.parametrize(
    "kind", ["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet", "electra"]
)
def test_our_own_layers_give_the_states_of_transformers(tmp_path, kind):
    changes = {"embedding_size": 16} if kind == "electra" else {}
    original = generated_backbone(tmp_path, kind, **changes)
    backbone = load_backbone(str(tmp_path))
    assert isinstance(backbone.shape, TransformerShape)
    torch.testing.assert_close(states_of(backbone, TITLES), each_alone(original, TITLES))


@pytest.mark.parametrize(
    ("kind", "changes", "packs", "cut"),
    [
        ("gpt2", {}, True, "clean"),
        ("llama", {}, True, "clean"),
        ("qwen2", {}, True, "clean"),
        ("qwen3", {}, True, "clean"),
        ("modernbert", {}, True, "clean"),
        ("modernbert", {"local_attention": 8}, False, "clean"),
        (
            "deberta-v2",
            {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
            False,
            "clean",
        ),
        ("deberta-v2", {"conv_kernel_size": 3}, False, None),
        ("t5", {"d_kv": 8, "d_ff": 24}, True, "keeps first layer"),
        ("bert", {"is_decoder": True}, True, "clean"),
        ("roberta", {"hidden_act": "silu"}, True, "clean"),
        ("electra", {"embedding_size": 8}, True, "clean"),
    ],
)
def test_any_other_family_runs_on_its_own_modules(tmp_path, kind, changes, packs, cut):
    original = generated_backbone(tmp_path, kind, **changes)
    backbone = load_backbone(str(tmp_path), tuned_layers=2)
    assert (backbone.shape.packing is not None, backbone.shape.cut) == (packs, cut)
    for tuned_layers in (0, 2):
        found = states_of(backbone, TITLES, tuned_layers)
        torch.testing.assert_close(found, each_alone(original, TITLES), rtol=0, atol=1e-4)


def test_half_precision_leaves_rotary_frequencies_whole(tmp_path):
    generated_backbone(tmp_path, "llama")
    whole = load_backbone(str(tmp_path)).whole().half()
    assert {each.dtype for each in whole.parameters()} == {torch.float16}
    assert {each.dtype for each in whole.buffers()} == {torch.float32}


def test_an_encoder_that_was_saved_without_its_decoder_is_loaded(tmp_path):
    original = generated_backbone(tmp_path / "both", "t5", d_kv=8, d_ff=24)
    T5EncoderModel.from_pretrained(tmp_path / "both").save_pretrained(tmp_path / "encoder")
    found = states_of(load_backbone(str(tmp_path / "encoder"), tuned_layers=1), TITLES, 1)
    torch.testing.assert_close(found, each_alone(original, TITLES), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("xglm", {"ffn_dim": 24}), ("m2m_100", {"encoder_ffn_dim": 24, "decoder_layers": 1})],
)
def test_a_table_of_positions_follows_the_states_into_half_precision(tmp_path, kind, changes):
    generated_backbone(tmp_path, kind, **changes)
    whole, (packed, _) = load_backbone(str(tmp_path)).whole(), pack(TITLES, np.arange(len(TITLES)))
    expected = whole(packed)[packed.slots >= 0]
    found = whole.half()(packed)[packed.slots >= 0]
    assert (found - expected).norm() < 0.005 * expected.norm()


def test_shards_give_what_one_file_gives(tmp_path):
    original = generated_backbone(tmp_path / "one", "llama")
    original.save_pretrained(tmp_path / "many", max_shard_size="8KB")
    first, *others = sorted((tmp_path / "many").glob("*.safetensors"))
    found = states_of(load_backbone(str(tmp_path / "many")), TITLES)
    torch.testing.assert_close(found, each_alone(original, TITLES), rtol=0, atol=1e-4)
    others[-1].unlink()
    with pytest.raises(InputError, match=f"names {others[-1].name}"):
        load_backbone(str(first.parent))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "homemade"}, "never runs a repository's own code"),
        ({"model_type": "vit"}, "does not read text"),
        ({"model_type": "gemma3", "text_config": {}}, "reads more than text"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"num_hidden_layers": 2, "auto_map": {}}, "has no use for"),
        ({}, "names code of its own.*\n.*remove auto_map"),
    ],
)
def test_a_repositorys_own_code_is_never_run(tmp_path, changes, cause):
    generated_backbone(tmp_path, "llama")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoModel": "own.Model", "AutoConfig": "own.Config"}}
    config = json.loads((tmp_path / "config.json").read_text()) | own | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=cause):
        load_backbone(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_model_with_too_few_positions_for_abstracts_is_refused(backbone):
    with pytest.raises(InputError, match="cannot read a text of 64 tokens"):
        load_backbone(str(backbone), longest=64)


def test_missing_weights_are_refused_not_drawn_at_random(tmp_path, backbone):
    folder = shutil.copytree(backbone, tmp_path / "model")
    weights = load_file(backbone / "model.safetensors")
    del weights["encoder.layer.1.output.dense.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(InputError, match="lacks 1 weights"):
        load_backbone(str(folder))


def test_pickled_weights_are_not_loaded(tmp_path, backbone):
    folder = shutil.copytree(backbone, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled"):
        load_backbone(str(folder))


def test_a_pinned_revision_is_asked_for_and_a_gated_model_names_the_token(tmp_path):
    asked = []

    class GatedHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        code = "from bigfair.core.tokenizer import load_tokenizer; load_tokenizer('a/b@v2')"
        place = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        told = finish(start(sys.executable, "-c", code, **place, HF_HUB_OFFLINE="0"), status=1).err
        hub.shutdown()
    assert "/a/b/resolve/v2/tokenizer.json" in asked
    assert "a/b is gated" in told and "HF_TOKEN" in told


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased",
        "sentence-transformers/all-MiniLM-L6-v2",
        "HuggingFaceTB/SmolLM2-135M",
        "distilbert/distilgpt2",
        "answerdotai/ModernBERT-base",
        "google-t5/t5-small",
    ],
)
def test_real_weights_give_the_states_of_transformers(name):
    texts = [row[3] for row in NEWS]
    ids = [encoding.ids for encoding in load_tokenizer(name).encode_batch(texts)]
    assert ids == AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    titles = Ragged(np.concatenate(ids), np.array([*map(len, ids)]))
    expected = each_alone(AutoModel.from_pretrained(name, dtype=torch.float32).eval(), titles)
    backbone = load_backbone(name, tuned_layers=2)
    difference = (states_of(backbone, titles, tuned_layers=2) - expected).abs().max()
    print(name, difference)
    # SmolLM2's states reach 49, where rounding in fp32 alone comes to 2e-4.
    assert difference < max(1e-4, 1e-5 * expected.abs().max())
