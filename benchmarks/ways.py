"""The ways to train that `train_step.py` compares. All share one plain torch optimizer."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from padded import PaddedRecommender, padded_titles

from bigfair.model.architecture import Architecture
from bigfair.model.kernels.dropout import Dropout
from bigfair.model.linear import Linear
from bigfair.model.network import PoolingUserEncoder
from bigfair.model.pretrained import load_backbone
from bigfair.model.registry import build_network
from bigfair.train.data.batches import Window
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.step.forward import ExactStep, Head, TitlePass
from bigfair.train.step.frozen_cache import FrozenCache
from bigfair.train.step.memory_plan import plan_memory
from bigfair.train.step.windows import take_step, take_window

HEADS, DROPOUT, LR = 16, 0.2, 3e-6  # the paper's
FAST_PROJECTION = 256  # that of --preset fast
CPU_KERNELS = {torch.nn.Linear: Linear, torch.nn.Dropout: Dropout}


@dataclass(frozen=True)
class Setup:
    backbone: str
    top_layers: int | None  # that are tuned; None is all
    device: torch.device
    half: bool

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


@dataclass(frozen=True)
class Work:
    samples: int
    seconds: float
    tokens: float  # slots that went forward through the encoder, padding and repeats included
    operations: float  # in the encoder's linear maps, forward and backward


class Learner:
    """Stands in for DeepSpeed: fused Adam, clipping and, in fp16, loss scaling."""

    def __init__(self, module: torch.nn.Module, setup: Setup) -> None:
        self.module, self._setup = module.to(setup.device), setup
        self._tuned = [each for each in module.parameters() if each.requires_grad]
        self._optimizer = torch.optim.Adam(self._tuned, LR, fused=True)
        self._scaler = torch.amp.GradScaler(setup.device.type, 4096.0, enabled=setup.half)

    def __call__(self, *inputs):
        with torch.autocast(self._setup.device.type, torch.float16, self._setup.half):
            return self.module(*inputs)

    @property
    def loss_scale(self) -> float:
        return self._scaler.get_scale()

    def backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss).backward()

    def step(self) -> bool:
        scale = self.loss_scale
        self._scaler.unscale_(self._optimizer)
        torch.nn.utils.clip_grad_norm_(self._tuned, 1.0)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return self.loss_scale >= scale

    def update(self, loss: torch.Tensor) -> bool:
        self.backward(loss)
        return self.step()


def _weights(*modules: torch.nn.Module, tuned: bool = False) -> int:
    maps = [
        each for part in modules for each in part.modules() if isinstance(each, torch.nn.Linear)
    ]
    return sum(each.weight.numel() for each in maps if each.weight.requires_grad or not tuned)


class Padded:
    """The published recipe and SpeedyFeed's saving, both without BigFair."""

    def __init__(self, setup: Setup, titles, our_kernels: bool = False) -> None:
        model = PaddedRecommender(setup.backbone, HEADS, DROPOUT)
        for module in model.modules() if our_kernels else ():
            module.__class__ = CPU_KERNELS.get(type(module), type(module))
        if setup.top_layers:
            model.tune_only(setup.top_layers)
        padded = padded_titles(titles.tokens, model.backbone.config.pad_token_id)
        self._titles = [each.to(setup.device) for each in padded]
        self._setup, self._learner, self._tokens = setup, Learner(model, setup), 0
        encoder = (model.backbone, model.query_key_value, model.title_pooling)
        self._per_token = 2 * _weights(*encoder) + 4 * _weights(*encoder, tuned=True)
        model.title_pooling.register_forward_pre_hook(self._count)

    def _count(self, _, inputs) -> None:
        self._tokens += inputs[1].numel()

    def every_slot(self, samples, timed: int, at_once: int) -> Work:
        """Its cost is linear in samples, so the first `timed` stand for the batch."""
        pieces = [samples[first : first + at_once] for first in range(0, timed, at_once)]
        return self._step(pieces, len(samples), distinct=0)

    def distinct_titles(self, samples, at_once: int) -> Work:
        return self._step([samples], len(samples), distinct=at_once)

    def _step(self, pieces, batch: int, distinct: int) -> Work:
        self._tokens, started = 0, self._setup.now()
        for piece in pieces:
            click, _ = self._learner(*self._titles, piece, False, distinct)
            self._learner.backward(click / batch)
        passed, factor = self._setup.now(), batch / sum(map(len, pieces))
        self._learner.step()
        seconds = factor * (passed - started) + self._setup.now() - passed
        return Work(batch, seconds, factor * self._tokens, factor * self._tokens * self._per_token)


class Ours:
    """The trainer's own modules and steps, with BigFair. Preparing a batch is timed too."""

    def __init__(self, setup: Setup, titles, batches) -> None:
        backbone, device = load_backbone(setup.backbone), setup.device
        architecture = Architecture(
            model="plm-nr",
            attention_heads=HEADS,
            backbone=backbone.shape,
            trainable_layers=setup.top_layers or backbone.shape.layers,
        )
        network, cache = build_network(architecture, DROPOUT), None
        backbone.fill(network.news.transformer)
        dtype, started = torch.float16 if setup.half else torch.float32, setup.now()
        if frozen := architecture.frozen():
            news = np.concatenate([samples.news() for samples in batches])
            uses = np.bincount(news, minlength=len(titles))
            cache = FrozenCache(backbone.fill(frozen).to(device, dtype), titles.tokens, uses, 4.0)
            self.cached_titles = np.count_nonzero(uses)
        self.cache_seconds = setup.now() - started if cache else None
        memory = plan_memory(architecture, device, dtype)
        encoder = TitlePass(network.news, cache, Ranks(0, 1, device, None), memory, seed=0)
        head = Head(network.user, seed=0)
        fast_head = Head(PoolingUserEncoder(FAST_PROJECTION), seed=0)
        fast_head.projection = torch.nn.Linear(network.news.size, FAST_PROJECTION)
        self._whole, self._encoder, self._head, self._fast_head = (
            Learner(module, setup)
            for module in (ExactStep(encoder, head), encoder, head, fast_head)
        )
        self._setup, self._titles, self._tokens = setup, titles, 0
        self._weights = _weights(network.news)
        network.news.register_forward_pre_hook(self._count)

    def _count(self, _, inputs) -> None:
        self._tokens += inputs[0].token_ids.numel()

    def exact(self, samples) -> Work:
        return self._timed([samples], lambda window: take_step(self._whole, window, 1))

    def fast(self, batches) -> Work:
        return self._timed(batches, lambda w: take_window(self._encoder, self._fast_head, w, 1))

    def seconds_outside_encoder(self, samples) -> float:
        """Of an exact step: preparing its batch, and the head's two passes."""
        started = self._setup.now()
        window = Window.of([samples], self._titles, True, ranks=1)
        shape = len(window.places), self._encoder.module.news.size
        vectors = torch.zeros(shape, device=self._setup.device, requires_grad=True)
        self._head.update(self._head(vectors, window.batches[0], 1).sum())
        return self._setup.now() - started

    def _timed(self, batches, take) -> Work:
        self._tokens, started = 0, self._setup.now()
        window = Window.of(batches, self._titles, True, ranks=1)
        take(window)
        operations = self._weights * (2 * self._tokens + 4 * window.titles.token_ids.numel())
        return Work(sum(map(len, batches)), self._setup.now() - started, self._tokens, operations)
