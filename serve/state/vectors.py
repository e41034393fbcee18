"""The vectors of added articles. One worker encodes each, and the rest find it in the store."""

import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np

from bigfair.core.ragged import Array
from bigfair.serve.ranking.encoders import Encoders
from bigfair.serve.state.edits import Story
from bigfair.serve.state.log import Log, StateAway

_AT_ONCE = 256


class SharedVectors:
    """Whatever is missing or damaged there is encoded again, so the store may fail at any time."""

    def __init__(self, encoders: Encoders, log: Log) -> None:
        self._encoders, self._log = encoders, log

    def of(self, stories: Mapping[str, Story]) -> Array:
        """[stories, size]"""
        ids = list(stories)
        vectors = np.empty((len(ids), self._encoders.size), np.float32)
        for first in range(0, len(ids), _AT_ONCE):
            some = {news_id: stories[news_id] for news_id in ids[first : first + _AT_ONCE]}
            found = self._stored(some)
            found |= self._encoded({each: some[each] for each in some if each not in found})
            joined = np.frombuffer(b"".join(found[each] for each in some), np.float32)
            vectors[first : first + len(some)] = joined.reshape(len(some), -1)
        return vectors

    def remove(self, ids: Iterable[str]) -> None:
        if removals := dict.fromkeys(ids):
            with suppress(StateAway):
                self._log.save_vectors(self._encoders.identity, removals)

    def _stored(self, stories: Mapping[str, Story]) -> dict[str, bytes]:
        try:
            stored = self._log.vectors(self._encoders.identity, list(stories))
        except StateAway:
            return {}
        return {
            news_id: content[4:]
            for (news_id, story), content in zip(stories.items(), stored, strict=True)
            if content and content == self._sealed(story, content[4:])
        }

    def _encoded(self, stories: Mapping[str, Story]) -> dict[str, bytes]:
        if not stories:
            return {}
        texts = zip(*((s.title, s.category, s.abstract) for s in stories.values()), strict=True)
        rows = self._encoders.news(*texts).numpy()
        vectors = {news_id: row.tobytes() for news_id, row in zip(stories, rows, strict=True)}
        sealed = {each: self._sealed(stories[each], vector) for each, vector in vectors.items()}
        with suppress(StateAway):
            self._log.save_vectors(self._encoders.identity, sealed)
        return vectors

    def _sealed(self, story: Story, vector: bytes) -> bytes:
        """The checksum covers the text too, so a corrected story never gets its old vector."""
        text = self._encoders.text_read(story.title, story.category, story.abstract)
        return zlib.crc32(vector, zlib.crc32(text)).to_bytes(4) + vector
