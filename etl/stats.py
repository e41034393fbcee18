"""`stats`: the paper's Table 1 for a dataset, from the counts that Spark left in its manifest."""

from collections.abc import Sequence
from typing import Any

from bigfair.core.console import say, warn
from bigfair.core.metrics import FEWEST_SHUFFLED_CLICKS
from bigfair.core.tokenizer import TITLE_TOKENS
from bigfair.etl.health import SHARES, days_of, findings_in
from bigfair.etl.options import MULTILINGUAL_TOKENIZER
from bigfair.report.tables import Table, notebook_html
from bigfair.store.dataset import Dataset
from bigfair.store.manifest import NO_SPLIT, SPLITS, WORDS, Part, TokenTable, by_day, day_text

# English titles with BERT's tokenizer lie well below each of these.
MAX_UNKNOWN_SHARE = 0.01
MAX_PIECES_PER_WORD = 2.0
MAX_TRUNCATED_SHARE = 0.10


def dataset_stats(dataset: Dataset) -> dict[str, Any]:
    manifest, effect = dataset.manifest, dataset.manifest.position_effect
    findings = findings_in(manifest.parts, manifest.ingestion)
    shares = {day.number: day.shares for day in days_of(manifest.parts)}

    def of_split(name: str, parts: Sequence[Part]) -> dict[str, Any]:
        return _totals(parts) | {
            "users": manifest.users[name],
            "labelled_impressions": sum(part.labelled for part in parts),
            "samples": sum(p.samples.rows for p in parts if p.samples and p.split == "train"),
        }

    def of_day(number: int, parts: Sequence[Part]) -> dict[str, Any]:
        return {
            "day": day_text(number),
            "splits": sorted({part.split for part in parts} & set(SPLITS)),
            **shares.get(number, dict.fromkeys(SHARES)),
            **_totals(parts),
            "failed_checks": [each.check for each in findings if each.day == number],
        }

    return {
        "version": manifest.version,
        "news": manifest.articles,
        "cold_threshold": manifest.cold_threshold,
        "splits": {name: of_split(name, dataset.parts(name)) for name in SPLITS},
        "all": of_split("all", manifest.parts),
        "days": [of_day(*each) for each in by_day(manifest.parts).items()],
        "health": [{"day": day_text(d), "check": c, "message": text} for d, c, text in findings],
        "tokenizers": [_fit(table, manifest.articles) for table in manifest.token_tables],
        "popularity_delay_seconds": manifest.popularity and manifest.popularity.delay_seconds,
        "segments": manifest.segments,
        "has_positions": any(part.positions for part in manifest.parts),
        "position_effect": effect and effect.model_dump(mode="json"),
        "rejected": manifest.rejected,
        "noted": manifest.noted,
        "caveats": manifest.caveats,
    }


def _totals(parts: Sequence[Part]) -> dict[str, Any]:
    impressions = sum(part.impressions.rows for part in parts)
    cold = sum(part.cold_impressions for part in parts)
    history = sum(part.history_clicks for part in parts)
    return {
        "impressions": impressions,
        "clicks": sum(part.clicks for part in parts),
        "cold_impressions": cold,
        "anonymous_impressions": sum(part.anonymous_impressions for part in parts),
        "cold_share": cold / impressions if impressions else None,
        "mean_history": history / impressions if impressions else None,
    }


def _fit(table: TokenTable, articles: int) -> dict[str, Any]:
    tokens = sum(file.tokens for file in table.files)
    unknown = sum(file.unknown_tokens for file in table.files) / max(tokens, 1)
    pieces = tokens / max(sum(file.words for file in table.files), 1)
    cut = sum(file.truncated_titles for file in table.files) / articles
    signs = {
        f"{unknown:.1%} of tokens are unknown": unknown > MAX_UNKNOWN_SHARE,
        f"a word takes {pieces:.1f} pieces": pieces > MAX_PIECES_PER_WORD,
        f"{cut:.0%} of titles are cut at {TITLE_TOKENS} tokens": cut > MAX_TRUNCATED_SHARE,
    }
    return {
        "name": table.name,
        "fingerprint": table.fingerprint,
        "tokens_per_title": tokens / articles,
        "pieces_per_word": pieces,
        "unknown_share": unknown,
        "truncated_share": cut,
        "warnings": [sign for sign, seen in signs.items() if seen],
    }


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _counts_table(stats: dict[str, Any], dataset: Dataset) -> Table:
    columns = [*stats["splits"].values(), stats["all"]]

    def row(label: str, key: str, form: str = ",") -> list[str]:
        return [label, *(_cell(each[key], form) for each in columns)]

    def total(label: str, text: str) -> list[str]:
        return [label, *[""] * len(SPLITS), text]

    rows = [
        row("Users", "users"),
        total("News", f"{stats['news']:,}"),
        row("Impressions", "impressions"),
        row("Clicks", "clicks"),
        row("Training samples", "samples"),
        total("Tokens per title", f"{stats['tokenizers'][0]['tokens_per_title']:.2f}"),
        row("Mean history length", "mean_history", ".2f"),
        row(f"Cold impressions (≤ {stats['cold_threshold']} clicks)", "cold_impressions"),
        row("Cold share", "cold_share", ".2%"),
    ]
    if stats["all"]["anonymous_impressions"]:
        rows.append(row("Logged-out impressions", "anonymous_impressions"))
    return Table(f"{dataset.location}, version {stats['version']}", ["", *SPLITS, "all"], rows)


