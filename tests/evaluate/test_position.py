"""Clicks that fall as 1/position, against the same readers without that fall."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from bigfair import api
from bigfair.core.errors import GateError, InputError
from bigfair.evaluate.gates import check_gates
from bigfair.evaluate.options import RunGates
from support import bigfair, refused

LENGTH = 10
NOISE = {"random": 1_000, "worse": 2, "good": 1, "better": 0.4}
FAVOURS = "favour the model that made the page"


@dataclass
class Site:
    """Each model sees an article's merit through its own noise. The incumbent orders the page."""

    incumbent: str
    impressions: int
    shuffled_share: float = 0
    scrolls: bool = False  # Each reader then looks at everything down to some depth.

    def __post_init__(self):
        rng, shape = np.random.default_rng(0), (self.impressions, LENGTH)
        merit = self.merit = rng.normal(size=shape)
        self.scores = {
            name: merit + noise * rng.normal(size=shape) for name, noise in NOISE.items()
        }
        self.wanted = rng.random(shape) < 1 / (1 + np.exp(2.5 - 1.2 * merit))
        self.shuffled = rng.random((self.impressions, 1)) < self.shuffled_share
        order = np.where(self.shuffled, rng.random(shape), -self.scores[self.incumbent])
        self.position = order.argsort(1).argsort(1) + 1
        patience = rng.random((self.impressions, 1) if self.scrolls else shape)
        self.clicked = self.wanted & (patience < 1 / self.position)

    def table(self, model, biased=True):
        impression = np.repeat(np.arange(self.impressions), LENGTH)
        columns = {
            "impression_id": impression,
            "user_id": impression // 2,
            "history_length": impression // 2 % 12,
            "news_id": impression % 9 * LENGTH + np.tile(np.arange(LENGTH), self.impressions),
            "score": self.scores[model].ravel(),
            "clicked": (self.clicked if biased else self.wanted).ravel(),
            "position": self.position.ravel(),
        }
        if self.shuffled_share:
            columns["shuffled"] = self.shuffled.repeat(LENGTH)
        return pd.DataFrame(columns)

    def audit(self, model, biased=True, **options):
        tables = {
            "scores": self.table(model, biased),
            "baseline": self.table(self.incumbent, biased),
        }
        try:
            return api.audit(**tables, max_auc_drop=0.005, **options).to_dict()
        except GateError as error:
            return error.result.to_dict()


def gain(evaluation):
    return evaluation["comparisons"][0]["overall"]["difference"]


