"""One worker's copy of the state, with the model that answers from it.

That model's catalogue is derived from its export and the service's edits alone."""

import base64
import math
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from safetensors.numpy import save

from bigfair.core.ragged import Array
from bigfair.events.times import time_of
from bigfair.recommend.arguments import microseconds_now
from bigfair.recommend.catalogue import Columns, Pin
from bigfair.recommend.lists import Lister
from bigfair.serve.promotion import load_and_try
from bigfair.serve.state import StateAway, StateLog
from bigfair.serve.state.entries import Edits, Entry, State, StoryFields
from bigfair.serve.state.state_copy import StateCopy
from bigfair.signals.live.counter import PopularityCounter
from bigfair.signals.totals import MICROSECONDS_PER_MINUTE, MINUTES_PER_DAY
from bigfair.store.manifest import EPOCH
from bigfair.store.model import NEWS_FILE, UNTITLED_FILE, ModelFolder

_VECTORS_AT_ONCE = 256
_IDLE_SECONDS = 600  # After so long without a request, as in a replay, nothing is kept prepared.
_PAUSE_FACTOR = 9  # It pauses nine times as long as it worked, and so takes a tenth of a core.


class ServedModel:
    def __init__(self, folder: ModelFolder, log: StateLog) -> None:
        self.folder, self.identity = folder, folder.record.identity
        self.recommender = load_and_try(folder)
        self.encoders, self._log = self.recommender.encoders, log
        self._exported = self.recommender.catalogue
        texts = [folder.read(name, ["abstract"]) for name in (NEWS_FILE, UNTITLED_FILE)]
        has_abstracts = all(each.num_columns for each in texts)  # Formats 1 and 2 keep none.
        self._abstracts = pa.concat_tables(texts)[0] if has_abstracts else None
        self._editing = threading.Lock()
        self._state: State | None = None
        self._applied = Edits()

    def story(self, news_id: str, edits: Edits) -> StoryFields | None:
        return _edited(news_id, self._exported_story(news_id), edits)

    def is_blocked(self, news_id: str, edits: Edits) -> bool:
        return bool(edits.rules.get(news_id, {}).get("blocked", news_id in self._exported.blocked))

    def all_ids(self, edits: Edits) -> set[str]:
        """The ids of exported and added articles, with exported ones that were removed."""
        return {*self._exported.columns.ids[self._exported.has_article], *edits.added}

    def vectors_of(self, stories: dict[str, StoryFields]) -> Array:
        """[stories, size]. A story whose text is in the export has the export's vector."""
        vectors, reworded = np.empty((len(stories), self.encoders.size), np.float32), []
        exported_rows = self._exported.find(stories)
        for row, (news_id, story) in enumerate(stories.items()):
            if self._reads_as(story, self._exported_story(news_id)):
                vectors[row] = self._exported.columns.vectors[exported_rows[row]]
            else:
                reworded.append((row, news_id))
        for first in range(0, len(reworded), _VECTORS_AT_ONCE):
            some = reworded[first : first + _VECTORS_AT_ONCE]
            found = self._shared_vectors({news_id: stories[news_id] for _, news_id in some})
            for row, news_id in some:
                vectors[row] = np.frombuffer(found[news_id], np.float32, offset=4)
        return vectors

    def _shared_vectors(self, stories: dict[str, StoryFields]) -> dict[str, bytes]:
        """One worker encodes each, and the others find it in the store, after its checksum.

        One that is missing or damaged there is encoded again, so the store may fail at any time.
        """

        def with_checksum(news_id: str, vector: bytes) -> bytes:
            """It covers the text too, so a corrected story never gets its old vector."""
            text = self.encoders.text_read(*stories[news_id].to_encode)
            return zlib.crc32(vector, zlib.crc32(text)).to_bytes(4) + vector

        ids, found = list(stories), {}
        with suppress(StateAway):
            stored = zip(ids, self._log.vectors(self.encoders.identity, ids), strict=True)
            found = {i: own for i, own in stored if own and own == with_checksum(i, own[4:])}
        if missing := [each for each in ids if each not in found]:
            texts = zip(*(stories[each].to_encode for each in missing), strict=True)
            rows = zip(missing, self.encoders.news(*texts).numpy(), strict=True)
            found |= (encoded := {i: with_checksum(i, row.tobytes()) for i, row in rows})
            self._save_vectors(encoded)
        return found

    def _save_vectors(self, vectors: Mapping[str, bytes | None]) -> None:
        with suppress(StateAway):
            self._log.save_vectors(self.encoders.identity, vectors)

    def counts_age(self) -> float:
        """Seconds since the newest event, to a minute. NaN if there has been none."""
        newest, record = self.recommender.counter.newest_minute(), self.folder.record
        if newest is None and record.popularity_day and not record.is_starter:
            newest = (record.popularity_day - EPOCH).days * MINUTES_PER_DAY - 1
        return math.nan if newest is None else max(time.time() - 60 * (newest + 1), 0)

    def has_applied(self, state: State) -> bool:
        return state is self._state and state.edits is self._applied

    def apply(self, state: State) -> None:
        """Apply the edits since the last call, or all of them if the state was loaded anew."""
        with self._editing:
            catalogue, before, edits = self.recommender.catalogue, self._applied, state.edits
            if state is not self._state:
                catalogue, before = self._exported, Edits()
            elif edits is before:
                return
            gone, fresh = [], {}
            for news_id in edits.differences(before):
                exported = self._exported_story(news_id)
                if not (story := _edited(news_id, exported, edits)):
                    gone.append(news_id)
                elif not self._is_as_exported(story, exported):
                    fresh[news_id] = story
                elif not self._is_as_exported(_edited(news_id, exported, before), exported):
                    fresh[news_id] = exported or story
            catalogue = catalogue.changed(gone, self._columns(fresh) if fresh else None)
            ruled = [*self._exported.blocked, *edits.rules]
            blocked = [news_id for news_id in ruled if self.is_blocked(news_id, edits)]
            self.recommender.catalogue = catalogue.with_rules(blocked, _pins(edits))
            self._state, self._applied = state, edits
        if removals := {each: None for each in gone if each in before.added}:
            self._save_vectors(removals)

    def _exported_story(self, news_id: str) -> StoryFields | None:
        if not (article := self._exported.article(news_id)):
            return None
        [row] = self._exported.find([news_id])
        return StoryFields.model_construct(
            title=article.title,
            abstract=None if self._abstracts is None else self._abstracts[row].as_py(),
            category=article.category,
            published=article.published,
            is_dated=bool(self._exported.columns.is_dated[row]),
            tags=self._exported.columns.tags[row],
            data=self._exported.columns.data[row],
        )

    def _is_as_exported(self, story: StoryFields | None, exported: StoryFields | None) -> bool:
        """True for most stories added on earlier days. An undated one takes the export's date."""
        if not (story and exported):
            return False
        has_same_date = (exported.published, exported.is_dated) == (story.published, story.is_dated)
        takes_exported_date = bool(exported.published and story.published and not story.is_dated)
        ours, theirs = ((each.category, each.tags, each.data) for each in (story, exported))
        has_same_text = ours == theirs and self._reads_as(story, exported)
        return (has_same_date or takes_exported_date) and has_same_text

    def _reads_as(self, story: StoryFields, other: StoryFields | None) -> bool:
        read = self.encoders.text_read
        return other is not None and read(*story.to_encode) == read(*other.to_encode)

    def _columns(self, stories: dict[str, StoryFields]) -> Columns:
        listed = stories.values()
        return Columns.of(
            ids=list(stories),
            titles=[each.title for each in listed],
            categories=[each.category for each in listed],
            published=[time_of(e.published) if e.published else None for e in listed],
            is_dated=[each.is_dated for each in listed],
            vectors=self.vectors_of(stories),
            model=self.recommender.model,
            tags=[each.tags for each in listed],
            data=[each.data for each in listed],
        )


