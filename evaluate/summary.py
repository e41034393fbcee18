"""From sums to results: metrics by bucket, the chosen checkpoints, unfairness and differences."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigfair.core.errors import InputError
from bigfair.core.hashing import hash_text
from bigfair.core.metrics import METRICS
from bigfair.core.ragged import Array, Ragged
from bigfair.evaluate import bootstrap, results
from bigfair.evaluate.bootstrap import Estimate, MetricTotals, auc_by_step, best_step, minus
from bigfair.evaluate.kernel import AGE_BINS, ALL_VALUES, BINS_PER_E, TOP, Kind
from bigfair.evaluate.plan import BUCKETS, BY_LOGIN, Scope, cells_of
from bigfair.evaluate.results import Difference, Evaluation, JudgedDifference, SegmentValue
from bigfair.store.location import Location, Place
from bigfair.store.tables import FRONT_PAGE_PLACES

MOST_FREQUENT = 10


@dataclass
class Scored:
    """A recommender's sums at each checkpoint, and the choice among those."""

    name: str
    totals: dict[int, MetricTotals]  # by step, on the evaluated split
    selected_step: int
    selected_because: str
    selected_by_option: bool = False
    validation: dict[int, MetricTotals] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    parameters: int | None = None
    files: Sequence[str] = ()  # if each step came as one
    what_if: dict[int, MetricTotals] = field(default_factory=dict)  # by the clicks that were left
    without: dict[str, MetricTotals] = field(default_factory=dict)  # by a ranker's missing group
    what_if_step: int = 0  # which both of those are of
    front_page: results.FrontPage | None = None

    @classmethod
    def of_files(cls, names: Sequence[str], counted: Sequence[MetricTotals]) -> "Scored":
        """Successive checkpoints, with no validation to select by. It takes the selected one's name."""
        totals = dict(enumerate(counted, 1))
        step = best_step(auc_by_step(totals, BUCKETS["overall"])) or 1
        because = "the only one"
        if len(names) > 1:
            because = f"the best of {len(names)} files for all readers, on this very data"
        return cls(names[step - 1], totals, step, because, files=names)

    @property
    def selected(self) -> MetricTotals:
        return self.totals[self.selected_step]


def short_names(places: Sequence[Place]) -> list[str]:
    """Their last parts, or whole paths where those would be ambiguous."""
    locations = [Location.of(place) for place in places]
    names = [location.name for location in locations]
    if len(set(names)) < len(names):
        names = [str(location) for location in locations]
    return [name + " (again)" * names[:place].count(name) for place, name in enumerate(names)]


def summarize_files(
    scope: Scope, places: Sequence[str], totals: Sequence[MetricTotals], has_baseline: bool
) -> Evaluation:
    """They are one model's checkpoints, but the last may be its baseline."""
    names = short_names(places)
    own = len(places) - has_baseline
    baseline = [Scored.of_files(names[own:], totals[own:])] if has_baseline else []
    return summarize(scope, [*baseline, Scored.of_files(names[:own], totals[:own])])


def summarize(
    scope: Scope, models: Sequence[Scored], popularity: MetricTotals | None = None
) -> Evaluation:
    """Each model's results, and how each later one differs from the first."""
    baseline, evaluation = models[0], scope.about.model_copy(deep=True)
    evaluation.caveats += evaluation.notes
    evaluation.position_effect = scope.plan.position_effect
    evaluation.runs = [_run_result(model, baseline, scope, popularity) for model in models]
    evaluation.comparisons = [_comparison(each, baseline, evaluation.metric) for each in models[1:]]
    evaluation.popularity_alone = _by_bucket(popularity) if popularity else None
    for model in {each.name: each for each in (models[-1], baseline)}.values():
        for number, example in enumerate(evaluation.examples):
            if news := list(_ranking(model.selected, number, scope.news["title"])):
                example.rankings.append(results.ExampleRanking(run=model.name, news=news))
    evaluation.examples.sort(key=lambda example: example.history_length)
    return evaluation


def _comparison(model: Scored, baseline: Scored, metric: str) -> results.Comparison:
    metrics = {each: _changes(model.selected, baseline.selected, each) for each in METRICS}
    own = metrics[metric]
    return results.Comparison(run=model.name, baseline=baseline.name, metrics=metrics, **own)


def _changes(
    ours: MetricTotals, theirs: MetricTotals, metric: str = "auc"
) -> dict[str, JudgedDifference]:
    return {
        name: bootstrap.judged(
            minus(ours.estimate(cells, metric), theirs.estimate(cells, metric)),
            ours.tallies.audience(name).readers,
            bootstrap.SMALLEST_CHANGE,
        )
        for name, cells in BUCKETS.items()
    }


