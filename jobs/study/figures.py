"""The paper's result figures, from a study's arms, on validation and on test."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bigfair.evaluate.report.charts import Point, Series, dot_chart, line_chart
from bigfair.jobs.study.plan import slug
from bigfair.jobs.study.results import SPLIT_NAMES, Findings, Split, StudyArm, families_of
from bigfair.jobs.study.seeds import OverSeeds

PAPERS_DROP_RATIO = 0.5
_SIDES = ("cold", "heavy")

_Figures = Iterator[tuple[str, str]]  # each file's name, and its SVG


@dataclass(frozen=True)
class Section:
    heading: str
    figures: dict[str, str]  # by the names of their files


def sections_of(findings: Findings) -> list[Section]:
    """Of a setting's values, only the one chosen on validation is drawn, except in its own chart."""
    families = {name: _chosen(own, findings) for name, own in families_of(findings.arms).items()}
    variants = [[a for a in findings.arms if a.variant == arm.variant] for arm in families.values()]
    pairs = [_without_and_with(own) for own in variants]
    plain = [pair[0] for pair in pairs]

    def on_both(draw: Callable[[Any, Split], _Figures], each: Sequence[Any]) -> _Figures:
        """A chart on validation, and beside it the same on test."""
        for arms in each:
            valid = dict(draw(arms, "valid")) if any(a.validation for a in findings.arms) else {}
            for name, svg in draw(arms, "test"):
                yield from [(f"valid-{name}", valid[name])] if name in valid else []
                yield name, svg

    sections = {
        "Each setting's values": (f for arm in families.values() for f in _values(arm, findings)),
        "Small against big (the paper's Figure 1)": on_both(_sizes, [plain]),
        "AUC against parameters": on_both(_ladder, [plain]),
        "With and without BigFair (Figures 4 and 5)": on_both(_side_by_side, [pairs]),
        "Over training (Figures 2 and 6)": on_both(_curves, pairs),
        "By history length (Figure 7)": on_both(_by_history, pairs),
        "Heavy users with only their latest clicks": (
            _what_if(pair) for pair in pairs if any(pair[0].what_if.values())
        ),
        "The drop ratio P (Figure 8)": on_both(_sweep, [own for own in variants if len(own) > 2]),
    }
    built = [Section(heading, dict(figures)) for heading, figures in sections.items()]
    return [section for section in built if section.figures]


def _chosen(family: Sequence[StudyArm], findings: Findings) -> StudyArm:
    """The family's best arm on validation, or its first if none was chosen."""
    validated = [arm.label for arm in family if arm.validation]
    chosen = [choice.chosen for choice in findings.choices if choice.arms == validated]
    return findings.arm([*chosen, *validated, family[0].label][0])


def _without_and_with(arms: Sequence[StudyArm]) -> list[StudyArm]:
    """The lowest drop ratio, and of the others the one nearest to the paper's."""
    nearest = sorted(arms[1:], key=lambda arm: abs(arm.drop_ratio - PAPERS_DROP_RATIO))
    return [arms[0], *nearest[:1]]


def _points(figures: Iterable[tuple[float, OverSeeds | None]]) -> list[Point]:
    return [Point(x, f.mean, f.interval or (f.mean, f.mean)) for x, f in figures if f]


def _title(split: Split, text: str) -> str:
    """The split comes first, since a long title loses its middle."""
    return f"{SPLIT_NAMES[split].title()}: {text}"


def _selected(arm: StudyArm, split: Split, bucket: str) -> OverSeeds | None:
    return measured.selected[bucket] if (measured := arm.on(split)) else None


def _curve(arm: StudyArm, split: Split, bucket: str, label: str, unit: float = 1) -> Series:
    def points(on: Split, name: str) -> list[Point]:
        curve = measured.curve if (measured := arm.on(on)) else {}
        return _points((step / unit, figures[name]) for step, figures in curve.items())

    def best(name: str) -> float | None:
        highest = max(points("valid", name), key=lambda point: point.value, default=None)
        return highest.x if highest else None

    marks = {
        "best for all users on validation": best("overall"),
        "best for cold users on validation": best("cold"),
    }
    return Series(label, points(split, bucket), marks if arm.validation else {})


def _lines(title: str, x_label: str, series: Sequence[Series]) -> str:
    """A chart's key has the marks of its first series, so each must name them all."""
    names = dict.fromkeys(name for each in series for name in each.marks)
    return line_chart(title, x_label, [replace(s, marks=names | dict(s.marks)) for s in series])


