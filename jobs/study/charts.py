"""The paper's result figures, from a study's arms, on validation and on test."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bigfair.evaluate.findings import READERS
from bigfair.jobs.study.plan import slug
from bigfair.jobs.study.results import SPLIT_NAMES, OverSeeds, Split, Study, StudyArm
from bigfair.report.charts import Series, line_chart, row_chart

PAPERS_DROP_RATIO = 0.5

_SIDES = ("cold", "heavy")
_MOST_CURVES = 8  # in one chart

_Charts = Iterator[tuple[str, str]]  # each file's name, and its SVG
_Arms = Sequence[StudyArm]


def sections_of(study: Study) -> dict[str, dict[str, str]]:
    """Charts by their heading and name. Of a setting's values, only its own chart has the unchosen."""
    variants = study.chosen_variants()
    # The lowest drop ratio, and of the others the one nearest to the paper's.
    pairs = [
        [first, *sorted(others, key=lambda arm: abs(arm.drop_ratio - PAPERS_DROP_RATIO))[:1]]
        for first, *others in variants
    ]
    plain, every = [pair[0] for pair in pairs], [arm for arms in variants for arm in arms]

    def on_both(draw: Callable[[Any, Split], _Charts], each: Sequence[Any]) -> _Charts:
        """A chart on validation, and beside it the same on test."""
        for arms in each:
            valid = dict(draw(arms, "valid")) if any(arm.validation for arm in study.arms) else {}
            for name, svg in draw(arms, "test"):
                yield from [(f"valid-{name}", valid[name])] if name in valid else []
                yield name, svg

    sections = {
        "Over training (the paper's Figure 1)": on_both(
            partial(_curves, "figure1"), [every if len(every) <= _MOST_CURVES else plain]
        ),
        "Each setting's values": (chart for arms in variants for chart in _values(arms, study)),
        "AUC against parameters": on_both(_ladder, [plain]),
        "With and without BigFair (Figures 4 and 5)": on_both(_side_by_side, [pairs]),
        "Each model over training (Figures 2 and 6)": on_both(partial(_curves, ""), pairs),
        "By history length (Figure 7)": on_both(partial(_by_clicks, "history"), pairs),
        "Heavy readers with only their latest clicks": on_both(
            partial(_by_clicks, "what-if"), pairs
        ),
        "The drop ratio P (Figure 8)": on_both(_sweep, [own for own in variants if len(own) > 2]),
    }
    return {heading: drawn for heading, charts in sections.items() if (drawn := dict(charts))}


def _series(
    label: str, figures: Iterable[OverSeeds | None], places: Iterable[float] = ()
) -> Series:
    """By default the figures lie at 0, 1, 2…"""
    placed = zip(places or itertools.count(), figures, strict=False)
    return Series(label, [(x, each.mean, each.interval) for x, each in placed if each])


def _selected(arms: Iterable[StudyArm], split: Split, bucket: str) -> list[OverSeeds | None]:
    return [arm.figures("selected", split).get(bucket) for arm in arms]


def _title(split: Split, text: str) -> str:
    """The split comes first, since a long title loses its middle."""
    return f"{SPLIT_NAMES[split].title()}: {text}"


def _curves(name: str, arms: _Arms, split: Split) -> _Charts:
    def curve(arm: StudyArm, on: Split, bucket: str) -> Series:
        steps = arm.figures("curve", on)
        return _series(arm.label, [each[bucket] for each in steps.values()], steps)

    def marks(arm: StudyArm) -> dict[str, float | None]:
        """Each seed is judged at its own best step, so these are only where the mean is highest."""
        return {
            f"highest mean on validation, {READERS[bucket]}": max(
                points, key=lambda point: point[1] or 0
            )[0]
            for bucket in ("overall", "cold")
            if (points := curve(arm, "valid", bucket).points)
        }

    for bucket in _SIDES:
        series = [replace(curve(arm, split, bucket), marks=marks(arm)) for arm in arms]
        title = _title(split, READERS[bucket] if name else f"{arms[0].variant}, {READERS[bucket]}")
        yield (
            f"{name or f'curve-{slug(arms[0].family)}'}-{bucket}",
            line_chart(title, "Training step", series),
        )


