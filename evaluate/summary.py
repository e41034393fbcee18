"""From sums to results: metrics by bucket, the chosen checkpoints, unfairness and differences."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text
from bigfair.core.metrics import METRICS
from bigfair.core.ragged import Ragged
from bigfair.evaluate.bootstrap import (
    FEWEST_USERS,
    SMALLEST_CHANGE,
    Estimate,
    MetricTotals,
    auc_by_step,
    best_step,
    difference,
    errors_for_all,
    mean_over_users,
    outcome_of,
    unfairness,
)
from bigfair.evaluate.counted import MOST_FREQUENT, CountedScores, segment_results
from bigfair.evaluate.plan import Buckets, Scope
from bigfair.evaluate.results import (
    BucketResult,
    CheckpointResult,
    Comparison,
    Difference,
    Evaluation,
    Example,
    ExampleRanking,
    FrontPage,
    Harm,
    HeldOut,
    HistoryResult,
    HitRate,
    JudgedDifference,
    ListShape,
    RunEvaluation,
    WhatIf,
    WhatIfPoint,
)
from bigfair.store.location import Location, Place
from bigfair.store.tables import FRONT_PAGE_PLACES

Totals = Mapping[Any, MetricTotals]


@dataclass(frozen=True)
class Scored:
    """A recommender's sums at each checkpoint, and the choice among those."""

    name: str
    totals: Totals  # by step, on the evaluated split
    selected_step: int
    selected_because: str
    selected: CountedScores
    selected_by_option: bool = False
    validation: Totals = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    parameters: int | None = None
    files: Sequence[str] = ()  # if each step came as one
    what_if: Totals = field(default_factory=dict)  # by the clicks that were left
    without: Totals = field(default_factory=dict)  # by the group that a ranker lacked
    what_if_step: int = 0  # which both of those are of
    front_page: FrontPage | None = None

    @classmethod
    def of_files(cls, names: Sequence[str], counted: Sequence[CountedScores]) -> "Scored":
        """Successive checkpoints, with no validation to select by. It takes the selected one's name."""
        totals = {step: each.totals() for step, each in enumerate(counted, 1)}
        step = best_step(auc_by_step(totals, slice(None))) or 1
        because = "the only one"
        if len(names) > 1:
            because = f"the best of {len(names)} files for all readers, on this very data"
        return cls(names[step - 1], totals, step, because, counted[step - 1], files=names)


def short_names(places: Sequence[Place]) -> list[str]:
    """Their last parts, or whole paths where those would be ambiguous."""
    locations = [Location.of(place) for place in places]
    names = [location.name for location in locations]
    if len(set(names)) < len(names):
        names = [str(location) for location in locations]
    return [name + " (again)" * names[:place].count(name) for place, name in enumerate(names)]


def summarize(
    scope: Scope,
    first: CountedScores,
    models: Sequence[Scored],
    popularity: MetricTotals | None = None,
) -> Evaluation:
    """Each model's results, and how each later one differs from the first. `first` has the users."""
    buckets, (baseline, *others) = scope.plan.buckets, models
    first_day, last_day = scope.days or (None, None)
    return Evaluation(
        data=scope.data,
        split=scope.split,
        first_day=first_day,
        last_day=last_day,
        cold_threshold=buckets.cold_threshold,
        metric=scope.metric,
        position_effect=scope.plan.position_effect,
        caveats=[*scope.caveats, *scope.notes],
        notes=list(scope.notes),
        runs=[_run_result(model, baseline, scope, first, popularity) for model in models],
        comparisons=[_comparison(model, baseline, first, scope.metric) for model in others],
        popularity_alone=_by_bucket(popularity, first) if popularity else None,
        examples=_examples(scope, [models[-1], baseline]),
    )


def _comparison(model: Scored, baseline: Scored, first: CountedScores, metric: str) -> Comparison:
    ours, theirs = (each.totals[each.selected_step] for each in (model, baseline))
    metrics = {each: _changes(ours, theirs, first, each) for each in METRICS}
    return Comparison(run=model.name, baseline=baseline.name, metrics=metrics, **metrics[metric])


def _changes(
    ours: MetricTotals, theirs: MetricTotals, first: CountedScores, metric: str = "auc"
) -> dict[str, JudgedDifference]:
    changes = {}
    for name, cells in first.plan.buckets.named.items():
        change = difference(ours.estimate(cells, metric), theirs.estimate(cells, metric))
        outcome = outcome_of(change, sum(first.audience(cells).values()), SMALLEST_CHANGE)
        changes[name] = JudgedDifference(**dict(change), outcome=outcome)
    return changes


