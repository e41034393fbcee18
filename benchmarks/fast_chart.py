"""Draws speed against AUC for the arms of a study, and prints its figures.

python benchmarks/fast_chart.py STUDY_FOLDER DATASET OUT.svg

Speed is the encoder's arithmetic on DATASET's batches: a token going back costs twice one going
forward. Unlike a clock, that is the same on every machine.
"""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from bigfair.model.titles import Titles
from bigfair.store import Dataset
from bigfair.train.data.backward_draw import BackwardDraw
from bigfair.train.data.samples import HistoryDropout, distinct_news
from bigfair.train.data.stream import SampleStream
from bigfair.train.settings import TrainSettings

STEPS = 96


def arithmetic(dataset: Dataset, settings: TrainSettings) -> int:
    titles = Titles.of(dataset.tokens(dataset.manifest.token_tables[0]))
    lengths, size = titles.tokens.lengths, settings.window_steps
    stream = SampleStream(
        dataset, titles.has_article, 32, HistoryDropout(0), 0, group_by_user=settings.group_by_user
    )
    batches, draw = (
        list(stream.batches(0, STEPS)),
        BackwardDraw(settings.backward_share, 0, lengths),
    )
    total = 0
    for first in range(0, STEPS, size):
        window = batches[first : first + size]
        tokens = lengths[distinct_news(window)]
        total += tokens.sum() + 2 * tokens[draw.weights(window, first) > 0].sum()
    return total


def in_points(figure: dict) -> list[float]:
    return [100 * each for each in (figure["mean"], *figure["interval"])]


def main(study: str, dataset_place: str, out: str) -> None:
    exact, *arms = json.loads((Path(study) / "metrics.json").read_text())["arms"]
    dataset, figure = Dataset.open(dataset_place), Figure((7, 4.6), layout="constrained")
    whole, axes = arithmetic(dataset, TrainSettings(**exact["settings"])), figure.subplots()
    axes.axhline(0, color="black", linewidth=0.8)
    ticks = {1.0: "exact: 1×"}
    for arm in arms:
        if len(arm["seeds"]) < len(exact["seeds"]):
            continue
        speed = whole / arithmetic(dataset, TrainSettings(**arm["settings"]))
        ticks[speed] = arm["variant"].split(", ", 1)[1][:-1] + f": {speed:.1f}×"
        for bucket, colour, shift in (("overall", "#0072B2", -0.03), ("cold", "#D55E00", 0.03)):
            mean, low, high = in_points(arm["against_first"][bucket])
            label = bucket if len(ticks) == 2 else None
            reach = [[mean - low], [high - mean]]
            axes.errorbar(speed + shift, mean, reach, fmt="o", color=colour, label=label)
            print(
                f"{arm['variant']}, {speed:.2f}×, {bucket}: {mean:+.2f} [{low:+.2f}, {high:+.2f}]"
            )
    axes.set_xticks(list(ticks), list(ticks.values()), rotation=35, ha="right")
    axes.set(
        xlabel="Speed over the exact step, by arithmetic", ylabel="Test AUC minus exact (points)"
    )
    axes.legend(frameon=False, loc="upper left")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
