"""What a study finds. An *arm* is one model with one value of each setting, over all its seeds."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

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
)
from bigfair.evaluate.plan import BUCKETS, cells_of
from bigfair.evaluate.results import BucketResult, Difference, RunEvaluation
from bigfair.evaluate.runs import TotalledRuns
from bigfair.evaluate.summary import Scored
from bigfair.jobs.study.plan import Cell, StudyFile, label_of
from bigfair.model.names import BIGFAIR_STUDENT
from bigfair.report.tables import Interval

Split = Literal["valid", "test"]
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
        return label_of(self.variant, self.drop_ratio)

    @property
    def student(self) -> str | None:
        """A plugin's name, BigFair's, or None with no student."""
        return str(self.settings.get("student", BIGFAIR_STUDENT)) if self.drop_ratio else None

    def figures(self, name: str, split: Split = "test") -> dict[Any, Any]:
        """A field by bucket, or by what else it goes by. Empty if it was not measured on that split."""
        found = getattr(self if split == "test" else self.validation, name, None)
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


_Steps = Mapping[int, int]  # by seed
_Aucs = dict[int, Estimate]  # by seed


class _Run(NamedTuple):
    cell: Cell
    result: RunEvaluation
    scored: Scored


class _Curves(NamedTuple):
    """An arm's checkpoints on one split."""

    totals: dict[int, Mapping[int, MetricTotals]]  # by seed and step
    selected: _Steps

    def auc(self, steps: _Steps, cells: slice) -> _Aucs:
        totals = {seed: self.totals[seed].get(step) for seed, step in steps.items()}
        return {seed: auc for seed, own in totals.items() if own and (auc := own.estimate(cells))}

    def all_at(self, step: int) -> _Steps:
        return dict.fromkeys(self.totals, step)

    def best(self, cells: slice) -> _Steps:
        steps = {seed: best_step(auc_by_step(own, cells)) for seed, own in self.totals.items()}
        return {seed: step for seed, step in steps.items() if step is not None}

    def change(self, to: _Steps, since: _Steps, cells: slice) -> _Aucs:
        """Not of a run with one checkpoint, since there nothing was chosen."""
        changes = _less(self.auc(to, cells), self.auc(since, cells))
        return {seed: change for seed, change in changes.items() if len(self.totals[seed]) > 1}

    def against(self, other: "_Curves", cells: slice) -> OverSeeds | None:
        return over_seeds(_less(self.auc(self.selected, cells), other.auc(other.selected, cells)))


def _less(ours: _Aucs, theirs: _Aucs) -> _Aucs:
    return {seed: ours[seed] - theirs[seed] for seed in ours if seed in theirs}


def over_seeds(estimates: _Aucs) -> OverSeeds | None:
    """From one estimate for each seed, all on the same users.

    Users' share of the error comes from resampling the mean over seeds. Seeds' share is a t
    interval, since resampling three seeds would miss most of their spread. What a seed does by
    luck on these users is in both, so the interval errs on the wide side.
    """
    if not (seeds := len(estimates)):
        return None
    values = np.array([estimate.value for estimate in estimates.values()])
    mean = float(values.mean())
    if seeds == 1:
        return OverSeeds(mean=mean, spread=None, interval=None, seeds=1)
    spread, t = float(values.std(ddof=1)), stdtrit(seeds - 1, 0.975)
    draws = np.mean([estimate.draws for estimate in estimates.values()], axis=0)
    reach = float(np.hypot(ERRORS_FOR_ONE * np.nanstd(draws), t * spread / seeds**0.5))
    return OverSeeds(mean=mean, spread=spread, interval=(mean - reach, mean + reach), seeds=seeds)


def study_of(
    cells: Sequence[Cell], totalled: TotalledRuns, failed: dict[str, str], file: StudyFile
) -> Study:
    evaluation, arms = totalled.evaluation, _Arms(cells, totalled, file)
    return Study(
        data=evaluation.data,
        dataset=dataset_stats(totalled.dataset),
        caveats=[*evaluation.caveats, *_caveats(arms.all)],
        notes=evaluation.notes,
        failed=failed,
        chosen=next(iter(arms.best_first(arms.all)), None),
        choices=list(arms.choices()),
        cold_effects=list(arms.cold_effects()),
        arms=arms.all,
        baseline=arms.baseline,
        popularity_alone=evaluation.popularity_alone,
        runs=evaluation.runs,
    )


