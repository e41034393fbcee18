"""A module's weights in a few flat buffers.

DeepSpeed checks, measures and copies each parameter's gradient by itself, which for BERT's 150
parameters is most of a step's calls. So it is shown one buffer for each transformer layer and a
few for the rest, and the module computes with views of them. Stored weights keep their names.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import NoReturn

import torch
from torch import Tensor, nn

from bigfair.core.errors import InputError
from bigfair.model.backbones import halves_in
from bigfair.model.network import Weights

# The optimizer treats these in their own way, so they have buffers of their own, which come last.
UNDECAYED, POPULARITY = "biases and gains", "popularity"
_LARGE = 2**22  # A weight this large gets its own buffer, so its gradient is not copied.


class FlatBuffer(nn.Module):
    """It takes over the weights of `module` that have these names."""

    def __init__(self, name: str, module: nn.Module, names: list[str], dtype: torch.dtype) -> None:
        super().__init__()
        self.name, self._names = name, names
        paths = (each.rpartition(".") for each in names)
        self._owners = [(module.get_submodule(owner), attribute) for owner, _, attribute in paths]
        tensors = [module.get_parameter(each).detach() for each in names]
        self._shapes = [t.shape for t in tensors]
        self._sizes = [t.numel() for t in tensors]
        self.values = nn.Parameter(torch.cat([tensor.flatten().to(dtype) for tensor in tensors]))
        # DeepSpeed has one type for all. A weight that its model keeps in fp32 is used as an fp32
        # copy, so that the arithmetic with it has fp32's range.
        self._is_widened = [tensor.dtype != dtype for tensor in tensors]
        self.stand_in: Tensor | None = None
        self._hand_out(None)

    def forward(self) -> Tensor:
        """ZeRO 3 gathers a parameter when the module that holds it is called."""
        return (self.values if self.stand_in is None else self.stand_in).view(-1)

    def attach_views(self, *_: object) -> None:
        """Give the weights' owners their views, if they have none."""
        if not self._has_views:
            views = zip(self._views(self()), self._is_widened, strict=True)
            self._hand_out([view.float() if is_widened else view for view, is_widened in views])

    def drop_views(self) -> None:
        if self._has_views:
            self._hand_out(None)

    def _hand_out(self, views: list[Tensor] | None) -> None:
        # As torch.func.functional_call does, but it lasts until after the backward pass.
        for number, (owner, attribute) in enumerate(self._owners):
            owner._parameters[attribute] = views[number] if views else None  # type: ignore[assignment]
        self._has_views = bool(views)

    def named(self, flat: Tensor) -> Weights:
        """A tensor of this buffer's size, as copies under the stored names."""
        views = self._views(flat.detach().cpu())
        return {name: view.clone() for name, view in zip(self._names, views, strict=True)}

    def flattened(self, named: Weights) -> Tensor:
        return torch.cat([named[name].flatten() for name in self._names])

    def _views(self, flat: Tensor) -> list[Tensor]:
        # One split, whose backward pass joins all the gradients in one call.
        pieces = flat.split(self._sizes) if len(self._sizes) > 1 else [flat]
        shaped = zip(pieces, self._shapes, strict=True)
        return [piece if len(shape) == 1 else piece.view(shape) for piece, shape in shaped]


class FlatWeights(nn.Module):
    """What DeepSpeed sees of `module`: its only parameters are the buffers."""

    def __init__(
        self, module: nn.Module, device: torch.device, dtype: torch.dtype, has_decay: bool = False
    ) -> None:
        super().__init__()
        stored = module.state_dict()  # which leaves out a backbone's fixed weights
        self.untuned = {
            name: weight.detach().clone()
            for name, weight in module.named_parameters()
            if not weight.requires_grad and name in stored
        }
        tuned = {layer for half in halves_in(module) for layer in half.tuned_layers()}
        layers = {name: each for name, each in module.named_modules() if each in tuned}
        groups = _grouped(module, layers, has_decay)
        module.to(device, dtype)
        for recurrent in (each for each in module.modules() if isinstance(each, nn.RNNBase)):
            # On a GPU, a plugin's GRU or LSTM would move its weights to a buffer of its own.
            recurrent.flatten_parameters = lambda: None  # type: ignore[method-assign]
        _require_views_as_weights()
        self.flat_buffers = [FlatBuffer(name, module, each, dtype) for name, each in groups.items()]
        self.registered = nn.ModuleList(self.flat_buffers)
        self._outside_layers = [each for each in self.flat_buffers if each.name not in layers]
        # Autograd runs what was recorded last first. A layer's views are made just before it runs,
        # so its gradient is whole, and on its way to other ranks, while lower layers are at work.
        for buffer in self.flat_buffers:
            if buffer.name in layers:
                layers[buffer.name].register_forward_pre_hook(buffer.attach_views)

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        """DeepSpeed prepares for the backward pass around this call."""
        return compute()

    def attach_views(self) -> None:
        """Before a forward pass."""
        self.drop_views()
        for buffer in self._outside_layers:
            buffer.attach_views()

    @contextmanager
    def apart_from_deepspeed(self) -> Iterator[list[Tensor]]:
        """Meanwhile views come from these aliases of the buffers, which have none of its hooks."""
        aliases = [buffer.values.detach().requires_grad_() for buffer in self.flat_buffers]
        for buffer, alias in zip(self.flat_buffers, aliases, strict=True):
            buffer.stand_in = alias
        try:
            yield aliases
        finally:
            self.drop_views()
            for buffer in self.flat_buffers:
                buffer.stand_in = None

    def drop_views(self) -> None:
        """After the backward pass. Views would keep alive what ZeRO 3 has gathered."""
        for buffer in self.flat_buffers:
            buffer.drop_views()


def _grouped(module: nn.Module, layers: Iterable[str], has_decay: bool) -> dict[str, list[str]]:
    """The names of the tuned weights, by the name of their buffer."""
    groups = defaultdict(list)
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad:
            continue
        if name.startswith(f"{POPULARITY}."):
            group = POPULARITY
        elif has_decay and parameter.dim() < 2:
            group = UNDECAYED
        elif layer := next((each for each in layers if name.startswith(f"{each}.")), None):
            group = layer
        else:
            group = name if parameter.numel() >= _LARGE else "rest"
        groups[group].append(name)
    order = sorted(groups, key=lambda name: (name == POPULARITY, name == UNDECAYED))
    return {name: groups[name] for name in order}


def _require_views_as_weights() -> None:
    layer, view = nn.Linear(1, 1, device="meta"), torch.empty(1, 1)
    getattr(layer, "_parameters", {})["weight"] = view
    if layer.weight is not view:
        refuse_library("torch", "does not let a module compute with a view of a flat buffer")


def refuse_library(library: str, finding: str) -> NoReturn:
    """For a release whose private parts no longer work as the trainer assumes."""
    raise InputError(
        f"{library} {version(library)} {finding}.\n"
        f"Install the version of {library} that bigfair's constraints.txt names."
    )
