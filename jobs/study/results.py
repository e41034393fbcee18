"""What a study finds. An *arm* is one model with one value of each setting, over all its seeds."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel
from scipy.special import stdtrit

from bigfair.core.console import points
from bigfair.etl.stats import dataset_stats
from bigfair.evaluate.bootstrap import (
    ERRORS_FOR_ONE,
    Estimate,
    MetricTotals,
    auc_by_step,
    best_step,
    minus,
)
from bigfair.evaluate.plan import Buckets
from bigfair.evaluate.results import BucketResult, Difference, RunEvaluation
from bigfair.evaluate.runs import TotalledRuns
from bigfair.evaluate.summary import Scored
from bigfair.jobs.study.plan import Cell, StudyFile
from bigfair.model.names import BIGFAIR_STUDENT
from bigfair.report.tables import Interval

Split = Literal["valid", "test"]
SPLIT_NAMES: dict[Split, str] = {"valid": "validation", "test": "test"}
COLD_LESS_HEAVY = "cold less heavy"


class OverSeeds(BaseModel):
    mean: float
    spread: float | None  # the standard deviation between seeds
    interval: Interval | None  # None with one seed, which says nothing of the others
    seeds: int

    @property
    def change(self) -> Difference:
        return Difference(difference=self.mean, interval=self.interval)


ByBucket = dict[str, OverSeeds | None]


class Measured(BaseModel):
    """An arm's figures on one split."""

    split: Split
    # These three are the paper's, whose checkpoints are the best on this very split.
    best_for_all: ByBucket
    best_for_cold: ByBucket
    unfairness: OverSeeds | None
    selected: ByBucket  # at the checkpoints chosen on validation, as are the differences
    by_history: ByBucket
    curve: dict[int, ByBucket]  # at the steps that all seeds reached
    decline: ByBucket  # the last checkpoint less the selected one, and that of cold less heavy
    bigfair_effect: ByBucket | None  # less the same model at P = 0, seed by seed
    against_first: ByBucket | None  # less the study's baseline, seed by seed


class StudyArm(Measured):
    """Its own figures are of the test split."""

    model: str
    family: str
    variant: str
    values: dict[str, str]  # of the settings that were given as lists
    drop_ratio: float
    is_big: bool
    parameters: int | None  # None for a run of format version 1
    seeds: list[int]
    settings: dict[str, Any]
    held_out_unfairness: OverSeeds | None
    what_if: ByBucket  # heavy users, by the latest clicks that they keep
    validation: Measured | None  # None unless all its runs were validated

    @property
    def label(self) -> str:
        return _label(self.variant, self.drop_ratio)

    @property
    def student(self) -> str | None:
        """A plugin's name, BigFair's, or None with no student."""
        return str(self.settings.get("student", BIGFAIR_STUDENT)) if self.drop_ratio else None

    def on(self, split: Split) -> Measured | None:
        return self if split == "test" else self.validation

    def figures(self, name: str, split: Split = "test") -> dict[Any, Any]:
        """A field by bucket, or by what else it goes by. Empty if it was not measured on that split."""
        found = getattr(self.on(split), name, None)
        return found if isinstance(found, dict) else {"cold": found} if found else {}


class Contrast(BaseModel):
    """One arm less another, seed by seed."""

    arm: str
    against: str
    validation: OverSeeds | None
    test: OverSeeds | None
    heavy: OverSeeds | None  # on test, whichever bucket the others are of


class ArmChoice(BaseModel):
    among: str
    arms: list[str]  # that took part, in the file's order
    chosen: str
    split: Literal["valid"] = "valid"
    bucket: str  # whose AUC decided
    rule: str
    lead: Contrast | None  # in that bucket, over the next best on validation


