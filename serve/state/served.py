"""A loaded model, whose catalogue is derived from its export and the service's edits alone."""

import math
import threading

import numpy as np

from bigfair.serve.promotion import load_and_try
from bigfair.serve.ranking.arguments import microseconds_of
from bigfair.serve.ranking.catalogue import Columns, Pin
from bigfair.serve.state.edits import Edits, Story
from bigfair.serve.state.entries import State
from bigfair.serve.state.log import Log
from bigfair.serve.state.vectors import SharedVectors
from bigfair.store.model import NEWS_FILE, ModelFolder


class ServedModel:
    def __init__(self, folder: ModelFolder, log: Log) -> None:
        self.folder, self.identity = folder, folder.record.identity
        self.recommender = load_and_try(folder)
        self.vectors = SharedVectors(self.recommender.encoders, log)
        self._exported = self.recommender.catalogue
        abstracts = folder.read(NEWS_FILE, ["abstract"])  # Formats 1 and 2 keep none.
        self._abstracts = abstracts[0] if abstracts.num_columns else None
        self._editing = threading.Lock()
        self._state: State | None = None
        self._applied = Edits()

    def story(self, news_id: str, edits: Edits) -> Story | None:
        return _edited(news_id, self._exported_story(news_id), edits)

    def all_ids(self, edits: Edits) -> set[str]:
        """Also of the export's articles that were removed."""
        return {*self._exported.columns.ids[self._exported.has_article], *edits.added}

    def reworded(self, stories: dict[str, Story]) -> dict[str, Story]:
        """Those that cannot take their vectors from the export."""
        return {
            news_id: story
            for news_id, story in stories.items()
            if not (exported := self._exported_story(news_id))
            or not self._reads_alike(story, exported)
        }

    def has_applied(self, state: State) -> bool:
        return state is self._state and state.edits is self._applied

    def apply(self, state: State) -> None:
        """Only what has changed since the last call, unless the state was loaded anew."""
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
            blocked = (news_id for news_id, rule in edits.rules.items() if rule.get("blocked"))
            self.recommender.catalogue = catalogue.with_rules(blocked, _pins(edits))
            self._state, self._applied = state, edits
        self.vectors.remove(each for each in gone if each in before.added)

    def _exported_story(self, news_id: str) -> Story | None:
        if not (article := self._exported.article(news_id)):
            return None
        [row] = self._exported.find([news_id])
        return Story.model_construct(
            title=article.title,
            abstract=None if self._abstracts is None else self._abstracts[row].as_py(),
            category=article.category,
            published=article.published,
            is_dated=self._exported.is_dated(news_id),
        )

    def _is_as_exported(self, story: Story | None, exported: Story | None) -> bool:
        """As most of what was added on earlier days is. The export's first view then dates it."""
        if not (story and exported):
            return False
        is_dated_alike = (exported.published, exported.is_dated) == (
            story.published,
            story.is_dated,
        ) or bool(exported.published and story.published and not story.is_dated)
        return (
            is_dated_alike
            and story.category == exported.category
            and self._reads_alike(story, exported)
        )

    def _reads_alike(self, *stories: Story) -> bool:
        read = self.recommender.encoders.text_read
        return len({read(each.title, each.category, each.abstract) for each in stories}) == 1

    def _columns(self, stories: dict[str, Story]) -> Columns:
        listed, exported = stories.values(), self._exported
        reworded = self.reworded(stories)
        vectors = self.vectors.of(reworded)
        if len(reworded) < len(stories):
            is_reworded = np.array([news_id in reworded for news_id in stories])
            encoded, vectors = vectors, exported.columns.vectors[exported.find(stories)]
            vectors[is_reworded] = encoded
        return Columns.of(
            ids=list(stories),
            titles=[each.title for each in listed],
            categories=[each.category for each in listed],
            published=[microseconds_of(e.published) if e.published else None for e in listed],
            is_dated=[each.is_dated for each in listed],
            vectors=vectors,
            encoder=self.recommender.encoders.reader,
        )


def _edited(news_id: str, exported: Story | None, edits: Edits) -> Story | None:
    if news_id in edits.removed:
        return None
    if news_id in edits.added:
        return edits.added[news_id]
    correction = edits.corrected.get(news_id)
    return exported.corrected(correction) if exported and correction else exported


def _pins(edits: Edits) -> list[Pin]:
    return [
        Pin(
            news_id, place, microseconds_of(until) if (until := rule.get("pin_until")) else math.inf
        )
        for news_id, rule in edits.rules.items()
        if (place := rule.get("pin"))
    ]
