import numpy as np
import pytest

from bigfair.etl.simulator.world import DAY, World
from support import bigfair, refused


def test_logs_have_the_shape_of_mind():
    world = World(users=10_000, articles=8_000, days=7, seed=0)
    [block] = world.blocks()
    shown = block.impressions
    histories = block.histories.lengths[shown.users]
    assert (histories <= 5).mean() == pytest.approx(0.11, abs=0.015)
    assert histories.mean() == pytest.approx(36.7, abs=2)
    assert shown.candidates.lengths.mean() == pytest.approx(37, abs=2)
    assert shown.clicked.sum() / len(shown.users) == pytest.approx(1.5, abs=0.06)

    clicked = shown.candidates.values[shown.clicked]
    ages = shown.times[shown.candidates.rows[shown.clicked]] - world.published[clicked]
    assert ages.min() > 0
    assert np.median(ages) < DAY
    assert np.sort(np.bincount(clicked))[-400:].sum() > len(clicked) / 2


def test_the_seed_alone_decides_the_logs(tmp_path):
    def logs(name, seed):
        bigfair("simulate", "--out", tmp_path / name, "--users", 50, "--seed", seed)
        return (tmp_path / name / "train" / "behaviors.tsv").read_bytes()

    assert logs("a", 1) == logs("b", 1) != logs("c", 2)
    assert "seed: was 1, now 2" in refused(
        "simulate", "--out", tmp_path / "a", "--users", 50, "--seed", 2
    )
