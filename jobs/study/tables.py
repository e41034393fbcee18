"""A study's tables: as text for the page and for LaTeX, and as numbers for CSV."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bigfair.core.console import points
from bigfair.evaluate.report.tables import POPULARITY_ALONE, with_interval
from bigfair.jobs.study.results import ArmChoice, Findings, Measured, StudyArm
from bigfair.jobs.study.seeds import ByBucket, OverSeeds
from bigfair.report.tables import Table

_BUCKETS = ["overall", "heavy", "cold"]
_COLUMNS = [bucket.title() for bucket in _BUCKETS]
_INTERVALS = "with 95% intervals over seeds and users"
_FIELDS = {
    "table2": ("best_for_all", "best_for_cold", "unfairness"),
    "selected": ("selected", "held_out_unfairness", "by_history", "what_if"),
    "bigfair": ("bigfair_effect",),
    "differences": ("against_first",),
}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "\n": " ", "[": "{[}"}


# Tables 1 and 2 of "Are Big Recommendation Models Fair to Cold Users?", for MIND.
_TABLE_1 = {
    "Users": "1,000,000",
    "News": "161,013",
    "Impressions": "2,232,748",
    "Clicks": "3,383,656",
    "Tokens per title": "13.64",
    "Mean history length": "36.72",
    "Cold share": "11.08%",
}

# Overall, heavy and cold AUC when best for all users, the same when best for cold, and unfairness.
_TABLE_2 = {
    "naml": (67.89, 68.53, 62.75, 67.86, 68.49, 62.78, 0.03),
    "lstur": (68.45, 69.12, 63.10, 68.42, 69.08, 63.16, 0.06),
    "nrms": (68.94, 69.64, 63.29, 68.89, 69.58, 63.34, 0.05),
    "bert-base-uncased": (69.55, 70.21, 64.28, 69.38, 69.97, 64.63, 0.35),
    "roberta-base": (69.58, 70.23, 64.37, 69.42, 70.00, 64.74, 0.37),
    "unilm": (70.57, 71.23, 65.32, 70.37, 70.96, 65.64, 0.32),
}


def tables_of(findings: Findings, published: bool) -> dict[str, Table]:
    """By the names of their files."""
    arms = findings.arms
    tables = {
        "table1": _table_1(findings.dataset, published),
        "table2": _table_2(arms, published),
        "selected": _selected(findings),
        "bigfair": _differences("With BigFair minus without", arms, lambda m: m.bigfair_effect),
        "differences": _differences(
            f"Each arm minus {findings.baseline}", arms, lambda m: m.against_first
        ),
        "choices": _choices(findings),
    }
    return {name: table for name, table in tables.items() if table.rows}


def _table_1(stats: dict[str, Any], published: bool) -> Table:
    counts = stats["all"]
    ours = [
        f"{count:,}"
        for count in (counts["users"], stats["news"], counts["impressions"], counts["clicks"])
    ]
    ours += [f"{stats['tokenizers'][0]['tokens_per_title']:.2f}", f"{counts['mean_history']:.2f}"]
    ours.append(f"{counts['cold_share']:.2%}")
    rows = [
        [name, value, theirs] for (name, theirs), value in zip(_TABLE_1.items(), ours, strict=True)
    ]
    width = 3 if published else 2
    header = ["Statistic", "This dataset", "MIND, as published"]
    return Table(
        "Table 1: the data, with all splits together", header[:width], [row[:width] for row in rows]
    )


def _table_2(arms: Sequence[StudyArm], published: bool) -> Table:
    def with_spread(figure: OverSeeds | None) -> str:
        if figure is None or figure.spread is None:
            return points(figure.mean if figure else None)
        return f"{points(figure.mean)} ± {points(figure.spread)}"

    rows = []
    for arm in arms:
        figures = [*arm.best_for_all.values(), *arm.best_for_cold.values(), arm.unfairness]
        valid = arm.validation
        figures += [valid.best_for_all["overall"], valid.unfairness] if valid else [None, None]
        rows.append([*_names(arm), str(len(arm.seeds)), *map(with_spread, figures)])
        if published and (theirs := published_row(arm.settings)):
            texts = [f"{x:.2f}" for x in theirs]
            rows.append([f"{arm.variant}, as published", "0", "5", *texts, "-", "-"])
    test = [f"Best for\n{who}:\n{bucket}" for who in ("all", "cold") for bucket in _BUCKETS]
    header = _on("test", [*test, "Unfairness"]) + _on("validation", [test[0], "Unfairness"])
    title = (
        "Table 2: AUC, as mean ± standard deviation over seeds. As in the paper, each split picks "
        "its own best checkpoints, so choose nothing by this table"
    )
    return Table(title, ["Model", "P", "Seeds", *header], rows)


def _selected(findings: Findings) -> Table:
    rows = [
        [
            *_names(arm),
            *_by_bucket(arm.selected),
            _shown(arm.held_out_unfairness),
            *_by_bucket(arm.validation.selected if arm.validation else None),
        ]
        for arm in findings.arms
    ]
    if alone := findings.popularity_alone:
        figures = (with_interval(each.auc, each.auc_interval) for each in alone.values())
        rows.append([POPULARITY_ALONE, "-", *figures, "-", *_by_bucket(None)])
    header = _on("test", [*_COLUMNS, "Held-out\nunfairness"]) + _on("validation", _COLUMNS)
    title = f"AUC at the checkpoint chosen on validation, {_INTERVALS}"
    return Table(title, ["Model", "P", *header], rows)


def _differences(
    title: str, arms: Sequence[StudyArm], figures_of: Callable[[Measured], ByBucket | None]
) -> Table:
    rows = [
        [
            *_names(arm),
            *_by_bucket(figures_of(arm), signed=True),
            *_by_bucket(figures_of(arm.validation) if arm.validation else None, signed=True),
        ]
        for arm in arms
        if figures_of(arm)
    ]
    header = ["Model", "P", *_on("test", _COLUMNS), *_on("validation", _COLUMNS)]
    return Table(f"{title}, {_INTERVALS}", header, rows)


def _choices(findings: Findings) -> Table:
    rows = []
    for choice in findings.choices:
        aucs, leads = _figures_of(choice, findings).values()
        figures = [*map(_shown, aucs), *(_shown(lead, signed=True) for lead in leads)]
        rows.append([choice.among, choice.chosen, *figures])
    bucket = findings.choices[0].bucket if rows else ""
    columns = [f"{bucket.title()} AUC", "Lead over\nthe next"]
    header = [_on(split, [name])[0] for name in columns for split in ("validation", "test")]
    return Table(f"Chosen on validation, {_INTERVALS}", ["Among", "Chosen", *header], rows)


def _figures_of(choice: ArmChoice, findings: Findings) -> dict[str, list[OverSeeds | None]]:
    """Each on validation and on test."""
    arm, lead = findings.arm(choice.chosen), choice.lead
    return {
        "selected": [each.selected[choice.bucket] for each in (arm.validation, arm) if each],
        "lead": [lead.validation, lead.test] if lead else [None, None],
    }


def _names(arm: StudyArm) -> list[str]:
    return [arm.variant, f"{arm.drop_ratio:g}"]


def _on(split: str, columns: Sequence[str]) -> list[str]:
    return [f"{name}\non {split}" for name in columns]


def _by_bucket(figures: ByBucket | None, signed: bool = False) -> list[str]:
    return [_shown(figures[bucket] if figures else None, signed) for bucket in _BUCKETS]


def _shown(figure: OverSeeds | None, signed: bool = False) -> str:
    if figure is None or figure.interval is None:
        return points(figure.mean if figure else None)
    return with_interval(figure.mean, figure.interval, signed)


def numbers_of(name: str, table: Table, findings: Findings) -> list[dict[str, Any]]:
    """A table's figures as unrounded fractions: one in each row, on test and on validation."""
    if name == "table1":
        return [dict(zip(table.header, row, strict=True)) | {"split": "all"} for row in table.rows]
    if name == "choices":
        return [
            {"among": choice.among, "chosen": choice.chosen, "rule": choice.rule}
            | {"figure": figure, "bucket": choice.bucket}
            | _on_both(test, valid)
            for choice in findings.choices
            for figure, (valid, test) in _figures_of(choice, findings).items()
        ]

    def by_bucket(measured: Measured | None, field: str) -> ByBucket:
        figures: ByBucket | OverSeeds | None = getattr(measured, field, None)
        return figures if isinstance(figures, dict) else {"cold": figures}

    rows = [
        {"model": arm.variant, "drop_ratio": arm.drop_ratio, "figure": field, "bucket": bucket}
        | _on_both(figure, by_bucket(arm.validation, field).get(bucket))
        | {"chosen_on_validation": arm.label == findings.chosen}
        for arm in findings.arms
        for field in _FIELDS[name]
        for bucket, figure in by_bucket(arm, field).items()
        if figure
    ]
    # Arms with no seed in common have a row in the table, and no figure.
    return rows or [dict(zip(table.header, row, strict=True)) for row in table.rows]


