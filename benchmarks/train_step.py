"""Times the real trainer against three baselines, interleaved, on a dataset's batches.

On a GPU it runs in fp16. It needs no Spark.
"""

# ruff: noqa: E402
import argparse
import math
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from statistics import median

from bigfair.core.cpus import let_idle_threads_sleep

let_idle_threads_sleep()  # as the command does, before torch loads

import torch

from bigfair.core.console import chatter_to_log, note, print_table
from bigfair.store.location import Location
from bigfair.train.data.samples import HistoryDropout
from bigfair.train.data.stream import SampleStream
from bigfair.train.job import open_trainer
from bigfair.train.presets import resolve_settings
from bigfair.train.state.runs import titles_for
from peaks import with_peak
from ways import Baselines, Ours, Work

PADDED, LONGEST, DISTINCT = "Padded", "Padded to the longest", "SpeedyFeed-style"
EXACT, FAST = "Ours, exact", "Ours, fast"
SHARE, WINDOW = "Ours, a share of 0.3", "Ours, and a window"
ON_GPU = torch.cuda.is_available()
# A GPU's step is too short to time alone.
EXACT_STEPS_A_ROUND = 30 if ON_GPU else 1
WINDOW_STEPS_A_ROUND = 32 if ON_GPU else 4  # Its batches are not the others', so one would be luck.


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("dataset", help="what `bigfair etl` wrote, with the backbone's tokens")
    add("--backbone", default="google-bert/bert-base-uncased")
    add("--trainable-layers", type=int, help="tune only the top N layers")
    add("--lora-rank", type=int, default=0, help="tune them by adapters")
    add("--batch-size", type=int, default=32)
    add("--window", type=int, default=512, help="samples for each update of the encoder")
    add("--rounds", type=int, default=3)
    add("--compile", action="store_true")
    add("--exact-only", action="store_true", help="leave out the faster recipes")
    return parser.parse_args()


def trainer_for(options, cleanup: ExitStack, preset: str, steps: int, **flags):
    names = ("backbone", "trainable_layers", "lora_rank", "batch_size", "compile")
    flags |= {name: getattr(options, name) for name in names}
    flags |= {"max_steps": steps, "eval_every": steps, "epochs": steps}
    run = Location.of(cleanup.enter_context(tempfile.TemporaryDirectory()))
    settings = resolve_settings(preset, None, flags)
    return cleanup.enter_context(open_trainer(options.dataset, run, settings))


def seconds_when_warm(way, samples, at_once: int) -> float:
    try:
        return min(way(samples, at_once, len(samples)).seconds for _ in range(3 if ON_GPU else 2))
    except torch.OutOfMemoryError:
        return math.inf


def at_their_best(baselines: Baselines, samples) -> dict:
    """Each baseline takes as many samples or titles at a time as is fastest for it here."""
    samples_at_once = (8, 16, len(samples)) if ON_GPU else (1, 2)
    choices = {
        PADDED: (baselines.every_slot, samples_at_once),
        LONGEST: (baselines.to_longest, samples_at_once),
        DISTINCT: (baselines.distinct_titles, (512, 4096) if ON_GPU else (32, 64)),
    }
    timed = len(samples) if ON_GPU else min(8, len(samples))
    trial = samples if ON_GPU else samples[:2]
    ways = {}
    for name, (way, sizes) in choices.items():
        seconds = {size: seconds_when_warm(way, trial, size) for size in sizes}
        ways[name] = partial(way, at_once=min(seconds, key=seconds.get), timed=timed)
    return ways


def total_work(way, batches) -> Work:
    works = [way(samples) for samples in batches]
    return Work(
        samples=sum(work.samples for work in works),
        seconds=sum(work.seconds for work in works),
        tokens=sum(work.tokens for work in works),
    )


