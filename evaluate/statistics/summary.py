"""From totals to results: metrics by bucket, the chosen checkpoints, unfairness and differences."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from bigfair.core.errors import InputError
from bigfair.core.metrics import HEAVY_AND_COLD, METRICS
from bigfair.evaluate.results import (
    BucketResult,
    CheckpointResult,
    Comparison,
    Difference,
    Evaluation,
    Example,
    ExampleRanking,
    Harm,
    HeldOut,
    HistoryResult,
    RunEvaluation,
    SegmentValue,
    WhatIf,
    WhatIfPoint,
)
from bigfair.evaluate.sources.scope import Scope
from bigfair.evaluate.sources.segments import Buckets
from bigfair.evaluate.statistics.counted import Audience, CountedScores
from bigfair.evaluate.statistics.outcomes import FEWEST_USERS
from bigfair.evaluate.statistics.scored import Scored, auc_by_step, best_step, unfairness
from bigfair.evaluate.statistics.segments import SegmentTotals, segment_results
from bigfair.evaluate.statistics.totals import Estimate, MetricTotals, errors_for_all
from bigfair.evaluate.statistics.variety import variety_of


def summarize(
    scope: Scope,
    first: CountedScores,
    models: Sequence[Scored],
    popularity: MetricTotals | None = None,
) -> Evaluation:
    """Each model's results, and how each later one differs from the first. `first` has the users."""
    buckets, (baseline, *others) = scope.plan.buckets, models
    runs = [
        _run_result(model, None if model is baseline else baseline, scope, first, popularity)
        for model in models
    ]
    comparisons = [_comparison(model, baseline, scope) for model in others]
    alone = None
    if popularity:
        alone = {
            name: BucketResult(**_measured(popularity, cells, first.audience()))
            for name, cells in buckets.named.items()
        }
    first_day, last_day = scope.days or (None, None)
    return Evaluation(
        data=scope.data,
        split=scope.split,
        first_day=first_day,
        last_day=last_day,
        cold_threshold=buckets.cold_threshold,
        metric=scope.metric,
        position_effect=scope.plan.position_effect,
        caveats=list(scope.caveats),
        runs=runs,
        comparisons=comparisons,
        popularity_alone=alone,
        examples=_examples(scope, [models[-1], baseline]),
    )


def difference(first: Estimate | None, second: Estimate | None) -> Difference:
    if first is None or second is None:
        return Difference()
    return Difference(difference=(first - second).value, interval=(first - second).interval)


def _comparison(model: Scored, baseline: Scored, scope: Scope) -> Comparison:
    ours, theirs = (each.totals[each.selected_step] for each in (model, baseline))
    metrics = {metric: _differences(ours, theirs, scope.plan.buckets, metric) for metric in METRICS}
    return Comparison(
        run=model.name, baseline=baseline.name, metrics=metrics, **metrics[scope.metric]
    )


def _differences(
    first: MetricTotals, second: MetricTotals, buckets: Buckets, metric: str = "auc"
) -> dict[str, Difference]:
    return {
        name: difference(first.estimate(cells, metric), second.estimate(cells, metric))
        for name, cells in buckets.named.items()
    }


def _run_result(
    model: Scored,
    baseline: Scored | None,
    scope: Scope,
    first: CountedScores,
    popularity: MetricTotals | None,
) -> RunEvaluation:
    buckets, audience, selected = scope.plan.buckets, first.audience(), model.selected_step
    overall, heavy, cold = (auc_by_step(model.totals, cells) for cells in buckets.named.values())
    best_overall = best_step(overall)
    if best_overall is None and model.totals[selected].impressions(slice(None)):
        raise InputError(
            f"{model.name}: by the effect of position, these clicks mean that readers wanted every "
            "article, so there is nothing to rank.\nGive more impressions, or a weaker --position-effect."
        )
    if best_overall is None:
        raise InputError(
            f"{model.name}: no impression has both a click and a non-click, so there is nothing to "
            "measure.\nEvaluate data that holds all that was shown, not only what was clicked."
        )
    papers, exposure = unfairness(overall, cold), model.selected.exposure()
    segments, logged_out = _segments(model, baseline, scope, first)
    return RunEvaluation(
        name=model.name,
        settings=dict(model.settings),
        checkpoints=[
            _checkpoint_result(step, totals, buckets, audience)
            for step, totals in sorted(model.totals.items())
        ],
        files=list(model.files),
        best_overall_step=best_overall,
        best_cold_step=best_step(cold),
        unfairness=papers.value if papers else None,
        unfairness_interval=papers.interval if papers else None,
        selected_step=selected,
        selected_because=model.selected_because,
        gap=difference(heavy.get(selected), cold.get(selected)),
        held_out=_held_out(model, cold, buckets),
        what_if=_what_if(model, buckets, audience),
        signals={
            group: _differences(model.totals[model.what_if_step], without, buckets)
            for group, without in model.without.items()
        },
        against_popularity=_differences(model.totals[selected], popularity, buckets)
        if popularity
        else None,
        segments=segments,
        logged_out=logged_out,
        variety=variety_of(exposure, scope) if exposure else None,
        front_page=model.front_page,
    )