def _about_position(has_positions: bool, effect: dict[str, Any] | None) -> str:
    if not effect:
        return (
            "The log has positions, but their effect is not known, so whatever stood high will seem "
            "better than it is. Give --position-effect, or shuffle a few lists (serve "
            f"--shuffle-share) until those have {FEWEST_SHUFFLED_CLICKS} clicks."
        )
    if not has_positions:
        return (
            "The position effect is not used, since no impression has positions. Name their column "
            "with --column position=NAME. It applies to the files that are read from then on."
        )
    source = f"from {effect['clicks']:,} clicks in shuffled lists"
    first = ", ".join(f"{look:.0%}" for look in effect["looks"][:5])
    return (
        f"Position effect, {'as given' if effect['source'] == 'given' else source}: the first "
        f"positions get {first} of the looks of the best."
    )


def _days_table(stats: dict[str, Any]) -> Table:
    header = ["Day", "Split", "Impressions", "Clicks", *SHARES.values()]
    rows = [
        [day["day"], ", ".join(day["splits"]) or NO_SPLIT]
        + [_cell(day[key], ",") for key in ("impressions", "clicks")]
        + [_cell(day[key], ".1%") for key in SHARES]
        for day in stats["days"]
    ]
    return Table("By day (UTC)", header, rows)


def _tokens_table(stats: dict[str, Any]) -> Table:
    header = ["Tokenizer", "Tokens per title", "Pieces per word", "Unknown", "Truncated"]
    rows = [
        [fit["name"]]
        + [_cell(fit[key], ".2f") for key in ("tokens_per_title", "pieces_per_word")]
        + [_cell(fit[key], ".2%") for key in ("unknown_share", "truncated_share")]
        for fit in stats["tokenizers"]
    ]
    return Table("Token tables", header, rows)


class DatasetResult(Dataset):
    """A `Dataset` that stands for its path in later calls, and shows its counts in a notebook."""

    def to_dict(self) -> dict[str, Any]:
        """What `stats --json` prints."""
        return dataset_stats(self)

    def show(self, with_details: bool = False) -> None:
        stats = self.to_dict()
        _counts_table(stats, self).print()
        if stats["segments"]:
            say(f"Segments: {', '.join(stats['segments'])}")
        if stats["has_positions"] or stats["position_effect"]:
            say(_about_position(stats["has_positions"], stats["position_effect"]))
        for kind in ("rejected", "noted"):
            for reason, count in stats[kind].items():
                say(f"{kind.title()}: {count:,} × {reason}")
        for caveat in stats["caveats"]:
            say(caveat)
        if with_details:
            _days_table(stats).print()
            say("Health checks" if stats["health"] else "All health checks pass.")
            for finding in stats["health"]:
                say(f"  {finding['message']}")
            say()
            _tokens_table(stats).print()
        self.warn_of_faults()

    def warn_of_faults(self) -> None:
        tables, articles = self.manifest.token_tables, self.manifest.articles
        faults = [(t.name, _fit(t, articles)["warnings"]) for t in tables if t.name != WORDS]
        better = next((name for name, own in faults if not own), None)
        remedy = (
            f"Train a backbone with the vocabulary of {better}."
            if better
            else "Try a backbone for their language: "
            f"bigfair etl tokenize {self.location} --tokenizer {MULTILINGUAL_TOKENIZER}"
        )
        for name, own in faults:
            if own:
                warn(f"{name} suits these titles badly: {'; '.join(own)}. {remedy}")
        if rejected := sum(self.manifest.rejected.values()):
            warn(f"{rejected:,} malformed rows were set aside in {self.location / 'rejected'}")

    def __fspath__(self) -> str:
        return self.location.uri

    def __repr__(self) -> str:
        return f"<dataset {self.location}, version {self.manifest.version}>"

    def _repr_html_(self) -> str:
        stats = self.to_dict()
        findings = [finding["message"] for finding in stats["health"]]
        tables = [_counts_table(stats, self), _days_table(stats)]
        return notebook_html([*findings, *stats["caveats"]], tables)
