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
from bigfair.core.position import PositionEffect
from bigfair.core.spark import spark_session, spark_work
from bigfair.etl.health import days_of, findings_in, leak_caveats, sound_alarm, without_early_strays
from bigfair.etl.options import EtlOptions
from bigfair.etl.writing.context import measure_positions, with_added
from bigfair.etl.writing.news import (
    NamedTokenizer,
    add_token_tables,
    build_word_tokenizer,
    tokenize_news,
    write_news,
)
from bigfair.etl.writing.parts import count_users
from bigfair.etl.writing.rejects import Ledger
from bigfair.etl.writing.signals import add_signals, has_all_signals
from bigfair.signals.view_weights import view_weights
from bigfair.store.dataset import DATA_FOLDERS, DATASET, STAGING, Dataset, manifests_in, publish
from bigfair.store.forgotten import FORGOTTEN_FILE, Forgotten
from bigfair.store.location import Location, Place
from bigfair.store.manifest import SPLITS, WORDS, Ingestion, Manifest, Part, Popularity, SourceLog
from bigfair.store.ownership import Claim, Inputs
from bigfair.store.packs import pack_stored, repacked
from bigfair.store.tables import DataFile

EARLY_STRAYS = "impressions dated long before the rest, kept but left out of the health checks"


@dataclass
class Job:
    location: Location
    options: EtlOptions
    previous: Dataset | None
    claim: Claim
    ledger: Ledger

    @cached_property
    def vocabularies(self) -> list[NamedTokenizer]:
        return [NamedTokenizer.load(name) for name in self.options.tokenizers if name != WORDS]

    @cached_property
    def spark(self) -> SparkSession:
        _ = self.vocabularies  # A mistyped tokenizer should fail before the long work, not after.
        return spark_session(self.options.master)

    @cached_property
    def forgotten(self) -> Forgotten:
        return Forgotten.read(self.location)

    @cached_property
    def segments(self) -> list[str]:
        stored = self.previous.manifest.segments if self.previous else []
        return with_added(stored, self.options.segments)

    @property
    def adds_segments(self) -> bool:
        return self.previous is not None and self.segments != self.previous.manifest.segments

    @property
    def staging(self) -> Location:
        """For unpacked files. It lies in the dataset because executors can reach that."""
        return self.location / STAGING

    def refuse_other_settings(
        self, inputs: Mapping[str, object], in_effect: Mapping[str, object] | None = None
    ) -> None:
        """`in_effect` stands in for stored settings of which a part did nothing."""
        if self.previous:
            stored, delay = self.previous.manifest.settings, "popularity delay in seconds"
            earlier = self._popularity.delay_seconds if self._popularity else self._delay
            given = self._recorded(inputs) | {delay: self._delay}
            refuse_changes(self.location, {**stored, **(in_effect or {}), delay: earlier}, given)

    @property
    def _popularity(self) -> Popularity | None:
        return self.previous.manifest.popularity if self.previous else None

    @property
    def _delay(self) -> int:
        before = self._popularity
        return self.options.delay_seconds(before.delay_seconds if before else None)

    def renew_popularity(self, dataset: Dataset) -> Dataset:
        """A new version with all signals, at the delay of the settings, unless this is one."""
        manifest, stored = dataset.manifest, dataset.manifest.popularity
        is_sampled = manifest.is_sampled
        if stored and has_all_signals(stored, is_sampled) and stored.delay_seconds == self._delay:
            return dataset
        return self._recounted(manifest)

    @property
    def _given_effect(self) -> PositionEffect | None:
        earlier = self.previous.manifest.position_effect if self.previous else None
        return self.options.given_effect(earlier)

    def _recounted(self, manifest: Manifest) -> Dataset:
        parts, popularity, effect = self._counted(manifest.parts, manifest.is_sampled)
        changes = {"parts": parts, "popularity": popularity, "position_effect": effect}
        return self._published(
            manifest.model_copy(update={**changes, "version": manifest.version + 1})
        )

    def _counted(
        self, parts: list[Part], is_sampled: bool
    ) -> tuple[list[Part], Popularity, PositionEffect | None]:
        views, estimated = measure_positions(self.location, parts)
        effect = self._given_effect or estimated
        so_far = self.previous.view_weights if self.previous else None
        weights = view_weights(effect, views, so_far)
        if self.previous and weights != so_far:
            note(
                "The effect of position has changed, so all days with positions are counted again."
            )
        parts, popularity = add_signals(
            self.spark, self.location, parts, self._delay, self._popularity, is_sampled, weights
        )
        return parts, popularity, effect

    def check_health(self, parts: list[Part]) -> None:
        """For splits that the user has given whole."""
        remedy = "Nothing is published. Mend the logs, or publish them as they are without --check."
        sound_alarm(findings_in(parts, None), self.options.check, remedy)

    def keep(self, dataset: Dataset) -> Dataset:
        """End a job whose data is there already. It may still ask for a tokenizer or an effect."""
        vocabularies = self._with_words(dataset.manifest.news, WORDS in self.options.tokenizers)
        kept = add_token_tables(dataset, vocabularies, self.claim, self.options.master)
        stored = dataset.manifest.position_effect
        if self._given_effect != (stored if stored and stored.source == "given" else None):
            return self._recounted(kept.manifest)
        if kept is dataset:
            note(f"{dataset.location} is up to date: nothing to do.")
        return kept

    def _with_words(self, news: Sequence[DataFile], anew: bool) -> list[NamedTokenizer]:
        if not anew:
            return self.vocabularies
        words = build_word_tokenizer(self.spark, self.location, news)
        return [*self.vocabularies, NamedTokenizer.of(WORDS, words)]

    def publish(
        self,
        inputs: Mapping[str, object],
        news: pa.Table,
        parts: list[Part],
        ingestion: Ingestion | None = None,
        logs: Mapping[str, SourceLog] | None = None,
    ) -> Dataset:
        used = {part.day_number for part in parts if part.split in SPLITS}
        findings = [each for each in findings_in(parts, ingestion) if each.day in used]
        days = days_of(parts)
        strays = days[: len(days) - len(without_early_strays(days))]
        self.ledger.noted[EARLY_STRAYS] = sum(day.impressions for day in strays)
        news_files = write_news(self.location, news)
        earlier = self.previous.manifest if self.previous else None
        token_tables = earlier.token_tables if earlier else []
        # Later nights keep the first one's words, so that their runs can start from each other.
        vocabularies = self._with_words(news_files, anew=not earlier)
        parts, popularity, effect = self._counted(parts, bool(inputs.get("clicks_only")))
        manifest = Manifest(
            version=earlier.version + 1 if earlier else 1,
            settings=self._recorded(inputs),
            cold_threshold=self.options.cold_threshold,
            articles=pc.count(news["title"]).as_py(),
            news=news_files,
            token_tables=tokenize_news(
                self.spark, self.location, news_files, vocabularies, token_tables
            ),
            parts=parts,
            users=count_users(self.spark, self.location, parts),
            rejected=dict(sorted(self.ledger.rejected.items())),
            rejected_files=self.ledger.files,
            noted=dict(sorted((+self.ledger.noted).items())),
            caveats=self.ledger.caveats + leak_caveats(findings),
            logs=dict(logs or {}),
            segments=self.segments,
            ingestion=ingestion,
            popularity=popularity,
            position_effect=effect,
            former_identities=earlier.former_identities if earlier else {},
        )
        return self._published(manifest)

    def _published(self, manifest: Manifest) -> Dataset:
        manifest = repacked(manifest, partial(pack_stored, self.location))
        self.claim.confirm()
        return publish(self.location, manifest)

    def _recorded(self, inputs: Mapping[str, object]) -> dict[str, object]:
        return {**inputs, "cold_threshold": self.options.cold_threshold}


@contextmanager
def etl_job(out: Place, options: EtlOptions, inputs: Inputs = ()) -> Iterator[Job]:
    location = Location.of(out)
    options.delay_seconds(None)  # A mistyped one should fail before the long work.
    options.given_effect(None)
    manifests = manifests_in(location)
    with DATASET.claim(location, inputs) as held:
        previous = None
        if manifest := manifests.current():
            manifests.mend_copy(manifest)
            previous = Dataset(location, manifest)
            previous.require_intact()
        was_empty = not previous and not set(DATASET.own_files(location)) - {FORGOTTEN_FILE}
        job = Job(location, options, previous, held, Ledger(location, options.max_rejected))
        try:
            with spark_work():
                yield job
        finally:
            held.confirm()
            DATASET.clear(location, STAGING)
            if was_empty and not manifests.numbers():  # A first build that fails leaves nothing.
                for folder in DATA_FOLDERS:
                    DATASET.clear(location, folder)