class Study(BaseModel):
    format_version: int = 1
    data: str
    split: Literal["test"] = "test"  # of `runs` and `popularity_alone`
    dataset: dict[str, Any]
    caveats: list[str]
    notes: list[str]  # those of the caveats that are on the method, and not on this data
    failed: dict[str, str]
    chosen: str | None  # of all arms, on validation
    choices: list[ArmChoice]
    cold_effects: list[Contrast]  # for each model: each remedy's choice, less BigFair's and none's
    arms: list[StudyArm]
    baseline: str
    popularity_alone: dict[str, BucketResult] | None
    runs: list[RunEvaluation]

    def arm(self, label: str) -> StudyArm:
        return next(arm for arm in self.arms if arm.label == label)

    def chosen_variants(self) -> list[list[StudyArm]]:
        """For each family, every drop ratio of its best settings on validation, or of its first."""
        variants = []
        for family in dict.fromkeys(arm.family for arm in self.arms):
            own = [arm for arm in self.arms if arm.family == family]
            validated = [arm.label for arm in own if arm.validation]
            chosen = [choice.chosen for choice in self.choices if choice.arms == validated]
            best = self.arm([*chosen, *validated, own[0].label][0])
            variants.append([arm for arm in own if arm.variant == best.variant])
        return variants


@dataclass(frozen=True)
class _CellRun:
    cell: Cell
    result: RunEvaluation
    scored: Scored

    def totals(self, split: Split) -> Mapping[int, MetricTotals]:
        return self.scored.totals if split == "test" else self.scored.validation

    def auc(self, split: Split, step: int | None, cells: slice) -> Estimate | None:
        totals = None if step is None else self.totals(split).get(step)
        return totals.estimate(cells) if totals else None

    def selected(self, split: Split, cells: slice) -> Estimate | None:
        return self.auc(split, self.result.selected_step, cells)

    def best_step(self, split: Split, cells: slice) -> int | None:
        return best_step(auc_by_step(self.totals(split), cells))

    def change(
        self, split: Split, to: int | None, since: int | None, cells: slice
    ) -> Estimate | None:
        """None with one checkpoint, since then nothing was chosen."""
        change = minus(self.auc(split, to, cells), self.auc(split, since, cells))
        return change if len(self.totals(split)) > 1 else None

    def decline(self, split: Split, cells: slice) -> Estimate | None:
        return self.change(split, max(self.totals(split)), self.result.selected_step, cells)


_Runs = dict[int, _CellRun]  # an arm's, by seed


def study_of(
    cells: Sequence[Cell],
    totalled: TotalledRuns,
    failed: dict[str, str],
    study: StudyFile,
) -> Study:
    evaluation, buckets = totalled.evaluation, totalled.buckets
    runs: dict[tuple[str, float], _Runs] = defaultdict(dict)
    for parts in zip(cells, evaluation.runs, totalled.models, strict=True):
        cell = (run := _CellRun(*parts)).cell
        runs[cell.variant, cell.settings.drop_ratio][cell.settings.seed] = run
    variants = list(dict.fromkeys(variant for variant, _ in runs))
    keys = sorted(runs, key=lambda key: (variants.index(key[0]), key[1]))
    first = next((key for key in keys if key == (variants[0], study.baseline_drop_ratio)), keys[0])
    arms = [_arm(runs[key], runs.get((key[0], 0)), runs[first], buckets) for key in keys]
    chooser = _Chooser({_label(*key): runs[key] for key in keys}, buckets, study.max_heavy_loss)
    return Study(
        data=evaluation.data,
        dataset=dataset_stats(totalled.dataset),
        caveats=[*evaluation.caveats, *_caveats(arms)],
        notes=evaluation.notes,
        failed=failed,
        chosen=next(iter(chooser.ranked(arms)), None),
        choices=list(chooser.choices(arms)),
        cold_effects=list(chooser.cold_effects(arms)),
        arms=arms,
        baseline=_label(*first),
        popularity_alone=evaluation.popularity_alone,
        runs=evaluation.runs,
    )


def over_seeds(estimates: Sequence[Estimate | None]) -> OverSeeds | None:
    """From one estimate for each seed, all on the same users.

    Users' share of the error comes from resampling the mean over seeds. Seeds' share is a t
    interval, since resampling three seeds would miss most of their spread. What a seed does by
    luck on these users is in both, so the interval errs on the wide side.
    """
    if not (measured := [estimate for estimate in estimates if estimate]):
        return None
    values, seeds = np.array([estimate.value for estimate in measured]), len(measured)
    mean = float(values.mean())
    if seeds == 1:
        return OverSeeds(mean=mean, spread=None, interval=None, seeds=1)
    spread, t = float(values.std(ddof=1)), stdtrit(seeds - 1, 0.975)
    of_users = ERRORS_FOR_ONE * np.nanstd(
        np.mean([estimate.draws for estimate in measured], axis=0)
    )
    reach = float(np.hypot(of_users, t * spread / seeds**0.5))
    return OverSeeds(mean=mean, spread=spread, interval=(mean - reach, mean + reach), seeds=seeds)