def _run_result(
    model: Scored,
    baseline: Scored,
    scope: Scope,
    first: CountedScores,
    popularity: MetricTotals | None,
) -> RunEvaluation:
    buckets, selected = scope.plan.buckets, model.selected_step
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
    papers, numbers = unfairness(overall, cold), list(range(1, len(scope.plan.segments) + 1))
    sides = first, model.selected, None if model is baseline else baseline.selected, scope.metric
    logged_out = None
    if scope.has_logged_out:
        [values] = segment_results([numbers.pop()], *sides).values()
        logged_out = next(value for value in values if value.value == "true")
    return RunEvaluation(
        name=model.name,
        settings=dict(model.settings),
        checkpoints=[
            _checkpoint_result(step, totals, first) for step, totals in sorted(model.totals.items())
        ],
        files=list(model.files),
        best_overall_step=best_overall,
        best_cold_step=best_step(cold),
        unfairness=papers.value if papers else None,
        unfairness_interval=papers.interval if papers else None,
        selected_step=selected,
        selected_because=model.selected_because,
        selected_by_option=model.selected_by_option,
        gap=difference(heavy.get(selected), cold.get(selected)),
        held_out=_held_out(model, cold, buckets),
        what_if=_what_if(model, first),
        signals={
            group: _changes(model.totals[model.what_if_step], without, first)
            for group, without in model.without.items()
        },
        against_popularity=_changes(model.totals[selected], popularity, first)
        if popularity
        else None,
        segments=segment_results(numbers, *sides),
        logged_out=logged_out,
        variety=model.selected.variety(scope),
        front_page=model.front_page,
    )


def _what_if(model: Scored, first: CountedScores) -> WhatIf | None:
    cells = first.plan.buckets.named["heavy"]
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
        harm=_harm(heavy) if first.audience(cells)["users"] >= FEWEST_USERS else None,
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
    valid = {name: auc_by_step(model.validation, cells) for name, cells in buckets.named.items()}
    if (for_all := best_step(valid["overall"])) is None:
        return None
    held_out = HeldOut(best_overall_step=for_all, best_cold_step=best_step(valid["cold"]))
    if (for_cold := held_out.best_cold_step) is not None and len(cold) > 1:
        loss = difference(cold[for_cold], cold[model.selected_step])
        held_out.unfairness, held_out.interval = loss.difference, loss.interval
        held_out.heavy_loss = difference(*map(valid["heavy"].get, (for_all, for_cold))).difference
    return held_out


def _measured(totals: MetricTotals, cells: slice, first: CountedScores) -> dict[str, Any]:
    fields: dict[str, Any] = {"impressions": totals.impressions(cells), **first.audience(cells)}
    for metric in METRICS:
        estimate = totals.estimate(cells, metric)
        fields[metric] = estimate.value if estimate else None
        fields[f"{metric}_interval"] = estimate.interval if estimate else None
    return fields


def _by_bucket(totals: MetricTotals, first: CountedScores) -> dict[str, BucketResult]:
    named = first.plan.buckets.named
    return {name: BucketResult(**_measured(totals, cells, first)) for name, cells in named.items()}


def _checkpoint_result(step: int, totals: MetricTotals, first: CountedScores) -> CheckpointResult:
    buckets = first.plan.buckets
    return CheckpointResult(
        step=step,
        skipped_impressions=totals.rows - totals.impressions(slice(None)),
        by_history=[
            HistoryResult(min=low, max=high, **_measured(totals, buckets.between(low, high), first))
            for low, high in buckets.history_ranges
        ],
        **_by_bucket(totals, first),
    )


def _examples(scope: Scope, models: Sequence[Scored]) -> list[Example]:
    examples = []
    for number, example in enumerate(scope.examples):
        by_run = {model.name: model.selected.example(number, scope.titles) for model in models}
        rankings = [ExampleRanking(run=run, news=news) for run, news in by_run.items() if news]
        examples.append(example.model_copy(update={"rankings": rankings}))
    return sorted(examples, key=lambda example: example.history_length)


def front_page_of(replayed: pa.Table, cold_threshold: int) -> FrontPage:
    """From stored front pages to their hit rate, against that of the most read stories."""
    is_cold = pc.less_equal(replayed["history_length"], cold_threshold)
    on_articles = replayed.filter(replayed["on_article"])
    return FrontPage(
        top=FRONT_PAGE_PLACES,
        overall=_hit_rate(replayed),
        heavy=_hit_rate(replayed.filter(pc.invert(is_cold))),
        cold=_hit_rate(replayed.filter(is_cold)),
        on_article_pages=_hit_rate(on_articles) if len(on_articles) else None,
        in_pool=pc.mean(replayed["in_pool"]).as_py(),
        **_shape(replayed, "listed").model_dump(),
        most_read_lists=_shape(replayed, "most_read"),
    )


def _hit_rate(replayed: pa.Table) -> HitRate:
    counted = {"clicks": len(replayed), "users": pc.count_distinct(replayed["user_id"]).as_py()}
    if not len(replayed):
        return HitRate(**counted)
    # Logged-out readers cannot be told apart, so each of their impressions is resampled alone.
    readers = hash_text(pc.coalesce(replayed["user_id"], replayed["impression_id"]))
    clicked = replayed["clicked"].to_numpy()
    ours, theirs = (
        mean_over_users(
            np.bincount(lists.rows, lists.values == clicked[lists.rows], len(lists)), readers
        )
        for lists in (Ragged.from_arrow(replayed[name]) for name in ("listed", "most_read"))
    )
    gain = ours - theirs
    return HitRate(
        hit_rate=ours.value,
        most_read=theirs.value,
        gain=gain.value,
        interval=gain.interval,
        **counted,
    )


def _shape(replayed: pa.Table, name: str) -> ListShape:
    news, ages = (Ragged.from_arrow(replayed[each]).values for each in (name, f"{name}_ages"))
    ages, places = ages[~np.isnan(ages)], np.sort(np.unique(news, return_counts=True)[1])
    return ListShape(
        median_age_hours=float(np.median(ages)) if len(ages) else None,
        concentration=places[-MOST_FREQUENT:].sum() / len(news) if len(news) else None,
    )
