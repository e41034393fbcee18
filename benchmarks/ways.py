"""The ways to train that `train_step.py` compares: three baselines, and the real trainer."""

import time
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bigfair.model.kernels import use_kernels_for
from bigfair.tests.tools.padded import PaddedRecommender, padded_titles

HEADS, DROPOUT, LR = 16, 0.2, 3e-6  # the paper's


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass(frozen=True)
class Work:
    samples: int
    seconds: float
    tokens: float  # that went forward through the encoder, padding and repeats included

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


class Baselines:
    """Stock transformers in a plain torch loop, with no BigFair, no DeepSpeed and no stream.

    On a CPU they get our kernels, so that a ratio shows only what a GPU would gain too.
    """

    def __init__(self, options, titles, device) -> None:
        self._model = PaddedRecommender(options.backbone, HEADS, DROPOUT)
        if options.trainable_layers or options.lora_rank:
            self._model.tune_only(options.trainable_layers, options.lora_rank)
        use_kernels_for(device, self._model.to(device))
        padded = padded_titles(titles.tokens, self._model.backbone.config.pad_token_id or 0)
        self._ids, self._mask = (each.to(device) for each in padded)
        self._lengths = titles.tokens.lengths
        self._tuned = [each for each in self._model.parameters() if each.requires_grad]
        self._optimizer = torch.optim.Adam(self._tuned, LR, fused=True)
        self._scaler = torch.amp.GradScaler(device.type, 4096.0, enabled=device.type == "cuda")
        self._device = device
        self._tokens = self._untimed_seconds = self._share = 0
        self._model.title_pooling.register_forward_pre_hook(self._count)

    def _count(self, _, inputs) -> None:
        self._tokens += inputs[1].numel() / self._share

    def take(self, way, batches) -> Work:
        """Steps in one of the three ways below."""
        self._tokens = self._untimed_seconds = 0
        self._optimizer.zero_grad()
        started = now(self._device)
        for samples in batches:
            way(samples)
        seconds = now(self._device) - started + self._untimed_seconds
        return Work(sum(map(len, batches)), seconds, self._tokens)

    def every_slot(self, samples, kernel, at_once: int, timed: int) -> None:
        """Its cost is linear in samples, so the first `timed` stand for the batch."""
        share = len(samples[:timed]) / len(samples)
        self._step(samples, _pieces(samples[:timed], at_once), share, kernel)

    def to_longest(self, samples, kernel, at_once: int, timed: int) -> None:
        """Its cost is linear in titles, so those of the first `timed` samples stand for all."""
        width = int(self._lengths[samples.news()].max())
        share = len(samples[:timed].news()) / len(samples.news())
        pieces = _pieces(samples[:timed], at_once)
        self._step(samples, pieces, share, kernel, width, pads_histories=False)

    def distinct_titles(self, samples, kernel, at_once: int, recomputed: float) -> None:
        """Samples share titles, so all of them are timed."""
        self._step(samples, [samples], 1.0, kernel, distinct=at_once, recomputed=recomputed)

    def _step(self, samples, pieces, share: float, kernel, width: int | None = None, **way) -> None:
        titles, self._share = (self._ids[:, :width], self._mask[:, :width]), share
        # A whole batch needs no clock here, and so never waits for the device on our account.
        started = now(self._device) if share < 1 else None
        kernels = list(dict.fromkeys([kernel, SDPBackend.MATH]))
        # A kernel that does not serve this GPU or this shape falls back on plain arithmetic.
        with sdpa_kernel(kernels, set_priority=True) if kernel else nullcontext():
            for piece in pieces:
                with torch.autocast(self._device.type, torch.float16, self._scaler.is_enabled()):
                    click, _ = self._model(*titles, piece, second_pass=False, **way)
                self._scaler.scale(click / len(samples)).backward()
        if started:
            self._untimed_seconds += (now(self._device) - started) * (1 / share - 1)
        self._scaler.unscale_(self._optimizer)
        torch.nn.utils.clip_grad_norm_(self._tuned, 1.0)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()


def _pieces(samples, size: int) -> list:
    return [samples[first : first + size] for first in range(0, len(samples), size)]


class Ours:
    """The trainer of `bigfair train`, with BigFair, DeepSpeed, the stream and the metrics log."""

    def __init__(self, trainer, recorded: dict) -> None:
        self._trainer, self._recorded = trainer, recorded

    def take(self, steps: int) -> Work:
        trainer = self._trainer
        trainer.recorded = self._recorded
        started = now(trainer.ranks.device)
        batches = [trainer.take_step() for _ in range(steps)]
        seconds = now(trainer.ranks.device) - started
        pieces = (piece for batch in batches for piece in batch.micro_batches)
        tokens = sum(piece.titles.token_ids.numel() for piece in pieces)
        return Work(sum(map(len, batches)), seconds, tokens)

    def gpu_work(self, steps: int) -> Work:
        """With only the time of its kernels and copies. The profiler slows the host, but not them."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            work = self.take(steps)
        microseconds = sum(event.self_device_time_total for event in profile.key_averages())
        return Work(work.samples, microseconds / 1e6, work.tokens)
