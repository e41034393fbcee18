"""Flat buffers, as plugins and the exchange between ranks meet them."""

import pytest
import torch
from safetensors.torch import load_file

from bigfair.model.packing import PackedTitles
from bigfair.model.transformer import Transformer, TransformerShape
from bigfair.train.distributed.flat_weights import FlatWeights
from support import bigfair, stored_command, stored_training

ODD_PLUGIN = """
import torch
from torch import nn
from bigfair.model.plugin import Model, UserEncoder, find_model, register_model

class Odd(UserEncoder):
    def __init__(self, architecture, size):
        super().__init__(size)
        self.gru = nn.GRU(size, size, batch_first=True)
        self.fixed = nn.Parameter(torch.full((size,), 0.3), requires_grad=False)
        self.register_buffer("offset", torch.ones(size), persistent=False)

    def encode(self, vectors, per_news, histories):
        clicked = vectors[histories.clicks] * histories.mask[..., None] + self.offset
        return self.gru(clicked.to(next(self.parameters()).dtype))[1][0] * self.fixed

register_model("odd", Model(news=find_model("nrms").news, user=Odd))
"""


@pytest.mark.parametrize("flags", [[], ["--window", 16], ["--zero-stage", 3]])
def test_a_plugin_may_use_torchs_modules_fixed_weights_and_buffers(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(stored_training(tmp_path))
    (tmp_path / "odd.py").write_text(ODD_PLUGIN)
    odd = ["--model", "odd", "--plugin", tmp_path / "odd.py", "--max-steps", 4, "--eval-every", 2]
    bigfair(*stored_command("nrms", "run"), *odd, *flags)
    first, last = (load_file(f"run/checkpoints/step-{step}.safetensors") for step in (2, 4))
    assert [name for name in first if torch.equal(first[name], last[name])] == ["user.fixed"]
    assert torch.equal(last["user.fixed"], torch.full((8,), 0.3))


def test_a_layers_gradient_is_whole_before_the_layer_below_begins_its_own():
    sizes = {"vocabulary": 9, "positions": 32, "size": 8, "heads": 2, "inner_size": 8, "layers": 3}
    shape = TransformerShape(**sizes, activation="gelu", epsilon=1e-6)
    model, events = Transformer(shape, range(3), embeds=True, dropout=0.0), []
    names = {weight: name for name, weight in model.named_parameters()}
    flat = FlatWeights(model, names, torch.device("cpu"), torch.float32)
    for buffer in flat.flat_buffers:
        buffer.values.register_post_accumulate_grad_hook(
            lambda _, name=buffer.name: events.append(f"{name} is whole")
        )

    def watch(name):
        def hook(module, inputs, output):
            output.register_hook(lambda _: events.append(f"{name} begins"))

        return hook

    for number, layer in model.layers.items():
        layer.register_forward_hook(watch(f"layers.{number}"))
    flat(PackedTitles(*torch.zeros(5, 2, 32, dtype=torch.long))).square().sum().backward()
    layers = [f"layers.{n} {event}" for n in (2, 1, 0) for event in ("begins", "is whole")]
    assert events == [*layers, "rest is whole"]
