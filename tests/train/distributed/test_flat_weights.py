import torch

from bigfair.model.backbones.transformer import Transformer, TransformerShape
from bigfair.model.titles import PackedTitles
from bigfair.train.distributed.flat_weights import FlatWeights


def test_a_layers_gradient_is_whole_before_the_layer_below_begins_its_own():
    sizes = {"vocabulary": 9, "positions": 32, "size": 8, "heads": 2, "inner_size": 8, "layers": 3}
    shape = TransformerShape(**sizes, activation="gelu", epsilon=1e-6)
    model, events = Transformer(shape, range(3), embeds=True, dropout=0.0), []
    flat = FlatWeights(model, torch.device("cpu"), torch.float32)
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
    flat.attach_views()
    model(PackedTitles(*torch.zeros(5, 2, 32, dtype=torch.long))).square().sum().backward()
    layers = [f"layers.{n} {event}" for n in (2, 1, 0) for event in ("begins", "is whole")]
    assert events == [*layers, "rest is whole"]
