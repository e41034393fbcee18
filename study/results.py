"""What a study finds. An *arm* is one model at one drop ratio, over all its seeds."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from bigfair.etl.stats import dataset_stats
from bigfair.evaluate.results import BucketResult, RunResult
from bigfair.evaluate.runs import TotalledRuns
from bigfair.evaluate.sources.buckets import Buckets
from bigfair.evaluate.statistics.totals import Estimate, Totals
from bigfair.study.plan import Cell
from bigfair.study.seeds import OverSeeds, over_seeds

ByBucket = dict[str, OverSeeds | None]


class Arm(BaseModel):
    variant: str
    drop_ratio: float
    is_big: bool
    parameters: int | None  # None for a run of the first release
    seeds: list[int]
    settings: dict[str, Any]
    best_for_all: ByBucket
    best_for_cold: ByBucket
    unfairness: OverSeeds | None
    held_out_unfairness: OverSeeds | None
    selected: ByBucket
    by_history: ByBucket
    curve: dict[int, ByBucket]  # at the steps that all seeds reached
    bigfair_effect: ByBucket | None  # less the same model at P = 0, seed by seed
    against_first: ByBucket | None  # less the study's baseline, seed by seed
    what_if: ByBucket  # heavy users, by the latest clicks that they keep

    @property
    def label(self) -> str:
        return f"{self.variant}, P = {self.drop_ratio:g}"


class Findings(BaseModel):
    format_version: int = 1
    data: str
    dataset: dict[str, Any]
    caveats: list[str]
    failed: dict[str, str]
    arms: list[Arm]
    baseline: str
    popularity_alone: dict[str, BucketResult] | None
    runs: list[RunResult]


@dataclass(frozen=True)
class _Run:
    cell: Cell
    result: RunResult
    totals: dict[int, Totals]
    what_if: dict[int, Totals]
    parameters: int | None

    def auc(self, step: int | None, cells: slice) -> Estimate | None:
        return None if step is None else self.totals[step].estimate(cells)

    def selected(self, cells: slice) -> Estimate | None:
        return self.auc(self.result.selected_step, cells)

    def cold_loss(self, for_cold: int | None, for_all: int, cold: slice) -> Estimate | None:
        several = len(self.totals) > 1
        return _less(self.auc(for_cold, cold), self.auc(for_all, cold)) if several else None


def findings_of(
    cells: Sequence[Cell],
    totalled: TotalledRuns,
    failed: dict[str, str],
    parameters: Sequence[int | None],
    baseline_drop_ratio: float | None,
) -> Findings:
    evaluation = totalled.evaluation()
    arms: dict[tuple[str, float], dict[int, _Run]] = defaultdict(dict)
    for cell, result, model, size in zip(
        cells, evaluation.runs, totalled.models, parameters, strict=True
    ):
        run = _Run(cell, result, dict(model.totals), dict(model.what_if), size)
        arms[cell.variant, cell.settings.drop_ratio][cell.settings.seed] = run
    variants = list(dict.fromkeys(variant for variant, _ in arms))
    keys = sorted(arms, key=lambda key: (variants.index(key[0]), key[1]))
    first = next((key for key in keys if key == (variants[0], baseline_drop_ratio)), keys[0])
    built = [
        _arm(arms[key], arms.get((key[0], 0)), arms[first], totalled.scope.plan.buckets)
        for key in keys
    ]
    return Findings(
        data=evaluation.data,
        dataset=dataset_stats(totalled.dataset),
        caveats=evaluation.caveats,
        failed=failed,
        arms=built,
        baseline=built[keys.index(first)].label,
        popularity_alone=evaluation.popularity_alone,
        runs=evaluation.runs,
    )


def _arm(
    runs: dict[int, _Run], plain: dict[int, _Run] | None, first: dict[int, _Run], buckets: Buckets
) -> Arm:
    cold, heavy, one = buckets.named["cold"], buckets.named["heavy"], next(iter(runs.values()))

    def mean(measure: Callable[[_Run], Estimate | None]) -> OverSeeds | None:
        return over_seeds([measure(run) for run in runs.values()])

    def aucs(step_of: Callable[[RunResult], int | None], slices: dict[str, slice]) -> ByBucket:
        return {
            name: over_seeds([run.auc(step_of(run.result), cells) for run in runs.values()])
            for name, cells in slices.items()
        }

    def at(step: int) -> ByBucket:
        return aucs(lambda _: step, buckets.named)

    def less(other: dict[int, _Run] | None) -> ByBucket | None:
        if other is None or other is runs:
            return None
        pairs = [(runs[seed], other[seed]) for seed in runs if seed in other]
        return {
            name: over_seeds([_less(a.selected(cells), b.selected(cells)) for a, b in pairs])
            for name, cells in buckets.named.items()
        }

    def held_out(run: _Run) -> Estimate | None:
        chosen = run.result.held_out
        return (
            run.cold_loss(chosen.best_cold_step, run.result.selected_step, cold) if chosen else None
        )

    lengths = {b.label: buckets.between(b.min, b.max) for b in one.result.selected.by_history}
    return Arm(
        variant=one.cell.variant,
        drop_ratio=one.cell.settings.drop_ratio,
        is_big=one.cell.is_big,
        parameters=one.parameters,
        seeds=list(runs),
        settings={k: v for k, v in one.result.settings.items() if k != "seed"},
        best_for_all=aucs(lambda result: result.best_overall_step, buckets.named),
        best_for_cold=aucs(lambda result: result.best_cold_step, buckets.named),
        unfairness=mean(
            lambda r: r.cold_loss(r.result.best_cold_step, r.result.best_overall_step, cold)
        ),
        held_out_unfairness=mean(held_out),
        selected=aucs(lambda result: result.selected_step, buckets.named),
        by_history=aucs(lambda result: result.selected_step, lengths),
        curve={
            step: at(step) for step in one.totals if all(step in r.totals for r in runs.values())
        },
        bigfair_effect=less(plain),
        against_first=less(first),
        what_if={
            str(n): over_seeds(
                [run.what_if[n].estimate(heavy) for run in runs.values() if run.what_if]
            )
            for n in one.what_if
        },
    )


def _less(first: Estimate | None, second: Estimate | None) -> Estimate | None:
    return first - second if first and second else None