def _run_result(
    model: Scored, baseline: Scored, scope: Scope, popularity: MetricTotals | None
) -> results.RunEvaluation:
    selected, step = model.selected, model.selected_step
    overall, heavy, cold = (auc_by_step(model.totals, cells) for cells in BUCKETS.values())
    best_overall = best_step(overall)
    if best_overall is None and selected.impressions(BUCKETS["overall"]):
        raise InputError(
            f"{model.name}: by the effect of position, these clicks mean that readers wanted every "
            "article, so there is nothing to rank.\nGive more impressions, or a weaker --position-effect."
        )
    if best_overall is None:
        raise InputError(
            f"{model.name}: no impression has both a click and a non-click, so there is nothing to "
            "measure.\nEvaluate data that holds all that was shown, not only what was clicked."
        )
    papers = bootstrap.unfairness(overall, cold)
    numbers, logged_out = list(range(1, len(scope.plan.segments) + 1)), None
    sides = selected, None if model is baseline else baseline.selected, scope.about.metric
    if BY_LOGIN in scope.plan.segments:
        _, logged_out = segment_results([numbers.pop()], *sides)[BY_LOGIN.name]
    return results.RunEvaluation(
        name=model.name,
        settings=model.settings,
        checkpoints=[_checkpoint_result(*each) for each in model.totals.items()],
        files=list(model.files),
        best_overall_step=best_overall,
        best_cold_step=best_step(cold),
        unfairness=papers.value if papers else None,
        unfairness_interval=papers.interval if papers else None,
        selected_step=step,
        selected_because=model.selected_because,
        selected_by_option=model.selected_by_option,
        gap=bootstrap.difference(heavy.get(step), cold.get(step)),
        held_out=_held_out(model, cold),
        what_if=_what_if(model),
        signals={
            group: _changes(model.totals[model.what_if_step], without)
            for group, without in model.without.items()
        },
        against_popularity=_changes(selected, popularity) if popularity else None,
        segments=segment_results(numbers, *sides),
        logged_out=logged_out,
        variety=_variety(selected, scope),
        front_page=model.front_page,
    )


def _what_if(model: Scored) -> results.WhatIf | None:
    cells = BUCKETS["heavy"]
    heavy = auc_by_step(model.what_if, cells)
    if not heavy:
        return None
    whole = max(heavy)
    users = model.selected.tallies.audience("heavy").users
    return results.WhatIf(
        step=model.what_if_step,
        impressions=model.what_if[whole].impressions(cells),
        curve=[
            results.WhatIfPoint(
                clicks=clicks,
                auc=auc.value,
                auc_interval=auc.interval,
                loss=bootstrap.difference(heavy[whole], auc),
            )
            for clicks, auc in heavy.items()
        ],
        harm=_harm(heavy) if users >= bootstrap.FEWEST_USERS else None,
    )


def _harm(auc_by_clicks: Mapping[int, Estimate]) -> results.Harm | None:
    """Every pair of the curve's points is tried, so the intervals must hold for all at once."""
    losses = {
        (fewer, more): auc_by_clicks[fewer] - auc_by_clicks[more]
        for fewer, more in itertools.combinations(sorted(auc_by_clicks), 2)
    }
    errors = bootstrap.errors_for_all(list(losses.values()))
    clear = [pair for pair, loss in losses.items() if loss.within(errors)[0] > 0]
    if not clear:
        return None
    fewer, more = max(clear, key=lambda pair: losses[pair].value)
    loss = Difference(
        difference=losses[fewer, more].value, interval=losses[fewer, more].within(errors)
    )
    return results.Harm(clicks=more, fewer_clicks=fewer, loss=loss)


def _held_out(model: Scored, cold: Mapping[int, Estimate]) -> results.HeldOut | None:
    """Both checkpoints are chosen on validation, and measured on the evaluated split."""
    valid = {name: auc_by_step(model.validation, cells) for name, cells in BUCKETS.items()}
    if (for_all := best_step(valid["overall"])) is None:
        return None
    held_out = results.HeldOut(best_overall_step=for_all, best_cold_step=best_step(valid["cold"]))
    if (for_cold := held_out.best_cold_step) is not None and len(cold) > 1:
        loss = bootstrap.difference(cold[for_cold], cold[model.selected_step])
        held_out.unfairness, held_out.interval = loss.difference, loss.interval
        held_out.heavy_loss = bootstrap.difference(
            *map(valid["heavy"].get, (for_all, for_cold))
        ).difference
    return held_out