def _ladder(arms: _Arms, split: Split) -> _Charts:
    """The first arm of each backbone, or of each model that has none, from small to big."""
    firsts = {arm.settings.get("backbone", arm.settings["model"]): arm for arm in reversed(arms)}
    rungs = sorted(
        (arm for arm in firsts.values() if arm.parameters), key=lambda arm: arm.parameters or 0
    )
    if len(rungs) > 1:
        sizes = [(arm.parameters or 0) / 1e6 for arm in rungs]
        series = [_series(READERS[side], _selected(rungs, split, side), sizes) for side in _SIDES]
        title = _title(split, "by the model's size")
        yield "parameters", line_chart(title, "Parameters (millions)", series, log_x=True)


def _side_by_side(pairs: Sequence[_Arms], split: Split) -> _Charts:
    if not (pairs := [pair for pair in pairs if pair[-1].bigfair_effect]):
        return
    (plain, fair), names = zip(*pairs, strict=True), [pair[0].variant for pair in pairs]
    for bucket in _SIDES:
        sides = {"without BigFair": plain, "with BigFair": fair}
        series = [_series(label, _selected(arms, split, bucket)) for label, arms in sides.items()]
        yield (
            f"bigfair-{bucket}",
            row_chart(_title(split, READERS[bucket]), "AUC (points)", series, names),
        )
    effects = [arm.figures("bigfair_effect", split) for arm in fair]
    series = [_series(READERS[side], (each.get(side) for each in effects)) for side in _SIDES]
    yield (
        "bigfair-effect",
        row_chart(_title(split, "with minus without"), "AUC (points)", series, names, 0),
    )


def _by_clicks(name: str, pair: _Arms, split: Split) -> _Charts:
    field, x_label = (
        ("by_history", "Past clicks") if name == "history" else ("what_if", "Latest clicks kept")
    )
    series = [_series(arm.label, arm.figures(field, split).values()) for arm in pair]
    if any(each.points for each in series):
        chart = line_chart(
            _title(split, pair[0].variant), x_label, series, list(pair[0].figures(field))
        )
        yield f"{name}-{slug(pair[0].family)}", chart


def _sweep(arms: _Arms, split: Split) -> _Charts:
    series = [_series(READERS[side], _selected(arms, split, side)) for side in _SIDES]
    title, ratios = _title(split, arms[0].variant), [f"{arm.drop_ratio:g}" for arm in arms]
    yield f"sweep-{slug(arms[0].family)}", line_chart(title, "P", series, ratios)


def _values(variant: _Arms, study: Study) -> _Charts:
    """Each listed setting in turn, with the others as they were chosen."""
    bucket, labels = (
        study.choices[0].bucket if study.choices else "overall",
        [c.chosen for c in study.choices],
    )
    chosen = min(variant, key=lambda arm: [*labels, arm.label].index(arm.label))
    for name, value in chosen.values.items():
        arms = [
            arm
            for arm in study.arms
            if (arm.family, arm.drop_ratio) == (chosen.family, chosen.drop_ratio)
            and name in arm.values
            and arm.values | {name: value} == chosen.values
        ]
        if len(arms) > 1:
            series = [
                _series(label, _selected(arms, split, bucket))
                for split, label in SPLIT_NAMES.items()
            ]
            title, rows = (
                f"{name}: {chosen.family}, P = {chosen.drop_ratio:g}",
                [arm.values[name] for arm in arms],
            )
            yield (
                f"values-{slug(chosen.family)}-{slug(name)}",
                row_chart(title, f"{bucket.title()} AUC (points)", series, rows),
            )
