"""The frame of every ETL job: claim the folder, do the work, write the manifest last."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession
from tokenizers import Tokenizer

from bigfair.core.console import note
from bigfair.core.errors import refuse_changes
from bigfair.core.metrics import PositionEffect
from bigfair.core.options import listed
from bigfair.core.spark import spark_session, spark_work
from bigfair.etl.context import measure_positions
from bigfair.etl.health import days_of, findings_in, leak_caveats, without_early_strays
from bigfair.etl.ledger import Ledger
from bigfair.etl.news import tokenize_news, tokenizer_named, word_tokenizer, write_news
from bigfair.etl.options import EtlOptions, EventsOptions, SegmentOptions, UpdateOptions
from bigfair.etl.parts import PartWriter, count_users
from bigfair.etl.signals import add_signals, whole_signals
from bigfair.etl.stats import DatasetResult
from bigfair.inputs.rows import segment_names
from bigfair.signals.totals import view_weights
from bigfair.store.dataset import DATA_FOLDERS, DATASET, STAGING, Dataset, manifests_in, publish
from bigfair.store.forgotten import FORGOTTEN_FILE
from bigfair.store.location import Location, Place
from bigfair.store.manifest import (
    SPLITS,
    WORDS,
    Ingestion,
    Manifest,
    Part,
    SourceLog,
    pack_stored,
    repacked,
)
from bigfair.store.ownership import Claim, Inputs

EARLY_STRAYS = "impressions dated long before the rest, kept but left out of the health checks"


class Job:
    """It joins the options with what the dataset remembers, and ends in `keep` or `publish`."""

    def __init__(
        self, location: Location, options: EtlOptions, previous: Manifest | None, claim: Claim
    ) -> None:
        self.location, self.options, self.previous, self._claim = location, options, previous, claim
        self.ledger = Ledger(location, options.max_rejected)
        self.cleanup = ExitStack()  # of the frames that Spark holds
        self.earlier_parts = previous.parts if previous else []

        stored = previous.segments if previous else []
        named = listed(options.segment) if isinstance(options, SegmentOptions) else []
        self.segments = segment_names([*stored, *named], "--segment")
        self.adds_segments = previous is not None and self.segments != stored
        self.writer = PartWriter(location, self.segments, options.cold_threshold)

        self._popularity = previous.popularity if previous else None
        self._earlier_delay = self._popularity.delay_seconds if self._popularity else None
        self._delay = options.delay_seconds(self._earlier_delay)

        effect = previous.position_effect if previous else None
        self._given_before = self._given = effect if effect and effect.source == "given" else None
        if isinstance(options, EventsOptions) and (text := options.position_effect) is not None:
            self._given = None if text.strip().lower() == "estimate" else PositionEffect.parse(text)

    @cached_property
    def spark(self) -> SparkSession:
        _ = self._tokenizers  # A mistyped one should fail before the long work, not after.
        return spark_session(self.options.master)

    @cached_property
    def _tokenizers(self) -> dict[str, Tokenizer]:
        return {name: tokenizer_named(name) for name in self.options.tokenizers if name != WORDS}

    def settle(self, inputs: Mapping[str, object], **in_effect: object) -> None:
        """Fix the settings, and refuse any that differ from the dataset's.

        `in_effect` stands in for stored settings of which a part did nothing.
        """
        self._settings = {**inputs, "cold_threshold": self.options.cold_threshold}
        if self.previous:
            name = "popularity delay in seconds"
            delay = self._delay if self._earlier_delay is None else self._earlier_delay
            stored = {**self.previous.settings, **in_effect, name: delay}
            refuse_changes(self.location, stored, self._settings | {name: self._delay})

    def keep(self, renew_signals: bool = False) -> DatasetResult:
        """End a job whose data is there already. It may still add tokens, or count signals again."""
        assert self.previous
        manifest = self._with_tokens(self.previous, count_words=WORDS in self.options.tokenizers)
        are_stale = not whole_signals(self._popularity, manifest)
        are_stale |= self._delay != self._earlier_delay
        if (renew_signals and are_stale) or self._given != self._given_before:
            manifest = self._with_signals(manifest)
        if manifest != self.previous:
            return self._published(manifest)
        note(f"{self.location} is up to date: nothing to do.")
        return DatasetResult(self.location, manifest)

    def publish(
        self, news: pa.Table, parts: list[Part], origin: Ingestion | dict[str, SourceLog]
    ) -> DatasetResult:
        """`origin` is where an event log was left off, or the log of each split."""
        ingestion, logs = (origin, {}) if isinstance(origin, Ingestion) else (None, origin)
        self.cleanup.close()
        earlier, ledger = self.previous, self.ledger
        used = {part.day_number for part in parts if part.split in SPLITS}
        findings = [each for each in findings_in(parts, ingestion) if each.day in used]
        days = days_of(parts)
        strays = days[: len(days) - len(without_early_strays(days))]
        ledger.noted[EARLY_STRAYS] = sum(day.impressions for day in strays)
        ledger.noted["news ids with no article"] = news["title"].null_count
        manifest = Manifest(
            version=0,
            settings=self._settings,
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
            segments=self.segments,
            logs=logs,
            ingestion=ingestion,
            former_identities=earlier.former_identities if earlier else {},
        )
        # Later nights keep the first one's words, so that their runs can start from each other.
        return self._published(self._with_signals(self._with_tokens(manifest, not earlier)))

    def _with_tokens(self, manifest: Manifest, count_words: bool) -> Manifest:
        dataset = Dataset(self.location, manifest)
        tokenizers = dict(self._tokenizers)
        if count_words:
            tokenizers[WORDS] = word_tokenizer(self.spark, dataset)
        return tokenize_news(lambda: self.spark, dataset, tokenizers)

    def _with_signals(self, manifest: Manifest) -> Manifest:
        views, estimated = measure_positions(self.location, manifest.parts)
        effect = self._given or estimated
        so_far = self._popularity.view_weights if self._popularity else None
        weights = view_weights(effect, views, so_far)
        if self.previous and weights != so_far:
            note(
                "The effect of position has changed, so all days with positions are counted again."
            )
        dataset = Dataset(self.location, manifest.model_copy(update={"position_effect": effect}))
        counted = add_signals(self.spark, dataset, self._popularity, self._delay, weights)
        return repacked(counted, partial(pack_stored, self.location))

    def _published(self, manifest: Manifest) -> DatasetResult:
        version = self.previous.version + 1 if self.previous else 1
        self._claim.confirm()
        published = publish(self.location, manifest.model_copy(update={"version": version}))
        return DatasetResult(self.location, published.manifest)


@contextmanager
def etl_job(out: Place, options: EtlOptions, inputs: Inputs = ()) -> Iterator[Job]:
    location = Location.of(out)
    manifests = manifests_in(location)
    with DATASET.claim(location, inputs) as held:
        if previous := manifests.current():
            manifests.mend_copy(previous)
            Dataset(location, previous).require_intact()
        was_empty = not previous and not set(DATASET.own_files(location)) - {FORGOTTEN_FILE}
        try:
            job = Job(location, options, previous, held)
            with spark_work(), job.cleanup:
                yield job
        finally:
            held.confirm()
            DATASET.clear(location, STAGING)
            if was_empty and not manifests.numbers():  # A first build that fails leaves nothing.
                for folder in DATA_FOLDERS:
                    DATASET.clear(location, folder)


def update_dataset(place: Place, options: UpdateOptions, renew_signals: bool) -> DatasetResult:
    """Add tokens, or the signals that a dataset lacks at the delay of the options."""
    with etl_job(Dataset.open(place).location, options) as job:
        return job.keep(renew_signals)
