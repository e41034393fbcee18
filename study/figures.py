"""The paper's result figures, from a study's arms."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from bigfair.evaluate.report.charts import Point, Series, dot_chart, line_chart
from bigfair.study.plan import slug
from bigfair.study.results import Arm
from bigfair.study.seeds import OverSeeds

PAPERS_DROP_RATIO = 0.5
_SIDES = ("cold", "heavy")


@dataclass(frozen=True)
class Section:
    heading: str
    figures: dict[str, str]  # by the names of their files


def sections_of(arms: Sequence[Arm]) -> list[Section]:
    variants: dict[str, list[Arm]] = defaultdict(list)
    for arm in arms:
        variants[arm.variant].append(arm)
    pairs = {name: _without_and_with(own) for name, own in variants.items()}
    sections = {
        "Small against big (the paper's Figure 1)": _sizes([pair[0] for pair in pairs.values()]),
        "AUC against parameters": _ladder([pair[0] for pair in pairs.values()]),
        "With and without BigFair (Figures 4 and 5)": _side_by_side(list(pairs.values())),
        "Over training (Figures 2 and 6)": (f for pair in pairs.values() for f in _curves(pair)),
        "By history length (Figure 7)": map(_by_history, pairs.values()),
        "Heavy users with only their latest clicks": (
            _what_if(pair) for pair in pairs.values() if any(pair[0].what_if.values())
        ),
        "The drop ratio P (Figure 8)": (_sweep(own) for own in variants.values() if len(own) > 2),
    }
    built = [Section(heading, dict(figures)) for heading, figures in sections.items()]
    return [section for section in built if section.figures]


def _without_and_with(arms: Sequence[Arm]) -> list[Arm]:
    """The lowest drop ratio, and of the others the one nearest to the paper's."""
    nearest = sorted(arms[1:], key=lambda arm: abs(arm.drop_ratio - PAPERS_DROP_RATIO))
    return [arms[0], *nearest[:1]]


def _points(figures: Iterable[tuple[float, OverSeeds | None]]) -> list[Point]:
    return [Point(x, f.mean, f.interval or (f.mean, f.mean)) for x, f in figures if f]


def _curve(arm: Arm, bucket: str, label: str, unit: float = 1) -> Series:
    def best(name: str) -> float | None:
        points = _points((step / unit, figures[name]) for step, figures in arm.curve.items())
        return max(points, key=lambda point: point.value).x if points else None

    points = _points((step / unit, figures[bucket]) for step, figures in arm.curve.items())
    return Series(
        label, points, {"best for all users": best("overall"), "best for cold users": best("cold")}
    )


def _sizes(arms: Sequence[Arm]) -> Iterator[tuple[str, str]]:
    for bucket in _SIDES:
        series = [
            _curve(
                arm,
                bucket,
                f"{'big' if arm.is_big else 'small'}: {arm.label}",
                max(arm.curve, default=1) / 100,
            )
            for arm in arms
        ]
        yield (
            f"sizes-{bucket}",
            line_chart(f"{bucket.title()} users", "Share of training (%)", series),
        )


def _ladder(arms: Sequence[Arm]) -> Iterator[tuple[str, str]]:
    """The first arm of each backbone, or of each model that has none, from small to big."""
    firsts = {arm.settings.get("backbone", arm.settings["model"]): arm for arm in reversed(arms)}
    rungs = [(arm.parameters / 1e6, arm) for arm in firsts.values() if arm.parameters]
    rungs.sort(key=lambda rung: rung[0])
    if len(rungs) > 1:
        series = [
            Series(f"{bucket} users", _points((size, arm.selected[bucket]) for size, arm in rungs))
            for bucket in _SIDES
        ]
        chart = line_chart("By the model's size", "Parameters (millions)", series, log_x=True)
        yield "parameters", chart


def _side_by_side(pairs: Sequence[list[Arm]]) -> Iterator[tuple[str, str]]:
    pairs = [pair for pair in pairs if pair[-1].bigfair_effect]
    names = [pair[0].variant for pair in pairs]
    for bucket in _SIDES if pairs else ():
        series = [
            Series(label, _points(enumerate(pair[side].selected[bucket] for pair in pairs)))
            for side, label in enumerate(["without BigFair", "with BigFair"])
        ]
        yield (
            f"bigfair-{bucket}",
            dot_chart(f"{bucket.title()} users: AUC", "AUC (points)", series, names),
        )
    effects = [pair[1].bigfair_effect or {} for pair in pairs]
    series = [Series(f"{b} users", _points(enumerate(each[b] for each in effects))) for b in _SIDES]
    if pairs:
        yield (
            "bigfair-effect",
            dot_chart("With minus without", "AUC (points)", series, names, zero=True),
        )


def _curves(pair: Sequence[Arm]) -> Iterator[tuple[str, str]]:
    for bucket in _SIDES:
        series = [_curve(arm, bucket, arm.label) for arm in pair]
        name = f"curve-{slug(pair[0].variant)}-{bucket}"
        yield name, line_chart(f"{pair[0].variant}: {bucket} users", "Training step", series)


def _by_history(pair: Sequence[Arm]) -> tuple[str, str]:
    series = [Series(arm.label, _points(enumerate(arm.by_history.values()))) for arm in pair]
    variant, lengths = pair[0].variant, list(pair[0].by_history)
    return f"history-{slug(variant)}", line_chart(variant, "Past clicks", series, lengths)


def _what_if(pair: Sequence[Arm]) -> tuple[str, str]:
    series = [Series(arm.label, _points(enumerate(arm.what_if.values()))) for arm in pair]
    variant, clicks = pair[0].variant, list(pair[0].what_if)
    return f"what-if-{slug(variant)}", line_chart(variant, "Latest clicks kept", series, clicks)


def _sweep(arms: Sequence[Arm]) -> tuple[str, str]:
    series = [
        Series(f"{bucket} users", _points(enumerate(arm.selected[bucket] for arm in arms)))
        for bucket in _SIDES
    ]
    variant, ratios = arms[0].variant, [f"{arm.drop_ratio:g}" for arm in arms]
    return f"sweep-{slug(variant)}", line_chart(variant, "P", series, ratios)
