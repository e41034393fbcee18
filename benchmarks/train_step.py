"""Times whole training steps: ours against the padded recipe, interleaved, on the same batches.

python benchmarks/train_step.py DATASET [--backbone NAME] [--rounds 3]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from padded import PaddedRecommender, padded_titles

from bigfair.core.console import chatter_to_log, note, print_table
from bigfair.core.tokenizer import fingerprint, load_tokenizer
from bigfair.model.packing import ROW_TOKENS
from bigfair.model.registry import build_network
from bigfair.store import Dataset
from bigfair.train.costs import plan_memory
from bigfair.train.deepspeed_config import deepspeed_config
from bigfair.train.engine import Engine, EngineState
from bigfair.train.ranks import join_ranks
from bigfair.train.samples import Samples
from bigfair.train.settings import TrainSettings
from bigfair.train.start import from_backbone
from bigfair.train.step import Batch, TrainingStep
from bigfair.train.stream import SampleStream
from bigfair.train.titles import Titles

Step = Callable[[Samples], int]  # takes a whole step, and returns the token slots that it encoded


def our_steps(settings: TrainSettings, titles: Titles) -> tuple[Step, Step]:
    ranks = join_ranks(settings.timeout_minutes)
    start = from_backbone(settings)
    architecture, weights = start.architecture, start.weights
    memory = plan_memory(architecture, settings, ranks.device, torch.float32)
    module = TrainingStep(build_network(architecture, settings.dropout), None, ranks, memory, 0)
    config = deepspeed_config(settings, ranks.device, 1)
    engine = Engine(module, settings, config, EngineState(weights))

    def step(samples: Samples, distils: bool) -> int:
        batch = Batch.of(samples, titles, distils, ranks=1)
        engine.step(batch, 1)
        return len(batch.titles) * ROW_TOKENS

    return lambda samples: step(samples, True), lambda samples: step(samples, False)


def padded_steps(settings: TrainSettings, titles: Titles, trial: Samples) -> tuple[Step, Step]:
    model = PaddedRecommender(settings.backbone, settings.attention_heads, settings.dropout)
    optimizer = torch.optim.Adam(model.parameters(), settings.lr, fused=True)
    ids, mask = padded_titles(titles.tokens, model.backbone.config.pad_token_id)

    def step(samples: Samples, second_pass: bool, micro_batch: int) -> int:
        for first in range(0, len(samples), micro_batch):
            losses = model(ids, mask, samples[first : first + micro_batch], second_pass)
            (sum(losses) / len(samples)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        return len(samples) * ids.shape[1] * (55 + 50 * second_pass)

    def seconds_with(micro_batch: int) -> float:
        started = time.perf_counter()
        step(trial, False, micro_batch)
        return time.perf_counter() - started

    # A whole padded batch may not fit in memory, so it gets the micro-batch that suits it best.
    seconds_with(4)
    best = min((1, 2, 4), key=seconds_with)
    note(f"The padded way takes {best} samples at a time")
    return lambda samples: step(samples, False, best), lambda samples: step(samples, True, best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--backbone", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    settings = TrainSettings(backbone=options.backbone, precision="fp32")
    dataset = Dataset.open(options.dataset)
    titles = Titles.load(dataset, fingerprint(load_tokenizer(options.backbone)), options.backbone)
    stream = SampleStream(dataset, titles.has_article, settings.batch_size, settings.drop_ratio, 0)
    batches = list(stream.batches(0, options.rounds))
    with chatter_to_log():
        with_bigfair, without = our_steps(settings, titles)
        padded, second_pass = padded_steps(settings, titles, batches[0][:4])
        with_bigfair(max(batches, key=lambda samples: len(samples.news())))  # to warm up
        ways = {
            "ours with BigFair": with_bigfair,
            "ours without": without,
            "padded without BigFair": padded,
            "padded with a second pass": second_pass,
        }
        # Ours run twice a round, in mirrored order, since their difference is small.
        order = [*ways, "ours without", "ours with BigFair"]
        seconds = {name: [0.0] * options.rounds for name in ways}
        slots = dict.fromkeys(ways, 0.0)
        for number, samples in enumerate(batches):
            for name in order:
                started = time.perf_counter()
                slots[name] += ways[name](samples) / len(samples) / order.count(name) / len(batches)
                seconds[name][number] += (time.perf_counter() - started) / order.count(name)
            note(
                f"Round {number + 1}: " + ", ".join(f"{s[number]:.2f} s" for s in seconds.values())
            )

    def row(name: str) -> list[str]:
        ratios = [a / b for a, b in zip(seconds[name], seconds["ours with BigFair"], strict=True)]
        return [
            name,
            f"{slots[name]:,.0f}",
            f"{statistics.median(seconds[name]):.2f}",
            f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})",
        ]

    print_table(
        f"{options.backbone}, all layers tuned, batch 32, medians of {options.rounds} rounds",
        ["Way", "Token slots a sample", "Seconds a step", "Time over ours with BigFair"],
        map(row, ways),
    )


if __name__ == "__main__":
    main()