def _segments(
    model: Scored, baseline: Scored | None, scope: Scope, first: CountedScores
) -> tuple[dict[str, list[SegmentValue]], SegmentValue | None]:
    """Those that were asked for, and the logged-out impressions."""
    totals = [
        SegmentTotals(
            segment,
            first.headcounts(number),
            model.selected.totals(number),
            baseline.selected.totals(number) if baseline else None,
        )
        for number, segment in enumerate(scope.plan.segments, 1)
    ]
    if not scope.has_logged_out:
        return segment_results(totals, scope.metric), None
    [apart] = segment_results(totals[-1:], scope.metric).values()
    logged_out = next(value for value in apart if value.value == "true")
    return segment_results(totals[:-1], scope.metric), logged_out


def _what_if(model: Scored, buckets: Buckets, audience: Audience) -> WhatIf | None:
    cells = buckets.named["heavy"]
    heavy = auc_by_step(model.what_if, cells)
    if not heavy:
        return None
    whole = max(heavy)
    return WhatIf(
        step=model.what_if_step,
        impressions=model.what_if[whole].impressions(cells),
        curve=[
            WhatIfPoint(
                clicks=clicks,
                auc=auc.value,
                auc_interval=auc.interval,
                loss=difference(heavy[whole], auc),
            )
            for clicks, auc in heavy.items()
        ],
        harm=_harm(heavy) if audience.users(cells) >= FEWEST_USERS else None,
    )


def _harm(auc_by_clicks: Mapping[int, Estimate]) -> Harm | None:
    """Every pair of the curve's points is tried, so the intervals must hold for all at once."""
    losses = {
        (fewer, more): auc_by_clicks[fewer] - auc_by_clicks[more]
        for fewer, more in itertools.combinations(sorted(auc_by_clicks), 2)
    }
    errors = errors_for_all(list(losses.values()))
    clear = [pair for pair, loss in losses.items() if loss.within(errors)[0] > 0]
    if not clear:
        return None
    fewer, more = max(clear, key=lambda pair: losses[pair].value)
    loss = losses[fewer, more]
    interval = loss.within(errors)
    return Harm(
        clicks=more, fewer_clicks=fewer, loss=Difference(difference=loss.value, interval=interval)
    )


def _held_out(model: Scored, cold: Mapping[int, Estimate], buckets: Buckets) -> HeldOut | None:
    """Both checkpoints are chosen on validation, and measured on the evaluated split."""
    for_all = best_step(auc_by_step(model.validation, buckets.named["overall"]))
    for_cold = best_step(auc_by_step(model.validation, buckets.named["cold"]))
    if for_all is None:
        return None
    loss = Difference()
    if for_cold is not None and len(cold) > 1:
        loss = difference(cold[for_cold], cold[model.selected_step])
    return HeldOut(
        best_overall_step=for_all,
        best_cold_step=for_cold,
        unfairness=loss.difference,
        interval=loss.interval,
    )


def _measured(totals: MetricTotals, cells: slice, audience: Audience) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "impressions": totals.impressions(cells),
        "users": audience.users(cells),
        "logged_out_impressions": audience.logged_out(cells),
    }
    for metric in METRICS:
        estimate = totals.estimate(cells, metric)
        fields[metric] = estimate.value if estimate else None
        fields[f"{metric}_interval"] = estimate.interval if estimate else None
    return fields


def _checkpoint_result(
    step: int, totals: MetricTotals, buckets: Buckets, audience: Audience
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


def _examples(scope: Scope, models: Sequence[Scored]) -> list[Example]:
    examples = [
        Example(
            bucket=HEAVY_AND_COLD[reader.history_length <= scope.plan.buckets.cold_threshold],
            history_length=reader.history_length,
            latest_clicks=list(reader.latest_clicks),
            candidates=reader.candidates,
            rankings=_rankings(scope, models, number),
            reader_group=reader.group,
        )
        for number, reader in enumerate(scope.readers)
    ]
    return sorted(examples, key=lambda example: example.history_length)


def _rankings(scope: Scope, models: Sequence[Scored], number: int) -> list[ExampleRanking]:
    news_by_run = {model.name: model.selected.example(number, scope.titles) for model in models}
    return [ExampleRanking(run=run, news=news) for run, news in news_by_run.items() if news]
