"""A study's tables: as text for the page and for LaTeX, and as numbers for CSV."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from bigfair.core.console import points
from bigfair.core.tables import Table
from bigfair.evaluate.report.tables import POPULARITY_ALONE, with_interval
from bigfair.study.published import TABLE_1, published_row
from bigfair.study.results import Arm, ByBucket, Findings
from bigfair.study.seeds import OverSeeds

_BUCKETS = ["Overall", "Heavy", "Cold"]
_FIELDS = {
    "table2": ("best_for_all", "best_for_cold", "unfairness"),
    "selected": ("selected", "held_out_unfairness", "by_history", "what_if"),
    "bigfair": ("bigfair_effect",),
    "differences": ("against_first",),
}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "\n": " ", "[": "{[}"}


def tables_of(findings: Findings, published: bool) -> dict[str, Table]:
    """By the names of their files."""
    arms = findings.arms
    tables = {
        "table1": _table_1(findings.dataset, published),
        "table2": _table_2(arms, published),
        "selected": _intervals(
            "AUC at the checkpoint chosen on validation",
            arms,
            lambda arm: arm.selected | {"": arm.held_out_unfairness},
            [*_BUCKETS, "Held-out unfairness"],
        ),
        "bigfair": _intervals(
            "With BigFair minus without", arms, lambda arm: arm.bigfair_effect, signed=True
        ),
        "differences": _intervals(
            f"Each arm minus {findings.baseline}", arms, lambda arm: arm.against_first, signed=True
        ),
    }
    if alone := findings.popularity_alone:
        figures = (with_interval(each.auc, each.auc_interval) for each in alone.values())
        tables["selected"].rows.append([POPULARITY_ALONE, "-", *figures, "-"])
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
        [name, value, theirs] for (name, theirs), value in zip(TABLE_1.items(), ours, strict=True)
    ]
    width = 3 if published else 2
    header = ["Statistic", "This dataset", "MIND, as published"]
    return Table("Table 1: the data", header[:width], [row[:width] for row in rows])


def _table_2(arms: Sequence[Arm], published: bool) -> Table:
    def with_spread(figure: OverSeeds | None) -> str:
        if figure is None or figure.spread is None:
            return points(figure.mean if figure else None)
        return f"{points(figure.mean)} ± {points(figure.spread)}"

    rows = []
    for arm in arms:
        figures = [*arm.best_for_all.values(), *arm.best_for_cold.values(), arm.unfairness]
        rows.append(
            [arm.variant, f"{arm.drop_ratio:g}", str(len(arm.seeds)), *map(with_spread, figures)]
        )
        if published and (theirs := published_row(arm.settings)):
            rows.append([f"{arm.variant}, as published", "0", "5", *(f"{x:.2f}" for x in theirs)])
    both = [f"Best for\n{who}:\n{bucket.lower()}" for who in ("all", "cold") for bucket in _BUCKETS]
    title = "Table 2: AUC, as mean ± standard deviation over seeds"
    return Table(title, ["Model", "P", "Seeds", *both, "Unfairness"], rows)


def _intervals(
    title: str,
    arms: Sequence[Arm],
    figures_of: Callable[[Arm], ByBucket | None],
    columns: Sequence[str] = _BUCKETS,
    signed: bool = False,
) -> Table:
    def shown(figure: OverSeeds | None) -> str:
        if figure is None or figure.interval is None:
            return points(figure.mean if figure else None)
        return with_interval(figure.mean, figure.interval, signed)

    rows = [
        [arm.variant, f"{arm.drop_ratio:g}", *map(shown, figures.values())]
        for arm in arms
        if (figures := figures_of(arm))
    ]
    return Table(
        f"{title}, with 95% intervals over seeds and users", ["Model", "P", *columns], rows
    )


def numbers_of(table: str, arms: Sequence[Arm]) -> list[dict[str, Any]]:
    """A table's figures as unrounded fractions, one in each row. Table 1 has none."""

    def by_bucket(arm: Arm, name: str) -> ByBucket:
        figures: ByBucket | OverSeeds | None = getattr(arm, name)
        return figures if isinstance(figures, dict) else {"cold": figures}

    return [
        {"model": arm.variant, "drop_ratio": arm.drop_ratio, "figure": name, "bucket": bucket}
        | figure.model_dump()
        for arm in arms
        for name in _FIELDS.get(table, ())
        for bucket, figure in by_bucket(arm, name).items()
        if figure
    ]


def as_latex(table: Table) -> str:
    """Needs the booktabs package."""

    def escaped(text: str) -> str:
        return re.sub(r"[\\~^<>±\n\[&%$#_{}]", lambda m: _LATEX.get(m[0], f"\\{m[0]}"), text)

    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in (table.header, *table.rows))
    columns = "l" + "r" * (len(table.header) - 1)
    lines = [r"\begin{table*}", r"\centering\small", rf"\begin{{tabular}}{{{columns}}}"]
    lines += [r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*lines, rf"\caption{{{escaped(table.title)}}}", r"\end{table*}", ""])
