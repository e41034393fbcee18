"""What a study finds. An *arm* is one model with one value of each setting, over all its seeds."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from bigfair.core.console import points
from bigfair.etl.stats import dataset_stats
from bigfair.evaluate.results import BucketResult, RunEvaluation
from bigfair.evaluate.runs import TotalledRuns
from bigfair.evaluate.sources.segments import Buckets
from bigfair.evaluate.statistics.scored import Scored, auc_by_step, best_step
from bigfair.evaluate.statistics.totals import Estimate, MetricTotals
from bigfair.jobs.study.plan import Cell, StudyFile
from bigfair.jobs.study.seeds import ByBucket, OverSeeds, over_seeds
from bigfair.model.names import BIGFAIR_STUDENT

Split = Literal["valid", "test"]
SPLIT_NAMES: dict[Split, str] = {"valid": "validation", "test": "test"}


Key = TypeVar("Key")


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


class Contrast(BaseModel):
    """One arm less another, seed by seed."""

    arm: str
    against: str
    validation: OverSeeds | None
    test: OverSeeds | None


class ArmChoice(BaseModel):
    among: str
    arms: list[str]  # that took part, in the file's order
    chosen: str
    split: Literal["valid"] = "valid"
    bucket: str  # whose AUC decided
    rule: str
    lead: Contrast | None  # in that bucket, over the next best on validation


class Findings(BaseModel):
    format_version: int = 1
    data: str
    split: Literal["test"] = "test"  # of `runs` and `popularity_alone`
    dataset: dict[str, Any]
    caveats: list[str]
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


@dataclass(frozen=True)
class _CellRun:
    cell: Cell
    result: RunEvaluation
    scored: Scored
    parameters: int | None

    def totals(self, split: Split) -> Mapping[int, MetricTotals]:
        return self.scored.totals if split == "test" else self.scored.validation

    def auc(self, split: Split, step: int | None, cells: slice) -> Estimate | None:
        totals = None if step is None else self.totals(split).get(step)
        return totals.estimate(cells) if totals else None

    def selected(self, split: Split, cells: slice) -> Estimate | None:
        return self.auc(split, self.result.selected_step, cells)

    def best_step(self, split: Split, cells: slice) -> int | None:
        return best_step(auc_by_step(self.totals(split), cells))

    def cold_loss(
        self, split: Split, for_cold: int | None, for_all: int | None, cold: slice
    ) -> Estimate | None:
        loss = _less(self.auc(split, for_cold, cold), self.auc(split, for_all, cold))
        return loss if len(self.totals(split)) > 1 else None


_Runs = dict[int, _CellRun]  # an arm's, by seed


def findings_of(
    cells: Sequence[Cell],
    totalled: TotalledRuns,
    failed: dict[str, str],
    parameters: Sequence[int | None],
    study: StudyFile,
) -> Findings:
    evaluation, buckets = totalled.evaluation(), totalled.scope.plan.buckets
    runs: dict[tuple[str, float], _Runs] = defaultdict(dict)
    for parts in zip(cells, evaluation.runs, totalled.models, parameters, strict=True):
        cell = (run := _CellRun(*parts)).cell
        runs[cell.variant, cell.settings.drop_ratio][cell.settings.seed] = run
    variants = list(dict.fromkeys(variant for variant, _ in runs))
    keys = sorted(runs, key=lambda key: (variants.index(key[0]), key[1]))
    first = next((key for key in keys if key == (variants[0], study.baseline_drop_ratio)), keys[0])
    arms = [_arm(runs[key], runs.get((key[0], 0)), runs[first], buckets) for key in keys]
    chooser = _Chooser({_label(*key): runs[key] for key in keys}, buckets, study.max_heavy_loss)
    return Findings(
        data=evaluation.data,
        dataset=dataset_stats(totalled.dataset),
        caveats=[*evaluation.caveats, *_caveats(arms)],
        failed=failed,
        chosen=next(iter(chooser.ranked(arms)), None),
        choices=list(chooser.choices(arms)),
        cold_effects=list(chooser.cold_effects(arms)),
        arms=arms,
        baseline=_label(*first),
        popularity_alone=evaluation.popularity_alone,
        runs=evaluation.runs,
    )


def families_of(arms: Sequence[StudyArm]) -> dict[str, list[StudyArm]]:
    families = defaultdict(list)
    for arm in arms:
        families[arm.family].append(arm)
    return families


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
        bucket, seen = _deciding_bucket(self.max_heavy_loss), []
        for among, own in groups.items():
            if len(labels := [arm.label for arm in own]) > 1 and labels not in seen:
                seen.append(labels)
                chosen, *rest = self.ranked(own)
                yield ArmChoice(
                    among=among,
                    arms=labels,
                    chosen=chosen,
                    bucket=bucket,
                    rule=_rule_of(self.max_heavy_loss),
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
        return run.cold_loss("test", run.best_step("valid", cold), run.result.selected_step, cold)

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
        parameters=one.parameters,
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

    def less(other: _Runs | None) -> ByBucket | None:
        if other is None or other is runs:
            return None
        return {name: _difference(runs, other, split, each) for name, each in buckets.named.items()}

    def unfairness(run: _CellRun) -> Estimate | None:
        return run.cold_loss(split, run.best_step(split, cold), run.best_step(split, overall), cold)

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
        bigfair_effect=less(plain),
        against_first=less(first),
    )


def _difference(runs: _Runs, other: _Runs, split: Split, cells: slice) -> OverSeeds | None:
    pairs = [(runs[seed], other[seed]) for seed in runs if seed in other]
    return over_seeds([_less(a.selected(split, cells), b.selected(split, cells)) for a, b in pairs])


def _less(first: Estimate | None, second: Estimate | None) -> Estimate | None:
    return first - second if first and second else None


def _label(model: str, drop_ratio: float) -> str:
    return f"{model}, P = {drop_ratio:g}"


def ranked(validated: Mapping[Key, ByBucket], max_heavy_loss: float | None) -> Sequence[Key]:
    """The best on validation first, by the rule that selects a checkpoint. Earlier arms win ties."""

    def auc(arm: Key, bucket: str) -> float:
        figure = validated[arm][bucket]
        return figure.mean if figure else 0.0

    best = sorted(validated, key=lambda arm: -auc(arm, "overall"))
    if max_heavy_loss is None or not best:
        return best
    lowest = auc(best[0], "heavy") - max_heavy_loss
    allowed = [arm for arm in validated if auc(arm, "heavy") >= lowest]
    return sorted(allowed, key=lambda arm: -auc(arm, "cold"))


def _deciding_bucket(max_heavy_loss: float | None) -> str:
    return "overall" if max_heavy_loss is None else "cold"


def _rule_of(max_heavy_loss: float | None) -> str:
    """As the end of a sentence."""
    rule = f"the highest {_deciding_bucket(max_heavy_loss)} AUC on validation, as a mean over seeds"
    if max_heavy_loss is None:
        return rule
    return f"{rule}, of those that cost heavy users at most {points(max_heavy_loss)} points there"
