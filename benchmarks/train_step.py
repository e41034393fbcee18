"""Times ways to train PLM-NR, interleaved, on real MIND batches. On a GPU it runs in fp16.

It needs only torch, transformers and pyarrow: no Spark, no DeepSpeed, and no install.
"""

import argparse
import sys
from collections import defaultdict
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from types import ModuleType

if not find_spec("bigfair"):  # Then it is the clone that this file lies in, under any name.
    sys.modules["bigfair"] = package = ModuleType("bigfair")
    package.__path__ = [str(Path(__file__).resolve().parents[1])]

import torch
from mind_batches import MindBatches
from peaks import matmul_peak, with_peak
from ways import Ours, Padded, Setup, Work

from bigfair.core.console import note, print_table
from bigfair.train.distributed.devices import choose_device

PADDED, DISTINCT, EXACT, FAST = "Padded", "SpeedyFeed-style", "Ours, exact", "Ours, fast"
# A GPU gains nothing from these, so the baselines that have them tell more about one.
KERNELS = " + our CPU kernels"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("mind", type=Path, help="a folder with MIND's behaviors.tsv and news.tsv")
    add("--backbone", default="google-bert/bert-base-uncased")
    add("--trainable-layers", type=int, help="tune only the top N layers")
    add("--batch-size", type=int, default=32)
    add("--window", type=int, default=1_024, help="samples for each update of the fast encoder")
    add("--rounds", type=int, default=3)
    add("--fp16", action="store_true", help="on a CPU too, which only checks that it runs")
    return parser.parse_args()


def tuned_baselines(padded: Padded, samples, on_gpu: bool, suffix: str = "") -> dict:
    """Each baseline gets the size of piece that is fastest for it here."""
    timed = len(samples) if on_gpu else min(8, len(samples))
    trial = samples[: timed if on_gpu else 2]

    def best(way, sizes) -> int:
        way(sizes[-1])  # to warm up
        return min(sizes, key=lambda size: way(size).seconds)

    at_once = best(partial(padded.every_slot, trial, len(trial)), (8, 16) if on_gpu else (1, 2))
    titles = best(partial(padded.distinct_titles, trial), (512, 4096) if on_gpu else (32, 64, 128))
    note(f"{PADDED}{suffix} takes {at_once} samples at a time, and {DISTINCT} {titles} titles")
    return {
        PADDED + suffix: partial(padded.every_slot, timed=timed, at_once=at_once),
        DISTINCT + suffix: partial(padded.distinct_titles, at_once=titles),
    }


def report(title: str, rounds: dict[str, list[Work]], memory: dict[str, int], peak: float) -> None:
    def rates(name: str) -> list[float]:
        return [work.samples / work.seconds for work in rounds[name]]

    def over(name: str, baseline: str) -> str:
        ratios = [a / b for a, b in zip(rates(name), rates(baseline), strict=True)]
        return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    rows = [
        [
            name,
            f"{median(rates(name)):,.2f}",
            f"{median(work.tokens / work.samples for work in works):,.0f}",
            f"{memory[name] / 1e9:.1f}",
            f"{median(work.operations / work.seconds for work in works) / peak:.0%}",
            over(name, PADDED),
            over(name, DISTINCT),
        ]
        for name, works in rounds.items()
    ]
    header = ["Way", "Samples/s", "Tokens a sample", "Peak GB", "Of matmul peak"]
    print_table(title, [*header, f"Over {PADDED}", f"Over {DISTINCT}"], rows)
    print("Peak GB is on top of the weights, the optimizer's state and the cache.")
    for baseline in (name for name in rounds if name.endswith(KERNELS)):
        print(f"Over {baseline}: exact {over(EXACT, baseline)}, fast {over(FAST, baseline)}")


def main() -> None:
    options, device = parse(), choose_device(0)
    on_gpu, size = device.type == "cuda", options.batch_size
    setup = Setup(options.backbone, options.trainable_layers, device, on_gpu or options.fp16)
    log = MindBatches(options.mind, options.backbone)
    batches = log.typical(options.rounds, size)
    window = log.first(max(1, options.window // size), size, group_by_user=True)

    ours = Ours(setup, log.titles, batches + window)
    started = setup.now()
    ours.exact(batches[0]), ours.fast(window if on_gpu else [window[0][:2]])
    warming = setup.now() - started
    ways = tuned_baselines(Padded(setup, log.titles), batches[0], on_gpu)
    if not on_gpu:
        helped = Padded(setup, log.titles, our_kernels=True)
        ways |= tuned_baselines(helped, batches[0], on_gpu, KERNELS)
    ways |= {EXACT: ours.exact, FAST: lambda _: ours.fast(window)}

    rounds, memory, outside, peak = defaultdict(list), defaultdict(int), [], 0.0
    for number, samples in enumerate(batches, 1):
        peak = max(peak, matmul_peak(setup))
        # The short exact step runs on both sides of the baselines, so that a drift cancels.
        first = ours.exact(samples)
        for name, way in ways.items():
            work, held = with_peak(device, partial(way, samples))
            if name == EXACT:
                work = replace(work, seconds=(first.seconds + work.seconds) / 2)
                outside.append(ours.seconds_outside_encoder(samples) / work.seconds)
            rounds[name].append(work)
            memory[name] = max(memory[name], held)
            note(f"Round {number}, {name}: {work.samples / work.seconds:,.2f} samples/s")

    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    report(
        f"{options.backbone}, {options.trainable_layers or 'all'} layers tuned, batch {size}, "
        f"{hardware}, {'fp16' if setup.half else 'fp32'}: medians of {options.rounds} rounds",
        rounds,
        memory,
        peak,
    )
    print(f"The matrix-multiply peak is {peak / 1e9:,.0f} GFLOP/s.")
    print(f"The encoder and optimizer take {1 - median(outside):.1%} of an exact step.")
    print(f"Not counted: {warming:.0f} s for our first steps.")
    if ours.cache_seconds:
        print(f"Not counted: {ours.cache_seconds:.0f} s to cache {ours.cached_titles:,} titles.")


if __name__ == "__main__":
    main()
