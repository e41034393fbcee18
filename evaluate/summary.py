"""From totals to results: metrics by bucket, the chosen checkpoints, unfairness and differences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from bigfair.core.errors import InputError
from bigfair.core.metrics import METRICS
from bigfair.evaluate.buckets import Buckets
from bigfair.evaluate.results import (
    BucketResult,
    CheckpointResult,
    Comparison,
    Difference,
    Evaluation,
    HeldOut,
    HistoryResult,
    RunResult,
    WhatIf,
    WhatIfPoint,
)
from bigfair.evaluate.totals import Audience, Estimate, Totals
from bigfair.evaluate.unfairness import best_step, unfairness
from bigfair.evaluate.verdicts import judge


@dataclass(frozen=True)
class Scored:
    """A model's totals by step, on the evaluated split and, if there is one, on validation."""

    name: str
    totals: Mapping[int, Totals]
    validation: Mapping[int, Totals] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    chosen_step: int | None = None  # to be selected, in the place of the best overall
    what_if: Mapping[int, Totals] = field(default_factory=dict)  # by the clicks that were left
    what_if_step: int = 0


def summarize(
    models: Sequence[Scored],
    buckets: Buckets,
    audience: Audience,
    data: str,
    split: str | None = None,
    caveats: Sequence[str] = (),
    popularity: Totals | None = None,
) -> Evaluation:
    """Each model's results, and how each later one differs from the first."""
    runs = [_run_result(model, buckets, audience) for model in models]
    baseline, *others = (m.totals[run.selected_step] for m, run in zip(models, runs, strict=True))
    comparisons = [
        Comparison(
            run=run.name,
            baseline=runs[0].name,
            **{
                name: difference(totals.estimate(cells), baseline.estimate(cells))
                for name, cells in buckets.named.items()
            },
        )
        for run, totals in zip(runs[1:], others, strict=True)
    ]
    alone = None
    if popularity:
        alone = {
            name: BucketResult(**_measured(popularity, cells, audience))
            for name, cells in buckets.named.items()
        }
    return Evaluation(
        data=data,
        split=split,
        cold_threshold=buckets.cold_threshold,
        caveats=list(caveats),
        runs=runs,
        comparisons=comparisons,
        popularity_alone=alone,
        verdicts=judge(runs, comparisons),
    )


def difference(first: Estimate | None, second: Estimate | None) -> Difference:
    if first is None or second is None:
        return Difference()
    return Difference(difference=(first - second).value, interval=(first - second).interval)


def _auc_by_step(totals: Mapping[int, Totals], cells: slice) -> dict[int, Estimate]:
    return {step: auc for step, each in totals.items() if (auc := each.estimate(cells))}


def _run_result(model: Scored, buckets: Buckets, audience: Audience) -> RunResult:
    overall, heavy, cold = (_auc_by_step(model.totals, cells) for cells in buckets.named.values())
    best_overall = best_step(overall)
    if best_overall is None:
        raise InputError(
            f"{model.name}: no impression has both a click and a non-click, so there is nothing to "
            "measure.\nEvaluate data that holds all that was shown, not only what was clicked."
        )
    held_out = _held_out(model.validation, cold, buckets)
    selected = model.chosen_step or (held_out.best_overall_step if held_out else best_overall)
    papers = unfairness(overall, cold)
    return RunResult(
        name=model.name,
        settings=dict(model.settings),
        checkpoints=[
            _checkpoint_result(step, totals, buckets, audience)
            for step, totals in sorted(model.totals.items())
        ],
        best_overall_step=best_overall,
        best_cold_step=best_step(cold),
        unfairness=papers.value if papers else None,
        unfairness_interval=papers.interval if papers else None,
        selected_step=selected,
        gap=difference(heavy.get(selected), cold.get(selected)),
        held_out=held_out,
        what_if=_what_if(model, buckets),
    )


def _what_if(model: Scored, buckets: Buckets) -> WhatIf | None:
    heavy = _auc_by_step(model.what_if, buckets.named["heavy"])
    if not heavy:
        return None
    whole = max(heavy)
    return WhatIf(
        step=model.what_if_step,
        impressions=model.what_if[whole].impressions(buckets.named["heavy"]),
        curve=[
            WhatIfPoint(
                clicks=clicks,
                auc=auc.value,
                auc_interval=auc.interval,
                loss=difference(heavy[whole], auc),
            )
            for clicks, auc in heavy.items()
        ],
    )


def _held_out(
    validation: Mapping[int, Totals], cold: Mapping[int, Estimate], buckets: Buckets
) -> HeldOut | None:
    """Choose both checkpoints on validation, and measure them on the evaluated split."""
    for_all = best_step(_auc_by_step(validation, buckets.named["overall"]))
    for_cold = best_step(_auc_by_step(validation, buckets.named["cold"]))
    if for_all is None:
        return None
    loss = Difference()
    if for_cold is not None and len(cold) > 1:
        loss = difference(cold[for_cold], cold[for_all])
    return HeldOut(
        best_overall_step=for_all,
        best_cold_step=for_cold,
        unfairness=loss.difference,
        interval=loss.interval,
    )


def _measured(totals: Totals, cells: slice, audience: Audience) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "impressions": totals.impressions(cells),
        "users": audience.users(cells),
    }
    for metric in METRICS:
        estimate = totals.estimate(cells, metric)
        fields[metric] = estimate.value if estimate else None
        fields[f"{metric}_interval"] = estimate.interval if estimate else None
    return fields


def _checkpoint_result(
    step: int, totals: Totals, buckets: Buckets, audience: Audience
) -> CheckpointResult:
    measured = partial(_measured, totals, audience=audience)
    return CheckpointResult(
        step=step,
        skipped_impressions=totals.rows - totals.impressions(buckets.named["overall"]),
        by_history=[
            HistoryResult(min=shortest, max=longest, **measured(buckets.between(shortest, longest)))
            for shortest, longest in buckets.history_ranges
        ],
        **{name: BucketResult(**measured(cells)) for name, cells in buckets.named.items()},
    )
