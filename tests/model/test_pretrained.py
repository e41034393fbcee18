import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoTokenizer

from bigfair.core.errors import InputError
from bigfair.core.ragged import Ragged
from bigfair.core.tokenizer import load_tokenizer
from bigfair.model.packing import pack
from bigfair.model.pretrained import load_backbone
from support import NEWS

SIZES = {"vocab_size": 60, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def saved(folder, kind, **changes):
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(kind, **SIZES | changes)).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "kind", ["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet", "electra"]
)
def test_packed_states_equal_those_of_transformers(tmp_path, kind):
    original = saved(tmp_path, kind, **({"embedding_size": 16} if kind == "electra" else {}))
    lengths = np.array([3, 30, 12, 17, 2, 8, 22])
    titles = Ragged(np.random.default_rng(1).integers(4, 60, lengths.sum()), lengths)
    packed, places = pack(titles, np.arange(len(lengths)))
    states = load_backbone(str(tmp_path)).whole()(packed)
    for title, place in enumerate(places.tolist()):
        row, slot = divmod(place, packed.news.shape[1])
        alone = original(torch.from_numpy(titles.values[titles.rows == title])[None])[0][0]
        torch.testing.assert_close(states[row, packed.slots[row] == slot], alone)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("gpt2", {}, "of type gpt2"),
        ("bert", {"is_decoder": True}, "other token states"),
        ("bert", {"hidden_act": "silu"}, "not laid out like BERT"),
        ("electra", {"embedding_size": 8}, "not laid out like BERT"),
    ],
)
def test_an_encoder_that_would_run_wrongly_is_refused(tmp_path, kind, changes, cause):
    saved(tmp_path, kind, **changes)
    with pytest.raises(InputError, match=cause):
        load_backbone(str(tmp_path))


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
@torch.no_grad()
def test_real_weights_give_the_states_of_padded_transformers(name):
    texts = [row[3] for row in NEWS]
    ids = [encoding.ids for encoding in load_tokenizer(name).encode_batch(texts)]
    packed, places = pack(
        Ragged(np.concatenate(ids), np.array([*map(len, ids)])), np.arange(len(ids))
    )
    states = load_backbone(name).whole()(packed)
    padded = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    expected = AutoModel.from_pretrained(name).eval()(**padded).last_hidden_state
    rows, slots = np.divmod(places.numpy(), packed.news.shape[1])
    found = torch.cat(
        [states[row, packed.slots[row] == slot] for row, slot in zip(rows, slots, strict=True)]
    )
    difference = (found - expected[padded["attention_mask"].bool()]).abs().max()
    print(name, difference)
    assert difference < 1e-4