def _on_both(test: OverSeeds | None, valid: OverSeeds | None) -> dict[str, Any]:
    def numbers(figure: OverSeeds | None) -> dict[str, Any]:
        return figure.model_dump() if figure else dict.fromkeys(OverSeeds.model_fields)

    validation = {f"validation_{name}": value for name, value in numbers(valid).items()}
    return numbers(test) | {"split": "test"} | validation


def as_latex(table: Table) -> str:
    """Needs the booktabs package."""

    def escaped(text: str) -> str:
        return re.sub(r"[\\~^<>±\n\[&%$#_{}]", lambda m: _LATEX.get(m[0], f"\\{m[0]}"), text)

    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in (table.header, *table.rows))
    columns = "l" + "r" * (len(table.header) - 1)
    lines = [r"\begin{table*}", r"\centering\small", rf"\begin{{tabular}}{{{columns}}}"]
    lines += [r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*lines, rf"\caption{{{escaped(table.title)}}}", r"\end{table*}", ""])


def published_row(settings: Mapping[str, Any]) -> tuple[float, ...] | None:
    """The paper's Table 2 is without BigFair."""
    if settings["drop_ratio"]:
        return None
    if settings["model"] != "plm-nr":
        return _TABLE_2.get(settings["model"])
    backbone = settings["backbone"].lower().rstrip("/").rpartition("/")[2]
    return _TABLE_2.get("unilm" if "unilm" in backbone else backbone)
