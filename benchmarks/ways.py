"""The ways to train that `train_step.py` compares: three baselines, and the real trainer."""

import time
from dataclasses import dataclass

import torch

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

    def __init__(self, options, titles, device, half: bool) -> None:
        self._model = PaddedRecommender(options.backbone, HEADS, DROPOUT)
        if options.trainable_layers or options.lora_rank:
            self._model.tune_only(options.trainable_layers, options.lora_rank)
        use_kernels_for(device, self._model.to(device))
        padded = padded_titles(titles.tokens, self._model.backbone.config.pad_token_id or 0)
        self._ids, self._mask = (each.to(device) for each in padded)
        self._lengths = titles.tokens.lengths
        self._tuned = [each for each in self._model.parameters() if each.requires_grad]
        self._optimizer = torch.optim.Adam(self._tuned, LR, fused=True)
        self._scaler = torch.amp.GradScaler(device.type, 4096.0, enabled=half)
        self._device = device
        self._tokens = 0
        self._model.title_pooling.register_forward_pre_hook(self._count)

    def _count(self, _, inputs) -> None:
        self._tokens += inputs[1].numel()

    def every_slot(self, samples, at_once: int, timed: int) -> Work:
        """Its cost is linear in samples, so the first `timed` stand for the batch."""
        pieces = _pieces(samples[:timed], at_once)
        return self._step(samples, pieces, share=len(samples[:timed]) / len(samples))

    def to_longest(self, samples, at_once: int, timed: int) -> Work:
        """Its cost is linear in titles, so those of the first `timed` samples stand for all."""
        width = int(self._lengths[samples.news()].max())
        share = len(samples[:timed].news()) / len(samples.news())
        pieces = _pieces(samples[:timed], at_once)
        return self._step(samples, pieces, share, width, pads_histories=False)

    def distinct_titles(self, samples, at_once: int, timed: int) -> Work:
        """Samples share titles, so all of them are timed."""
        return self._step(samples, [samples], share=1.0, distinct=at_once)

    def _step(self, samples, pieces, share: float, width: int | None = None, **way) -> Work:
        titles = self._ids[:, :width], self._mask[:, :width]
        self._tokens = 0
        started = now(self._device)
        for piece in pieces:
            with torch.autocast(self._device.type, torch.float16, self._scaler.is_enabled()):
                click, _ = self._model(*titles, piece, second_pass=False, **way)
            self._scaler.scale(click / len(samples)).backward()
        passed = now(self._device)
        self._scaler.unscale_(self._optimizer)
        torch.nn.utils.clip_grad_norm_(self._tuned, 1.0)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        seconds = (passed - started) / share + now(self._device) - passed
        return Work(len(samples), seconds, self._tokens / share)


def _pieces(samples, size: int) -> list:
    return [samples[first : first + size] for first in range(0, len(samples), size)]


class Ours:
    """The trainer of `bigfair train`, with BigFair, DeepSpeed, the stream and the metrics log."""

    def __init__(self, trainer) -> None:
        self._trainer = trainer
        self._device = trainer.ranks.device
        self._tokens = 0
        trainer.learner.modules.titles.news.register_forward_pre_hook(self._count)

    def _count(self, _, inputs) -> None:
        self._tokens += inputs[0].token_ids.numel()

    def take(self, windows: int) -> Work:
        self._tokens = 0
        started = now(self._device)
        taken = [self._trainer.take_window() for _ in range(windows)]
        seconds = now(self._device) - started
        samples = sum(len(batch) for window in taken for batch in window.batches)
        return Work(samples, seconds, self._tokens)

    def gpu_busy_share(self, windows: int) -> float:
        """Kernels' time over the wall clock's. Profiling slows the host, so this errs low."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            work = self.take(windows)
        microseconds = sum(event.self_device_time_total for event in profile.key_averages())
        return microseconds / 1e6 / work.seconds