def _measured(
    totals: MetricTotals, bucket: str = "overall", length: int = ALL_VALUES
) -> dict[str, Any]:
    """Of a bucket, or else of the range of history length with that number."""
    cells = BUCKETS[bucket] if length == ALL_VALUES else cells_of(length)
    fields: dict[str, Any] = totals.tallies.audience(bucket, length)._asdict()
    for metric in METRICS:
        estimate = totals.estimate(cells, metric)
        fields[metric] = estimate.value if estimate else None
        fields[f"{metric}_interval"] = estimate.interval if estimate else None
    return fields | {"impressions": totals.impressions(cells)}


def _by_bucket(totals: MetricTotals) -> dict[str, results.BucketResult]:
    return {name: results.BucketResult(**_measured(totals, name)) for name in BUCKETS}


def _checkpoint_result(step: int, totals: MetricTotals) -> results.CheckpointResult:
    edges, rows = totals.tallies.plan.history_edges, totals.grid(Kind.IMPRESSIONS, 1)[0, 0]
    ranges = zip([0, *(edge + 1 for edge in edges)], [*edges, None], strict=True)
    return results.CheckpointResult(
        step=step,
        skipped_impressions=rows - totals.impressions(BUCKETS["overall"]),
        by_history=[
            results.HistoryResult(min=low, max=high, **_measured(totals, length=number))
            for number, (low, high) in enumerate(ranges)
        ],
        **_by_bucket(totals),
    )


def segment_results(
    numbers: Sequence[int],
    own: MetricTotals,
    baseline: MetricTotals | None = None,
    metric: str = "auc",
) -> dict[str, list[SegmentValue]]:
    """Each value of these segments against the rest, and against the baseline.

    Among many values, some would stand out by chance. So the intervals of these differences are
    widened until all hold at once, 95 times in 100.
    """
    by_name: dict[str, list[SegmentValue]] = {}
    rest, like, earlier = [], [], []  # each value, its difference, and the smaller side's readers
    for number in numbers:
        segment, totals = own.tallies.plan.segments[number - 1], replace(own, segment=number)
        theirs = baseline and replace(baseline, segment=number)
        for place, name in enumerate(segment.values):
            readers, cold, others, cold_others = (
                own.tallies.audience(bucket, place, number, of_rest)
                for of_rest, bucket in itertools.product((False, True), ("overall", "cold"))
            )
            cells = cells_of(place)
            every = np.arange(2 * len(segment.values))
            auc = totals.estimate(cells)
            is_last = place == len(segment.values) - 1
            value = SegmentValue(
                value=name,
                auc=auc.value if auc else None,
                auc_interval=auc.interval if auc else None,
                impressions=totals.impressions(cells),
                **readers._asdict(),
                cold_share=cold.users / readers.users if readers.users else None,
                rest_cold_share=cold_others.users / others.users if others.users else None,
                pooled_values=segment.pooled_values * is_last,
                crowded_out=segment.crowded_out * is_last,
            )
            by_name.setdefault(segment.name, []).append(value)
            fewest = min(readers.readers, others.readers)
            other_cells = np.delete(every, cells)
            rest.append((value, minus(auc, totals.estimate(other_cells)), fewest))
            like.append((value, minus(auc, _as_cold_as(totals, every[cells], other_cells)), fewest))
            if theirs:
                change = minus(totals.estimate(cells, metric), theirs.estimate(cells, metric))
                earlier.append((value, change, readers.readers))

    for name, contrasts, family, margin in (
        ("against_rest", rest, rest, bootstrap.SMALLEST_GAP),
        ("like_for_like", like, rest, bootstrap.SMALLEST_GAP),
        ("against_baseline", earlier, earlier, bootstrap.SMALLEST_CHANGE),
    ):
        large = [each for _, each, count in family if each and count >= bootstrap.FEWEST_USERS]
        errors = bootstrap.errors_for_all(large)
        for value, change, fewest in contrasts:
            setattr(value, name, bootstrap.judged(change, fewest, margin, errors))
    return by_name


def _as_cold_as(totals: MetricTotals, own: Array, rest: Array) -> Estimate | None:
    """The rest's AUC, if cold impressions were as large a share of theirs as of the value's."""
    sides = BUCKETS["heavy"], BUCKETS["cold"]
    weights, weighed = [max(totals.weight(own[side]), 0) for side in sides], []
    for weight, side in itertools.compress(zip(weights, sides, strict=True), weights):
        if (auc := totals.estimate(rest[side])) is None:
            return None
        weighed.append((weight / sum(weights), auc))
    if not weighed:
        return None
    draws = np.sum([share * auc.draws for share, auc in weighed], axis=0)
    return Estimate(sum(share * auc.value for share, auc in weighed), draws)