def _edited(news_id: str, exported: StoryFields | None, edits: Edits) -> StoryFields | None:
    if news_id in edits.removed:
        return None
    if not exported:
        return edits.added.get(news_id)
    if not (story := edits.added.get(news_id)):
        correction = edits.corrected.get(news_id)
        story = exported.corrected(correction) if correction else exported
    # A story that was sent without tags must not lose the paywall that the export gives it.
    untold = [name for name in ("tags", "data") if getattr(story, name) is None]
    return story.model_copy(update={name: getattr(exported, name) for name in untold})


def _pins(edits: Edits) -> Iterator[Pin]:
    for news_id, rule in edits.rules.items():
        if place := rule.get("pin"):
            until = rule.get("pin_until")
            yield Pin(news_id, place, time_of(until) if until else math.inf)


class Prepared(NamedTuple):
    """What requests rank with. It is built in the background, so none waits for an edit or event."""

    model: ServedModel
    lister: Lister
    counter: PopularityCounter
    changes: int  # the counter's
    minute: int


class Replica(StateCopy):
    """Each arm of an experiment has one. So both see every write, and share no counts."""

    def __init__(self, log: StateLog, model: ServedModel) -> None:
        self.model = model
        self._prepared: Prepared | None = None
        self._preparing = threading.Lock()
        self._last_request = self._paused_until = -math.inf
        super().__init__(log)
        self.apply_edits()
        self._count_what_waited()
        self._offer_exported_rates()

    @property
    def answering(self) -> ServedModel:
        prepared = self._prepared
        return prepared.model if prepared else self.model

    def prepared_for_request(self) -> Prepared | None:
        self._last_request = time.monotonic()
        return self._prepared

    def show_changes(self) -> None:
        """When this returns, answers have the latest model and edits."""
        self.apply_edits()
        if self._prepared:
            self.prepare()

    def keep_prepared(self) -> None:
        if time.monotonic() > self._last_request + _IDLE_SECONDS:
            self._prepared = None
        else:
            self.prepare(with_late_events=time.monotonic() > self._paused_until)

    def prepare(self, with_late_events: bool = True) -> Prepared:
        with self._preparing:
            began, model, prepared = time.thread_time(), self.model, self._prepared
            recommender, minute = model.recommender, microseconds_now() // MICROSECONDS_PER_MINUTE
            counter, changes = recommender.counter, recommender.counter.changes
            if (
                prepared
                and (prepared.counter, prepared.minute) == (counter, minute)
                and prepared.lister.catalogue is recommender.catalogue
                and (prepared.changes == changes or not with_late_events)
            ):
                return prepared
            lister, now = recommender.lister_at(None)
            lister.warm_up(now)
            prepared = self._prepared = Prepared(model, lister, counter, changes, minute)
            self._paused_until = time.monotonic() + _PAUSE_FACTOR * (time.thread_time() - began)
            return prepared

    def is_behind(self, counter: PopularityCounter, changes: int) -> bool:
        """Whether requests would miss some of the counter's first `changes`."""
        prepared = self._prepared
        return prepared is not None and prepared.counter is counter and prepared.changes < changes

    def apply_edits(self) -> None:
        """It takes no lock here, since it may have to encode articles."""
        self.model.apply(self.state)

    def swap(self, model: ServedModel) -> None:
        while self.model is not model:
            model.apply(self.state)  # The long part, while the old model answers.
            with self._changing:
                if model.has_applied(self.state):
                    model.recommender.use_observations(self.state.observations)
                    self.model, self.counter = model, model.recommender.counter
        self._count_what_waited()

    def _use_state(self) -> None:
        self.model.recommender.use_observations(self.state.observations)
        self.counter = self.model.recommender.counter

    def _offer_exported_rates(self) -> None:
        """Through the store, so that all replicas start alike, whatever their models."""
        exported = self.model.recommender.front_page.rates
        if exported and self.state.observations.rates.is_empty:
            with suppress(StateAway):  # It then learns them anew.
                first_rates = base64.b64encode(save(exported)).decode()
                self.write(Entry(first_rates=first_rates))

    def _count_what_waited(self) -> None:
        """Count the held-back events of ids that this model knows and the one before did not."""
        with self._changing:
            waiting = self.state.observations.waiting.keys()
        arrived = waiting[self.model.recommender.catalogue.article_index.find(waiting) >= 0]
        if len(arrived):
            with suppress(StateAway):  # Each one's next event then does it.
                self.write(Entry(arrived=arrived.tolist()))