def measure(options, cleanup: ExitStack):
    """Each way's work in each round, its peak memory, and how busy ours keep a GPU."""
    steps = EXACT_STEPS_A_ROUND
    # One more turn warms up, and on a GPU another is profiled.
    all_turns = options.rounds + 2
    exact_steps = steps * all_turns
    trainer = trainer_for(options, cleanup, "paper", exact_steps)
    exact, device = Ours(trainer), trainer.ranks.device
    ours = {EXACT: (exact, steps)}  # with the windows that each takes in a turn
    if not options.exact_only:
        share = trainer_for(options, cleanup, "paper", exact_steps, backward_share=0.3)
        fast = trainer_for(options, cleanup, "fast", exact_steps)
        window_steps = max(1, options.window // options.batch_size)
        windows = math.ceil(WINDOW_STEPS_A_ROUND / window_steps)
        recipe = {"backward_share": 0.3, "window": options.window}
        windowed = trainer_for(
            options, cleanup, "fast", windows * window_steps * all_turns, **recipe
        )
        ours |= {
            FAST: (Ours(fast), steps),
            SHARE: (Ours(share), steps),
            WINDOW: (Ours(windowed), windows),
        }

    dataset = trainer.run.dataset()
    titles = titles_for(trainer.run, dataset)
    stream = SampleStream(dataset, titles.has_article, options.batch_size, HistoryDropout(0), 0)
    batches = list(stream.batches(0, exact_steps))  # those that the exact trainer gets
    baselines = Baselines(options, titles, device, ON_GPU)
    ways = at_their_best(baselines, batches[0])
    for way, windows in ours.values():
        way.take(windows if ON_GPU else 1)

    rounds, memory = defaultdict(list), defaultdict(int)
    for number in range(1, options.rounds + 1):
        same = batches[number * steps : (number + 1) * steps]
        turns = {name: partial(total_work, way, same) for name, way in ways.items()}
        turns |= {name: partial(way.take, windows) for name, (way, windows) in ours.items()}
        for name, turn in turns.items():
            work, held = with_peak(device, turn)
            rounds[name].append(work)
            memory[name] = max(memory[name], held)
            note(f"Round {number}, {name}: {work.rate:,.2f} samples/s")
    busy = {name: way.gpu_busy_share(windows) for name, (way, windows) in ours.items() if ON_GPU}
    return rounds, memory, busy


def report(title: str, rounds: dict[str, list[Work]], memory: dict[str, int]) -> None:
    def over(name: str, baseline: str) -> str:
        pairs = zip(rounds[name], rounds[baseline], strict=True)
        ratios = [ours.rate / theirs.rate for ours, theirs in pairs]
        return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    baselines = (PADDED, LONGEST, DISTINCT, EXACT)
    rows = [
        [
            name,
            f"{median(work.rate for work in works):,.2f}",
            f"{median(work.tokens / work.samples for work in works):,.0f}",
            f"{memory[name] / 1e9:.1f}",
            *(over(name, baseline) for baseline in baselines),
        ]
        for name, works in rounds.items()
    ]
    header = ["Way", "Samples/s", "Tokens a sample", "Peak GB"]
    print_table(title, [*header, *(f"Over {baseline}" for baseline in baselines)], rows)
    print("Peak GB is on top of the weights, the optimizer's state and the cache.")


def main() -> None:
    options = parse()
    with chatter_to_log(), ExitStack() as cleanup:
        rounds, memory, busy = measure(options, cleanup)
    cpu = f"{torch.get_num_threads()} CPU threads, fp32"
    hardware = f"{torch.cuda.get_device_name()}, fp16" if ON_GPU else cpu
    report(
        f"{options.backbone}, {options.trainable_layers or 'all'} layers tuned, batch "
        f"{options.batch_size}, {hardware}: medians of {options.rounds} rounds",
        rounds,
        memory,
    )
    for name, share in busy.items():
        print(f"{name}: the GPU is busy for {share:.0%} of the time.")


if __name__ == "__main__":
    main()