def _variety(totals: MetricTotals, scope: Scope) -> results.Variety | None:
    """How many articles reach the first places, how few fill them, and how old they are."""
    articles = len(scope.plan.first_seen)
    sizes = {Kind.SHOWN: articles, Kind.ON_TOP: articles, Kind.AGES: AGE_BINS}
    grids = [totals.grid(kind, size) for kind, size in sizes.items()]
    if not (overall := _spread(*(grid.sum(1) for grid in grids))):
        return None  # It has no news ids.
    shares = grids[1].sum(1) / grids[1].sum()
    # Of articles that are as frequent, a hash chooses, since their numbers follow the input's order.
    frequent = np.lexsort((scope.plan.news_hashes, -shares))[:MOST_FREQUENT]
    heavy, cold = (_spread(*(grid[:, side] for grid in grids)) for side in (0, 1))
    most_frequent = [
        results.FrequentNews(**scope.news[news : news + 1].to_pylist()[0], share=shares[news])
        for news in frequent[shares[frequent] > 0].tolist()
    ]
    return results.Variety(
        **dict(overall), top=TOP, heavy=heavy, cold=cold, most_frequent=most_frequent
    )


def _spread(shown: Array, on_top: Array, ages: Array) -> results.Spread | None:
    if not shown.any():
        return None
    median_bin = np.searchsorted(np.cumsum(ages), ages.sum() / 2)
    return results.Spread(
        articles=int(np.count_nonzero(shown)),
        coverage=np.count_nonzero(on_top) / np.count_nonzero(shown),
        concentration=np.sort(on_top)[-MOST_FREQUENT:].sum() / on_top.sum(),
        median_age_hours=np.expm1(median_bin / BINS_PER_E) / 60 if ages.any() else None,
    )


def _ranking(totals: MetricTotals, example: int, titles: pa.Array) -> Iterator[results.RankedNews]:
    """Its first candidates and its clicks, best first."""
    for row in totals.tallies.rows(totals.source, Kind.EXAMPLE, example).to_pylist():
        rank, article = divmod(row["key"], len(titles))
        yield results.RankedNews(title=titles[article].as_py(), rank=rank, clicked=row["sum_0"] > 0)


def front_page_of(replayed: pa.Table, cold_threshold: int) -> results.FrontPage:
    """From stored front pages to their hit rate, against that of the most read stories."""
    is_cold = pc.less_equal(replayed["history_length"], cold_threshold)
    on_articles = replayed.filter(replayed["on_article"])
    return results.FrontPage(
        top=FRONT_PAGE_PLACES,
        overall=_hit_rate(replayed),
        heavy=_hit_rate(replayed.filter(pc.invert(is_cold))),
        cold=_hit_rate(replayed.filter(is_cold)),
        on_article_pages=_hit_rate(on_articles) if len(on_articles) else None,
        in_pool=pc.mean(replayed["in_pool"]).as_py(),
        **_shape(replayed, "listed").model_dump(),
        most_read_lists=_shape(replayed, "most_read"),
    )


def _hit_rate(replayed: pa.Table) -> results.HitRate:
    counted = {"clicks": len(replayed), "users": pc.count_distinct(replayed["user_id"]).as_py()}
    if not len(replayed):
        return results.HitRate(**counted)
    # Logged-out readers cannot be told apart, so each of their impressions is resampled alone.
    readers = hash_text(pc.coalesce(replayed["user_id"], replayed["impression_id"]))
    clicked = replayed["clicked"].to_numpy()
    ours, theirs = (
        bootstrap.mean_over_users(
            np.bincount(lists.rows, lists.values == clicked[lists.rows], len(lists)), readers
        )
        for lists in (Ragged.from_arrow(replayed[name]) for name in ("listed", "most_read"))
    )
    gain = ours - theirs
    return results.HitRate(
        hit_rate=ours.value,
        most_read=theirs.value,
        gain=gain.value,
        interval=gain.interval,
        **counted,
    )


def _shape(replayed: pa.Table, name: str) -> results.ListShape:
    news, ages = (Ragged.from_arrow(replayed[each]).values for each in (name, f"{name}_ages"))
    ages, places = ages[~np.isnan(ages)], np.sort(np.unique(news, return_counts=True)[1])
    return results.ListShape(
        median_age_hours=float(np.median(ages)) if len(ages) else None,
        concentration=places[-MOST_FREQUENT:].sum() / len(news) if len(news) else None,
    )