class _Arms:
    """Measures a study's arms, and chooses among them."""

    def __init__(self, cells: Sequence[Cell], totalled: TotalledRuns, file: StudyFile) -> None:
        self._max_heavy_loss = file.max_heavy_loss
        lengths = totalled.evaluation.runs[0].selected.by_history
        self._lengths = {b.label: cells_of(number) for number, b in enumerate(lengths)}
        variants = list(dict.fromkeys(cell.variant for cell in cells))
        self._runs: dict[str, dict[int, _Run]] = defaultdict(dict)  # by arm and seed
        for run in sorted(
            map(_Run, cells, totalled.evaluation.runs, totalled.models),
            key=lambda run: (variants.index(run.cell.variant), run.cell.settings.drop_ratio),
        ):
            self._runs[run.cell.arm][run.cell.settings.seed] = run
        asked = label_of(variants[0], file.baseline_drop_ratio or 0)
        self.baseline = asked if asked in self._runs else next(iter(self._runs))
        self.all = [self._arm(label) for label in self._runs]

    def _on(self, split: Split, arm: str) -> _Curves:
        runs = self._runs[arm].items()
        return _Curves(
            {s: run.scored.totals if split == "test" else run.scored.validation for s, run in runs},
            {seed: run.result.selected_step for seed, run in runs},
        )

    def _arm(self, label: str) -> StudyArm:
        runs = self._runs[label]
        test = self._on("test", label)
        valid = self._on("valid", label)
        (cell, result, scored), cold = next(iter(runs.values())), BUCKETS["cold"]
        what_if = _Curves({seed: run.scored.what_if for seed, run in runs.items()}, {})
        return StudyArm(
            **dict(self._measured("test", cell)),
            model=cell.model,
            family=cell.family,
            variant=cell.variant,
            values=cell.values,
            drop_ratio=cell.settings.drop_ratio,
            is_big=cell.is_big,
            parameters=scored.parameters,
            seeds=list(runs),
            settings={name: value for name, value in result.settings.items() if name != "seed"},
            held_out_unfairness=over_seeds(test.change(valid.best(cold), test.selected, cold)),
            what_if={
                str(n): over_seeds(what_if.auc(what_if.all_at(n), BUCKETS["heavy"]))
                for n in scored.what_if
            },
            validation=self._measured("valid", cell) if all(valid.totals.values()) else None,
        )

    def _measured(self, split: Split, cell: Cell) -> Measured:
        runs = self._on(split, cell.arm)

        def at(steps: _Steps, groups: Mapping[str, slice] = BUCKETS) -> ByBucket:
            return {name: over_seeds(runs.auc(steps, cells)) for name, cells in groups.items()}

        def against(arm: str) -> ByBucket | None:
            if arm == cell.arm or arm not in self._runs:
                return None
            return {n: runs.against(self._on(split, arm), cells) for n, cells in BUCKETS.items()}

        for_all = runs.best(BUCKETS["overall"])
        for_cold = runs.best(BUCKETS["cold"])
        last = {seed: max(own) for seed, own in runs.totals.items()}
        decline = {name: runs.change(last, runs.selected, cells) for name, cells in BUCKETS.items()}
        decline[COLD_LESS_HEAVY] = _less(decline["cold"], decline["heavy"])
        shared_steps: set[int] = set.intersection(*map(set, runs.totals.values()))
        return Measured(
            split=split,
            best_for_all=at(for_all),
            best_for_cold=at(for_cold),
            unfairness=over_seeds(runs.change(for_cold, for_all, BUCKETS["cold"])),
            selected=at(runs.selected),
            by_history=at(runs.selected, self._lengths),
            curve={step: at(runs.all_at(step)) for step in sorted(shared_steps)},
            decline={name: over_seeds(changes) for name, changes in decline.items()},
            bigfair_effect=against(label_of(cell.variant, 0)),
            against_first=against(self.baseline),
        )

    def best_first(self, arms: Sequence[StudyArm]) -> Sequence[str]:
        validated = {arm.label: arm.validation.selected for arm in arms if arm.validation}
        return ranked(validated, self._max_heavy_loss)

    def choices(self) -> Iterator[ArmChoice]:
        """Among all arms, within each family, and among a family's values at each drop ratio."""
        groups: dict[str, list[StudyArm]] = defaultdict(list)
        for arm in (arm for arm in self.all if arm.validation):
            for among in ("all arms", arm.family, label_of(arm.family, arm.drop_ratio)):
                groups[among].append(arm)
        bucket, seen = "overall" if self._max_heavy_loss is None else "cold", []
        rule = f"the highest {bucket} AUC on validation, as a mean over seeds"
        if self._max_heavy_loss is not None:
            rule += f", of those that cost heavy readers at most {points(self._max_heavy_loss)} points there"
        for among, own in groups.items():
            if len(labels := [arm.label for arm in own]) > 1 and labels not in seen:
                seen.append(labels)
                chosen, *rest = self.best_first(own)
                yield ArmChoice(
                    among=among,
                    arms=labels,
                    chosen=chosen,
                    bucket=bucket,
                    rule=rule,
                    lead=self._contrast(chosen, rest[0], bucket) if rest else None,
                )

    def cold_effects(self) -> Iterator[Contrast]:
        """Each side gets its own best settings, or the tuned one would have the advantage."""
        sides: dict[tuple[str, str | None], list[StudyArm]] = defaultdict(list)
        for arm in self.all:
            sides[arm.model, arm.student].append(arm)
        picks = {key: self.best_first(own) for key, own in sides.items()}
        picks |= {key: [own[0].label] for key, own in sides.items() if len(own) == 1}
        for (model, student), ours in picks.items():
            for other in (None, BIGFAIR_STUDENT):
                if student not in (None, other) and ours and (theirs := picks.get((model, other))):
                    yield self._contrast(ours[0], theirs[0], "cold")

    def _contrast(self, arm: str, against: str, bucket: str) -> Contrast:
        def on(split: Split, bucket: str) -> OverSeeds | None:
            return self._on(split, arm).against(self._on(split, against), BUCKETS[bucket])

        valid = on("valid", bucket)
        test = on("test", bucket)
        heavy = on("test", "heavy")
        return Contrast(arm=arm, against=against, validation=valid, test=test, heavy=heavy)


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
