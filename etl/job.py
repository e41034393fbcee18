"""The frame of every ETL job: claim the folder, do the work, write the manifest last."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession

from bigfair.core.console import note
from bigfair.core.errors import refuse_changes
from bigfair.core.spark import spark_session, spark_work
from bigfair.etl.health import days_of, findings_in, leak_caveats, without_early_strays
from bigfair.etl.options import EtlOptions, UpdateOptions
from bigfair.etl.stats import DatasetResult
from bigfair.etl.writing.context import measure_positions
from bigfair.etl.writing.news import Vocabulary, build_word_tokenizer, tokenize_news, write_news
from bigfair.etl.writing.parts import count_users
from bigfair.etl.writing.rejects import Ledger
from bigfair.etl.writing.signals import add_signals, is_up_to_date
from bigfair.inputs.rows import segment_names
from bigfair.signals.totals import view_weights
from bigfair.store.dataset import DATA_FOLDERS, DATASET, STAGING, Dataset, manifests_in, publish
from bigfair.store.forgotten import FORGOTTEN_FILE, Forgotten
from bigfair.store.location import Location, Place
from bigfair.store.manifest import (
    SPLITS,
    WORDS,
    Ingestion,
    Manifest,
    Part,
    Popularity,
    SourceLog,
    pack_stored,
    repacked,
)
from bigfair.store.ownership import Claim, Inputs
from bigfair.store.tables import DataFile

EARLY_STRAYS = "impressions dated long before the rest, kept but left out of the health checks"


@dataclass
class Job:
    location: Location
    options: EtlOptions
    previous: Manifest | None
    claim: Claim
    ledger: Ledger

    @cached_property
    def spark(self) -> SparkSession:
        _ = self._vocabularies  # A mistyped tokenizer should fail before the long work, not after.
        return spark_session(self.options.master)

    @cached_property
    def forgotten(self) -> Forgotten:
        return Forgotten.read(self.location)

    @cached_property
    def segments(self) -> list[str]:
        """A dataset keeps the segments that it has, in their order, and new ones follow."""
        stored = self.previous.segments if self.previous else []
        return segment_names([*stored, *self.options.segments], "--segment")

    @property
    def adds_segments(self) -> bool:
        return self.previous is not None and self.segments != self.previous.segments

    @property
    def earlier_parts(self) -> list[Part]:
        return self.previous.parts if self.previous else []

    @property
    def delay(self) -> int:
        """Of the popularity signals, in seconds."""
        before = self._popularity
        return self.options.delay_seconds(before.delay_seconds if before else None)

    def refuse_other_settings(
        self, inputs: Mapping[str, object], in_effect: Mapping[str, object] | None = None
    ) -> None:
        """`in_effect` stands in for stored settings of which a part did nothing."""
        if self.previous:
            name = "popularity delay in seconds"
            delay = self._popularity.delay_seconds if self._popularity else self.delay
            stored = {**self.previous.settings, **(in_effect or {}), name: delay}
            refuse_changes(self.location, stored, self._settings(inputs) | {name: self.delay})

    def keep(self, manifest: Manifest, count_again: bool = False) -> DatasetResult:
        """End a job whose data is there already. It may still ask for a tokenizer or an effect."""
        vocabularies = self._with_words(manifest.news, WORDS in self.options.tokenizers)
        present, after = {table.fingerprint for table in manifest.token_tables}, manifest
        if any(each.fingerprint not in present for each in vocabularies):
            after = self._with_tokens(after, vocabularies)
        stored = manifest.position_effect
        was_given = stored if stored and stored.source == "given" else None
        if count_again or self.options.given_effect(stored) != was_given:
            after = self._with_signals(after)
        if after is not manifest:
            return self._published(after)
        note(f"{self.location} is up to date: nothing to do.")
        return DatasetResult(self.location, manifest)

    def publish(
        self,
        inputs: Mapping[str, object],
        news: pa.Table,
        parts: list[Part],
        ingestion: Ingestion | None = None,
        logs: Mapping[str, SourceLog] | None = None,
    ) -> DatasetResult:
        earlier, ledger = self.previous, self.ledger
        used = {part.day_number for part in parts if part.split in SPLITS}
        findings = [each for each in findings_in(parts, ingestion) if each.day in used]
        days = days_of(parts)
        strays = days[: len(days) - len(without_early_strays(days))]
        ledger.noted[EARLY_STRAYS] = sum(day.impressions for day in strays)
        ledger.noted["news ids with no article"] = news["title"].null_count
        manifest = Manifest(
            version=0,
            settings=self._settings(inputs),
            cold_threshold=self.options.cold_threshold,
            articles=pc.count(news["title"]).as_py(),
            news=write_news(self.location, news),
            token_tables=earlier.token_tables if earlier else [],
            parts=parts,
            users=count_users(self.spark, self.location, parts),
            rejected=dict(sorted(ledger.rejected.items())),
            rejected_files=ledger.files,
            noted=dict(sorted((+ledger.noted).items())),
            caveats=ledger.caveats + leak_caveats(findings),
            logs=dict(logs or {}),
            segments=self.segments,
            ingestion=ingestion,
            former_identities=earlier.former_identities if earlier else {},
        )
        # Later nights keep the first one's words, so that their runs can start from each other.
        vocabularies = self._with_words(manifest.news, anew=not earlier)
        return self._published(self._with_signals(self._with_tokens(manifest, vocabularies)))

    @cached_property
    def _vocabularies(self) -> list[Vocabulary]:
        return [Vocabulary.load(name) for name in self.options.tokenizers if name != WORDS]

    @property
    def _popularity(self) -> Popularity | None:
        return self.previous.popularity if self.previous else None

    def _settings(self, inputs: Mapping[str, object]) -> dict[str, object]:
        return {**inputs, "cold_threshold": self.options.cold_threshold}

    def _with_words(self, news: Sequence[DataFile], anew: bool) -> list[Vocabulary]:
        words = [build_word_tokenizer(self.spark, self.location, news)] if anew else []
        return [*self._vocabularies, *(Vocabulary.of(WORDS, each) for each in words)]

    def _with_tokens(self, manifest: Manifest, vocabularies: list[Vocabulary]) -> Manifest:
        token_tables = tokenize_news(self.spark, self.location, manifest, vocabularies)
        return manifest.model_copy(update={"token_tables": token_tables})

    def _with_signals(self, manifest: Manifest) -> Manifest:
        views, estimated = measure_positions(self.location, manifest.parts)
        earlier, before = self.previous, self._popularity
        effect = (
            self.options.given_effect(earlier.position_effect if earlier else None) or estimated
        )
        so_far = before.view_weights if before else None
        weights = view_weights(effect, views, so_far)
        if earlier and weights != so_far:
            note(
                "The effect of position has changed, so all days with positions are counted again."
            )
        dataset = Dataset(self.location, manifest.model_copy(update={"position_effect": effect}))
        counted = add_signals(self.spark, dataset, before, self.delay, weights)
        return repacked(counted, partial(pack_stored, self.location))

    def _published(self, manifest: Manifest) -> DatasetResult:
        version = self.previous.version + 1 if self.previous else 1
        self.claim.confirm()
        published = publish(self.location, manifest.model_copy(update={"version": version}))
        return DatasetResult(self.location, published.manifest)


@contextmanager
def etl_job(out: Place, options: EtlOptions, inputs: Inputs = ()) -> Iterator[Job]:
    location = Location.of(out)
    options.delay_seconds(None)  # A mistyped one should fail before the long work.
    options.given_effect(None)
    manifests = manifests_in(location)
    with DATASET.claim(location, inputs) as held:
        if previous := manifests.current():
            manifests.mend_copy(previous)
            Dataset(location, previous).require_intact()
        was_empty = not previous and not set(DATASET.own_files(location)) - {FORGOTTEN_FILE}
        try:
            with spark_work():
                yield Job(location, options, previous, held, Ledger(location, options.max_rejected))
        finally:
            held.confirm()
            DATASET.clear(location, STAGING)
            if was_empty and not manifests.numbers():  # A first build that fails leaves nothing.
                for folder in DATA_FOLDERS:
                    DATASET.clear(location, folder)


def update_dataset(place: Place, options: UpdateOptions, renew_signals: bool) -> DatasetResult:
    """Add tokens, or the signals that a dataset lacks at the delay of the options."""
    with etl_job(Dataset.open(place).location, options) as job:
        manifest = Dataset.open(place).manifest
        return job.keep(manifest, renew_signals and not is_up_to_date(manifest, job.delay))
