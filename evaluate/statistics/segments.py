"""Each value of a segment against the rest and against the baseline.

Among many values, some would stand out by chance. So the intervals of these differences are widened
until all of a run's hold at once, 95 times in 100.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bigfair.core.ragged import Array
from bigfair.evaluate.results import Difference, JudgedDifference, SegmentValue
from bigfair.evaluate.sources.segments import Segment
from bigfair.evaluate.statistics.counted import Headcount
from bigfair.evaluate.statistics.outcomes import (
    FEWEST_USERS,
    SMALLEST_CHANGE,
    SMALLEST_GAP,
    outcome_of,
)
from bigfair.evaluate.statistics.totals import Estimate, MetricTotals, errors_for_all


@dataclass(frozen=True)
class SegmentTotals:
    segment: Segment
    headcounts: Sequence[tuple[Headcount, Headcount]]  # of each value, and of the rest
    own: MetricTotals
    baseline: MetricTotals | None


@dataclass(frozen=True)
class _Contrast:
    difference: Estimate | None
    readers: int  # on its smaller side, with each logged-out impression as one

    @classmethod
    def of(cls, first: Estimate | None, second: Estimate | None, readers: int) -> "_Contrast":
        return cls(first - second if first and second else None, readers)

    def judged(self, errors: float, margin: float) -> JudgedDifference:
        if self.difference is None:
            return JudgedDifference(outcome="unknown")
        value, interval = self.difference.value, self.difference.within(errors)
        outcome = outcome_of(Difference(difference=value, interval=interval), self.readers, margin)
        return JudgedDifference(difference=value, interval=interval, outcome=outcome)


@dataclass(frozen=True)
class _Value:
    totals: SegmentTotals
    number: int
    against_rest: _Contrast
    like_for_like: _Contrast
    against_baseline: _Contrast | None


def segment_results(
    segments: Sequence[SegmentTotals], metric: str = "auc"
) -> dict[str, list[SegmentValue]]:
    values = [_value(each, n, metric) for each in segments for n in range(len(each.segment.values))]
    for_rest = _errors([value.against_rest for value in values])
    for_baseline = _errors([value.against_baseline for value in values])
    return {
        each.segment.name: [_result(v, for_rest, for_baseline) for v in values if v.totals is each]
        for each in segments
    }


def _errors(contrasts: Sequence[_Contrast | None]) -> float:
    judged = [each for each in contrasts if each and each.readers >= FEWEST_USERS]
    return errors_for_all([each.difference for each in judged if each.difference])


def _value(totals: SegmentTotals, number: int, metric: str) -> _Value:
    own, rest = totals.segment.cells_of(number)
    auc = totals.own.estimate(own.ravel())
    readers, others = (side.readers for side in totals.headcounts[number])
    against_baseline = None
    if totals.baseline:
        ours, theirs = (
            each.estimate(own.ravel(), metric) for each in (totals.own, totals.baseline)
        )
        against_baseline = _Contrast.of(ours, theirs, readers)

    return _Value(
        totals,
        number,
        against_rest=_Contrast.of(auc, totals.own.estimate(rest.ravel()), min(readers, others)),
        like_for_like=_Contrast.of(auc, _as_cold_as(totals.own, own, rest), min(readers, others)),
        against_baseline=against_baseline,
    )


def _as_cold_as(totals: MetricTotals, own: Array, rest: Array) -> Estimate | None:
    """The rest's AUC, if cold impressions were as large a share of theirs as of the value's."""
    counts = [max(totals.weight(cells), 0) for cells in own.T]
    weighed = []
    for count, cells in zip(counts, rest.T, strict=True):
        if count:
            if (auc := totals.estimate(cells)) is None:
                return None
            weighed.append((count / sum(counts), auc))
    if not weighed:
        return None
    draws = np.sum([share * auc.draws for share, auc in weighed], axis=0)
    return Estimate(sum(share * auc.value for share, auc in weighed), draws)


def _result(value: _Value, for_rest: float, for_baseline: float) -> SegmentValue:
    segment, totals = value.totals.segment, value.totals.own
    own, _ = segment.cells_of(value.number)
    readers, others = value.totals.headcounts[value.number]
    auc = totals.estimate(own.ravel())
    is_pool = value.number == len(segment.values) - 1
    return SegmentValue(
        value=segment.values[value.number],
        auc=auc.value if auc else None,
        auc_interval=auc.interval if auc else None,
        impressions=totals.impressions(own.ravel()),
        users=readers.users,
        logged_out_impressions=readers.logged_out_impressions,
        cold_share=readers.cold_share,
        rest_cold_share=others.cold_share,
        pooled_values=segment.pooled_values if is_pool else 0,
        crowded_out=segment.crowded_out if is_pool else 0,
        against_rest=value.against_rest.judged(for_rest, SMALLEST_GAP),
        like_for_like=value.like_for_like.judged(for_rest, SMALLEST_GAP),
        against_baseline=value.against_baseline.judged(for_baseline, SMALLEST_CHANGE)
        if value.against_baseline
        else None,
    )