@pytest.mark.slow
@pytest.mark.parametrize(("estimated", "scrolls"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(
    ("incumbent", "model", "decision"),
    [
        ("random", "better", "ship"),
        ("random", "worse", "ship"),
        ("good", "better", "ship"),
        ("good", "worse", "hold"),
        ("good", "random", "hold"),
    ],
)
def test_the_difference_is_within_a_point_of_that_without_the_bias(
    incumbent, model, decision, estimated, scrolls
):
    site = Site(incumbent, 150_000, 0.1 * estimated, scrolls)
    allowed = site.audit(model, position_effect=None if estimated else "1/position")
    site.shuffled_share = 0
    truth, plain = gain(site.audit(model, biased=False)), gain(site.audit(model))
    print(
        f"{incumbent} {model} {estimated}: {100 * truth:.2f} {100 * plain:.2f} {100 * gain(allowed):.2f}"
    )
    assert allowed["decision"] == decision
    assert gain(allowed) == pytest.approx(truth, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("incumbent", "model"), [("random", "better"), ("good", "better"), ("good", "worse")]
)
def test_readers_who_click_exactly_once_leave_a_small_error(incumbent, model):
    """They break the assumption that each look is a chance of its own."""
    site, rng = Site(incumbent, 100_000, shuffled_share=0.2), np.random.default_rng(1)

    def one_of(appeal):
        return np.eye(LENGTH, dtype=bool)[(appeal + rng.gumbel(size=appeal.shape)).argmax(1)]

    site.wanted = one_of(1.2 * site.merit)
    site.clicked = one_of(1.2 * site.merit - np.log(site.position))
    estimated, given = site.audit(model), site.audit(model, position_effect="1/position")
    site.shuffled_share = 0
    truth = gain(site.audit(model, biased=False))
    assert gain(estimated) == pytest.approx(truth, abs=0.015)
    assert gain(given) == pytest.approx(truth, abs=0.03)


@pytest.mark.parametrize("scrolls", [False, True])
def test_a_better_model_that_the_bias_would_hold_is_shipped_and_the_report_says_how(scrolls):
    site = Site("good", 10_000, scrolls=scrolls)
    plain, allowed = site.audit("better"), site.audit("better", position_effect="1/position")
    assert (plain["decision"], allowed["decision"]) == ("hold", "ship")
    low, high = allowed["comparisons"][0]["overall"]["interval"]
    assert low < gain(site.audit("better", biased=False)) < high
    truth = site.audit("better", biased=False)["runs"][1]["checkpoints"][0]["overall"]["auc"]
    assert allowed["runs"][1]["checkpoints"][0]["overall"]["auc"] == pytest.approx(truth, abs=0.025)
    assert sum(FAVOURS in caveat for caveat in plain["caveats"]) == 1
    [how] = allowed["caveats"]
    assert "Position 2 gets 50% of the first's looks and position 5 gets 20%, as given" in how


def test_the_effect_is_estimated_from_the_shuffled_lists_alone():
    site = Site("good", 10_000, shuffled_share=0.3)
    effect = site.audit("better")["position_effect"]
    assert effect["clicks"] == (site.clicked & site.shuffled).sum()
    assert effect["looks"][4] == pytest.approx(1 / 5, rel=0.15)


def test_a_column_of_positions_alone_changes_no_figure_however_it_is_written():
    table = Site("good", 300).table("better")
    without = api.audit(scores=table.drop(columns="position")).to_dict()["runs"]
    for position in (table.position, "slot " + table.position.astype(str)):
        assert api.audit(scores=table.assign(position=position)).to_dict()["runs"] == without


def test_positions_may_count_from_zero_and_an_effect_needs_them(tmp_path):
    table = Site("good", 300).table("better")
    from_1, from_0 = (
        api.audit(scores=table.assign(position=position), position_effect=[1, 0.5, 0.3]).to_dict()
        for position in (table.position, table.position - 1.0)
    )
    assert from_0 == from_1
    stray_0, unknown = (
        api.audit(
            scores=table.assign(position=table.position.mask(table.index == 5, value)),
            position_effect=[1, 0.5],
        ).to_dict()
        for value in (0, None)
    )
    assert stray_0 == unknown
    with pytest.raises(InputError, match="differs within a list"):
        api.audit(
            scores=table.assign(position=table.impression_id % 3 + 1), position_effect=[1, 0.5]
        )
    table.drop(columns="position").to_csv(file := tmp_path / "scores.csv")
    assert "--column position=NAME" in refused(
        "audit", "--scores", file, "--position-effect", "1/position"
    )
    bigfair("audit", "--scores", file, "--out", tmp_path / "report")
    assert (tmp_path / "report" / "report.html").read_text().count(FAVOURS) == 1


def test_a_group_that_the_effect_leaves_nothing_to_rank_passes_no_gate():
    table = Site("good", 500).table("good").eval("keen = user_id < 100")
    evaluation = api.audit(scores=table, baseline=table, by="keen").evaluation
    keen = evaluation.candidate.segments["keen"][1]
    keen.auc = keen.against_baseline.difference = None  # as when its weights add up to less than 0
    [gate] = check_gates(RunGates(max_segment_drop=0.5), evaluation)
    assert not gate.passed
    assert "readers with keen true wanted every article" in gate.finding