@dataclass(frozen=True)
class _Chooser:
    runs: dict[str, _Runs]  # by their arm's label
    buckets: Buckets
    max_heavy_loss: float | None

    def ranked(self, arms: Sequence[StudyArm]) -> Sequence[str]:
        validated = {arm.label: arm.validation.selected for arm in arms if arm.validation}
        return ranked(validated, self.max_heavy_loss)

    def choices(self, arms: Sequence[StudyArm]) -> Iterator[ArmChoice]:
        """Among all arms, within each family, and among a family's values at each drop ratio."""
        groups: dict[str, list[StudyArm]] = defaultdict(list)
        for arm in (arm for arm in arms if arm.validation):
            for among in ("all arms", arm.family, _label(arm.family, arm.drop_ratio)):
                groups[among].append(arm)
        bucket, seen = "overall" if self.max_heavy_loss is None else "cold", []
        rule = f"the highest {bucket} AUC on validation, as a mean over seeds"
        if self.max_heavy_loss is not None:
            rule += f", of those that cost heavy readers at most {points(self.max_heavy_loss)} points there"
        for among, own in groups.items():
            if len(labels := [arm.label for arm in own]) > 1 and labels not in seen:
                seen.append(labels)
                chosen, *rest = self.ranked(own)
                yield ArmChoice(
                    among=among,
                    arms=labels,
                    chosen=chosen,
                    bucket=bucket,
                    rule=rule,
                    lead=self._contrast(chosen, rest[0], bucket) if rest else None,
                )

    def cold_effects(self, arms: Sequence[StudyArm]) -> Iterator[Contrast]:
        """Each side gets its own best settings, or the tuned one would have the advantage."""
        sides: dict[tuple[str, str | None], list[StudyArm]] = defaultdict(list)
        for arm in arms:
            sides[arm.model, arm.student].append(arm)
        picks = {
            key: [own[0].label] if len(own) == 1 else self.ranked(own) for key, own in sides.items()
        }
        for (model, student), ours in picks.items():
            for other in (None, BIGFAIR_STUDENT):
                if student not in (None, other) and ours and (theirs := picks.get((model, other))):
                    yield self._contrast(ours[0], theirs[0], "cold")

    def _contrast(self, arm: str, against: str, bucket: str) -> Contrast:
        pair, cells = (self.runs[arm], self.runs[against]), self.buckets.named[bucket]
        return Contrast(
            arm=arm,
            against=against,
            validation=_difference(*pair, "valid", cells),
            test=_difference(*pair, "test", cells),
            heavy=_difference(*pair, "test", self.buckets.named["heavy"]),
        )


def _caveats(arms: Sequence[StudyArm]) -> Iterator[str]:
    """What weakens the choice among the arms."""
    validated = [arm for arm in arms if arm.validation]
    if not validated:
        yield (
            "No arm is chosen, since none was validated, and the test split must not choose. "
            "Use a dataset with a validation split, and no refit."
        )
    elif others := [arm.label for arm in arms if not arm.validation]:
        yield f"These were not validated, so they cannot be chosen: {'; '.join(others)}."
    if len({tuple(arm.seeds) for arm in validated}) > 1:
        yield "The arms do not all have the same seeds. One with fewer wins more often by luck."
    if len({bool(arm.settings.get("ranker")) for arm in validated}) > 1:
        yield "A ranker's weights are fitted on validation, which favours its arms a little there."