def _sizes(arms: Sequence[StudyArm], split: Split) -> _Figures:
    for bucket in _SIDES:
        series = []
        for arm in arms:
            label = f"{'big' if arm.is_big else 'small'}: {arm.label}"
            series.append(_curve(arm, split, bucket, label, unit=max(arm.curve, default=1) / 100))
        title = _title(split, f"{bucket} users")
        yield f"sizes-{bucket}", _lines(title, "Share of training (%)", series)


def _ladder(arms: Sequence[StudyArm], split: Split) -> _Figures:
    """The first arm of each backbone, or of each model that has none, from small to big."""
    firsts = {arm.settings.get("backbone", arm.settings["model"]): arm for arm in reversed(arms)}
    rungs = [(arm.parameters / 1e6, arm) for arm in firsts.values() if arm.parameters]
    rungs.sort(key=lambda rung: rung[0])
    if len(rungs) > 1:
        series = [
            Series(f"{b} users", _points((size, _selected(arm, split, b)) for size, arm in rungs))
            for b in _SIDES
        ]
        title = _title(split, "by the model's size")
        yield "parameters", line_chart(title, "Parameters (millions)", series, log_x=True)


def _side_by_side(pairs: Sequence[list[StudyArm]], split: Split) -> _Figures:
    if not (pairs := [pair for pair in pairs if pair[-1].bigfair_effect]):
        return
    names = [pair[0].variant for pair in pairs]
    for bucket in _SIDES:
        series = [
            Series(label, _points(enumerate(_selected(p[side], split, bucket) for p in pairs)))
            for side, label in enumerate(["without BigFair", "with BigFair"])
        ]
        title = _title(split, f"{bucket} users")
        yield f"bigfair-{bucket}", dot_chart(title, "AUC (points)", series, names)
    measured = [pair[1].on(split) for pair in pairs]
    effects = [(each.bigfair_effect if each else None) or {} for each in measured]
    series = [Series(f"{b} users", _points(enumerate(e.get(b) for e in effects))) for b in _SIDES]
    title = _title(split, "with minus without")
    yield "bigfair-effect", dot_chart(title, "AUC (points)", series, names, zero=True)


def _curves(pair: Sequence[StudyArm], split: Split) -> _Figures:
    for bucket in _SIDES:
        series = [_curve(arm, split, bucket, arm.label) for arm in pair]
        title = _title(split, f"{pair[0].variant}, {bucket} users")
        yield f"curve-{slug(pair[0].family)}-{bucket}", _lines(title, "Training step", series)


def _by_history(pair: Sequence[StudyArm], split: Split) -> _Figures:
    series = [
        Series(arm.label, _points(enumerate(measured.by_history.values())))
        for arm in pair
        if (measured := arm.on(split))
    ]
    title, lengths = _title(split, pair[0].variant), list(pair[0].by_history)
    if series:
        yield f"history-{slug(pair[0].family)}", line_chart(title, "Past clicks", series, lengths)


def _what_if(pair: Sequence[StudyArm]) -> tuple[str, str]:
    series = [Series(arm.label, _points(enumerate(arm.what_if.values()))) for arm in pair]
    title, clicks = _title("test", pair[0].variant), list(pair[0].what_if)
    chart = line_chart(title, "Latest clicks kept", series, clicks)
    return f"what-if-{slug(pair[0].family)}", chart


def _sweep(arms: Sequence[StudyArm], split: Split) -> _Figures:
    series = [
        Series(f"{b} users", _points(enumerate(_selected(arm, split, b) for arm in arms)))
        for b in _SIDES
    ]
    title, ratios = _title(split, arms[0].variant), [f"{arm.drop_ratio:g}" for arm in arms]
    yield f"sweep-{slug(arms[0].family)}", line_chart(title, "P", series, ratios)


def _values(chosen: StudyArm, findings: Findings) -> _Figures:
    """Each listed setting in turn, with the others as they were chosen."""
    bucket = findings.choices[0].bucket if findings.choices else "overall"
    for name, value in chosen.values.items():
        arms = [
            arm
            for arm in findings.arms
            if (arm.family, arm.drop_ratio) == (chosen.family, chosen.drop_ratio)
            and name in arm.values
            and arm.values | {name: value} == chosen.values
        ]
        series = [
            Series(label, _points(enumerate(_selected(arm, split, bucket) for arm in arms)))
            for split, label in SPLIT_NAMES.items()
        ]
        if len(arms) > 1:
            title = f"{name}: {chosen.family}, P = {chosen.drop_ratio:g}"
            rows = [arm.values[name] for arm in arms]
            chart = dot_chart(title, f"{bucket.title()} AUC (points)", series, rows)
            yield f"values-{slug(chosen.family)}-{slug(name)}", chart
