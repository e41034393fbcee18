"""Times the real trainer against three baselines, interleaved, on a dataset's batches.

On a GPU it runs in fp16. It needs no Spark.
"""

# ruff: noqa: E402
import argparse
import itertools
import math
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from statistics import median

from bigfair.core.process import let_idle_threads_sleep

let_idle_threads_sleep()  # as the command does, before torch loads

import torch
from torch.nn.attention import SDPBackend

from bigfair.core.console import chatter_to_log, note, print_table
from bigfair.store.location import Location
from bigfair.train.data.stream import SampleStream
from bigfair.train.job import open_trainer
from bigfair.train.presets import resolve_settings
from bigfair.train.runs import titles_for
from bigfair.train.settings import USUAL_BATCH, TrainSettings
from ways import Baselines, Ours, Work

ON_GPU = torch.cuda.is_available()
# Flash attention takes no mask. On a CPU torch chooses.
KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]
LARGE_BATCH = 256
TRIAL_STEPS = 2 if ON_GPU else 1


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("dataset", help="what `bigfair etl` wrote, with the backbone's tokens")
    add("--backbone", default="google-bert/bert-base-uncased")
    add("--trainable-layers", type=int, help="tune only the top N layers")
    add("--lora-rank", type=int, default=0, help="tune them by adapters")
    add(
        "--preset",
        default="paper",
        help="`fast` has the baselines at its batch size and the paper's",
    )
    add("--batch-size", type=int, nargs="+", default=[None], help="each gets a table")
    add("--rounds", type=int, default=3)
    return parser.parse_args()


def steps_a_round(batch_size: int) -> int:
    """A GPU's step is too short to time alone."""
    return (3 if batch_size >= LARGE_BATCH else 20) if ON_GPU else 1


def at_their_best(baselines: Baselines, trials: list) -> dict:
    """Each baseline gets the attention kernel, and the size of its pieces, that suit it here."""
    size = len(trials[0])
    timed = min(size, LARGE_BATCH if ON_GPU else 8)
    samples_at_once = {min(timed, each) for each in ((32, 64) if ON_GPU else (1, 2))}
    by_samples = [{"at_once": each, "timed": timed} for each in samples_at_once]
    recomputed = [0.0] if size < LARGE_BATCH else [0.0, 0.5, 1.0] if ON_GPU else [1.0]
    by_titles = [
        {"at_once": at_once, "recomputed": share}
        for at_once, share in itertools.product((512, 2_048) if ON_GPU else (32, 64), recomputed)
    ]
    ways = {}
    for name, way, choices in (
        ("Padded", baselines.every_slot, by_samples),
        ("Padded to the longest", baselines.to_longest, by_samples),
        ("SpeedyFeed-style", baselines.distinct_titles, by_titles),
    ):
        time = partial(seconds_when_warm, baselines, trials if ON_GPU else [trials[0][:2]] * 2)
        kernels = KERNELS if ON_GPU else [None]
        sized = min((partial(way, kernel=kernels[0], **each) for each in choices), key=time)
        ways[name] = min((partial(sized, kernel=kernel) for kernel in kernels), key=time)
        note(f"{name} is fastest with {ways[name].keywords}")
    return ways


def seconds_when_warm(baselines: Baselines, trials: list, way) -> float:
    """On other batches than it warmed up with, since a kernel may have to plan for each shape."""
    try:
        baselines.take(way, trials[:1])
        return baselines.take(way, trials[1:]).seconds
    except torch.OutOfMemoryError:
        return math.inf


def measure(options, batch_size: int | None, cleanup: ExitStack):
    """Each way's work in each round, and the time that ours keep a GPU busy."""
    names = ("backbone", "trainable_layers", "lora_rank")
    flags = {name: getattr(options, name) for name in names} | {"batch_size": batch_size}
    flags |= {"max_steps": 10_000, "eval_every": 10_000, "epochs": 10_000, "fewest_steps": 0}
    flags |= {"compile": ON_GPU}
    settings = resolve_settings(options.preset, None, flags)
    run = Location.of(cleanup.enter_context(tempfile.TemporaryDirectory()))
    trainer = cleanup.enter_context(open_trainer(options.dataset, run, settings))
    size, steps = settings.batch_size, steps_a_round(settings.batch_size)
    ours = {"Ours, plain": Ours(trainer, recorded={})}
    if trainer.recorded:
        ours["Ours, replayed"] = Ours(trainer, trainer.recorded)

    dataset = trainer.run.dataset()
    titles = titles_for(trainer.run, dataset)
    baselines, turns = Baselines(options, titles, trainer.ranks.device), {}
    for each in dict.fromkeys([size] if options.preset == "paper" else [USUAL_BATCH, size]):
        stream = SampleStream(
            dataset, titles.has_article, TrainSettings(batch_size=each, drop_ratio=0)
        )
        whole = (samples for samples in stream.batches(0, 10_000) if len(samples) == each)
        # Beside a large batch, one small one would be luck.
        count = max(steps_a_round(each), min(8, size // each))
        trials = list(itertools.islice(whole, 1 + TRIAL_STEPS))
        by_round = [list(itertools.islice(whole, count)) for _ in range(options.rounds)]
        for name, way in at_their_best(baselines, trials).items():
            turns[name, each] = [partial(baselines.take, way, batches) for batches in by_round]
    for name, way in ours.items():
        way.take(steps)
        turns[name, size] = [partial(way.take, steps)] * options.rounds

    rounds = defaultdict(list)
    for number in range(options.rounds):
        for key, takes in turns.items():
            rounds[key].append(takes[number]())
            note(f"Round {number + 1}, {key[0]}: {rounds[key][-1].rate:,.2f} samples/s")
    return rounds, {name: way.gpu_work(steps) for name, way in ours.items() if ON_GPU}


def report(title: str, rounds: dict[tuple[str, int], list[Work]], on_gpu: dict[str, Work]) -> None:
    rates = {key: median(work.rate for work in works) for key, works in rounds.items()}
    baselines = sorted((key for key in rounds if not key[0].startswith("Ours")), key=rates.get)
    strongest = dict(sorted({size: (name, size) for name, size in baselines}.items()))

    def over(key: tuple[str, int], baseline: tuple[str, int]) -> str:
        pairs = zip(rounds[key], rounds[baseline], strict=True)
        ratios = [ours.rate / theirs.rate for ours, theirs in pairs]
        return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    rows = [
        [
            name,
            f"{rates[name, size]:,.2f}",
            f"{median(work.tokens / work.samples for work in works):,.0f}",
            f"{size:,}",
            *(over((name, size), baseline) for baseline in strongest.values()),
            f"{rates[name, size] / on_gpu[name].rate:.0%}" if name in on_gpu else "",
        ]
        for (name, size), works in rounds.items()
    ]
    ratios = [f"Over the strongest at {size:,}" for size in strongest]
    print_table(title, ["Way", "Samples/s", "Tokens a sample", "Batch", *ratios, "GPU busy"], rows)


def main() -> None:
    options = parse()
    cpu = f"{torch.get_num_threads()} CPU threads, fp32"
    hardware = f"{torch.cuda.get_device_name()}, fp16" if ON_GPU else cpu
    for batch_size in options.batch_size:
        with chatter_to_log(), ExitStack() as cleanup:
            rounds, on_gpu = measure(options, batch_size, cleanup)
        report(
            f"{options.backbone}, {options.trainable_layers or 'all'} layers tuned, "
            f"{hardware}: medians of {options.rounds} rounds",
            rounds,
            on_gpu,
        )


if __name__ == "__main__":
    main()