def _arm(runs: _Runs, plain: _Runs | None, first: _Runs, buckets: Buckets) -> StudyArm:
    cold, heavy, one = buckets.named["cold"], buckets.named["heavy"], next(iter(runs.values()))

    def held_out(run: _CellRun) -> Estimate | None:
        return run.change("test", run.best_step("valid", cold), run.result.selected_step, cold)

    is_validated = all(run.totals("valid") for run in runs.values())
    what_ifs = [run.scored.what_if for run in runs.values() if run.scored.what_if]
    return StudyArm(
        **dict(_measured("test", runs, plain, first, buckets)),
        model=one.cell.model,
        family=one.cell.family,
        variant=one.cell.variant,
        values=one.cell.values,
        drop_ratio=one.cell.settings.drop_ratio,
        is_big=one.cell.is_big,
        parameters=one.scored.parameters,
        seeds=list(runs),
        settings={k: v for k, v in one.result.settings.items() if k != "seed"},
        held_out_unfairness=over_seeds([held_out(run) for run in runs.values()]),
        what_if={
            str(n): over_seeds([each[n].estimate(heavy) for each in what_ifs])
            for n in one.scored.what_if
        },
        validation=_measured("valid", runs, plain, first, buckets) if is_validated else None,
    )


def _measured(
    split: Split, runs: _Runs, plain: _Runs | None, first: _Runs, buckets: Buckets
) -> Measured:
    overall, cold, one = buckets.named["overall"], buckets.named["cold"], next(iter(runs.values()))

    def aucs(step_of: Callable[[_CellRun], int | None], slices: dict[str, slice]) -> ByBucket:
        steps = [(run, step_of(run)) for run in runs.values()]
        return {
            name: over_seeds([run.auc(split, step, cells) for run, step in steps])
            for name, cells in slices.items()
        }

    def at(step: int) -> ByBucket:
        return aucs(lambda _: step, buckets.named)

    def decline(name: str) -> list[Estimate | None]:
        return [run.decline(split, buckets.named[name]) for run in runs.values()]

    def less(other: _Runs | None) -> ByBucket | None:
        if other is None or other is runs:
            return None
        return {name: _difference(runs, other, split, each) for name, each in buckets.named.items()}

    def unfairness(run: _CellRun) -> Estimate | None:
        return run.change(split, run.best_step(split, cold), run.best_step(split, overall), cold)

    lengths = {b.label: buckets.between(b.min, b.max) for b in one.result.selected.by_history}
    steps = [s for s in one.totals(split) if all(s in run.totals(split) for run in runs.values())]
    return Measured(
        split=split,
        best_for_all=aucs(lambda run: run.best_step(split, overall), buckets.named),
        best_for_cold=aucs(lambda run: run.best_step(split, cold), buckets.named),
        unfairness=over_seeds([unfairness(run) for run in runs.values()]),
        selected=aucs(lambda run: run.result.selected_step, buckets.named),
        by_history=aucs(lambda run: run.result.selected_step, lengths),
        curve={step: at(step) for step in steps},
        decline={name: over_seeds(decline(name)) for name in buckets.named}
        | {COLD_LESS_HEAVY: over_seeds(list(map(minus, decline("cold"), decline("heavy"))))},
        bigfair_effect=less(plain),
        against_first=less(first),
    )


def _difference(runs: _Runs, other: _Runs, split: Split, cells: slice) -> OverSeeds | None:
    pairs = [(runs[seed], other[seed]) for seed in runs if seed in other]
    return over_seeds([minus(a.selected(split, cells), b.selected(split, cells)) for a, b in pairs])


def _label(model: str, drop_ratio: float) -> str:
    return f"{model}, P = {drop_ratio:g}"


def ranked(validated: Mapping[str, ByBucket], max_heavy_loss: float | None) -> Sequence[str]:
    """The best on validation first, by the rule that selects a checkpoint. Earlier arms win ties."""

    def auc(arm: str, bucket: str) -> float:
        figure = validated[arm][bucket]
        return figure.mean if figure else 0.0

    best = sorted(validated, key=lambda arm: -auc(arm, "overall"))
    if max_heavy_loss is None or not best:
        return best
    lowest = auc(best[0], "heavy") - max_heavy_loss
    allowed = [arm for arm in validated if auc(arm, "heavy") >= lowest]
    return sorted(allowed, key=lambda arm: -auc(arm, "cold"))
