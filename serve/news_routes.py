"""The routes of a newsroom: adding, correcting, blocking, pinning and withdrawing articles."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, HTTPException
from starlette.concurrency import run_in_threadpool

from bigfair.core.process import yield_to_other_threads
from bigfair.events.times import time_at
from bigfair.recommend.arguments import microseconds_now
from bigfair.serve import messages
from bigfair.serve.messages import ANY_TEXT, Story, sound_rows
from bigfair.serve.state.edits import Edits, Rule, StoryFields
from bigfair.serve.state.entries import Entry, Placement
from bigfair.serve.state.log import StateAway
from bigfair.serve.worker import Worker

_CLEARED = {"tags": [], "data": "{}"}  # since None would let the export's hold
_ENCODING_THREADS = 2
_FEW_STORIES = 16  # Breaking news does not queue behind an archive.


class NewsRoutes:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._replica, self._log_writer = worker, worker.replica, worker.log_writer
        self._encoding = ThreadPoolExecutor(_ENCODING_THREADS, initializer=yield_to_other_threads)

    def add_to(self, router: APIRouter) -> None:
        path = f"/news/{{news_id:{ANY_TEXT}}}"
        router.put("/news")(self.add_news)
        router.get(path)(self.show_article)
        router.patch(path)(self.change_article)
        router.delete(path)(self.remove_news)

    async def add_news(self, stories: messages.Stories) -> messages.Added:
        """Add articles, or replace known ones. Without a time, a new one counts as published now."""
        if trouble := self._replica.trouble:
            raise StateAway(trouble)
        sound, faults = await run_in_threadpool(self._sound, stories)
        if is_bulk := len(sound) > _FEW_STORIES:
            encoded = self._encoding.submit(lambda: self._encode(self._dated(sound)))
            await asyncio.wrap_future(encoded)
        added = await run_in_threadpool(self._add, sound, is_encoded=is_bulk)
        return messages.Added(added=added, faults=faults)

    def show_article(self, news_id: str) -> messages.Article:
        """The article, and the editors' rules for it."""
        self._replica.follow()
        edits, news_id = self._replica.state.edits, self._worker.article_id(news_id)
        if not (story := self._worker.story(news_id)):
            raise HTTPException(404, "there is no article with this id. PUT /news adds one.")
        fields = dict(story) | {k: v for k, v in edits.rules.get(news_id, {}).items() if v}
        blocked = any(model.is_blocked(news_id, edits) for model in self._worker.models())
        fields |= {"tags": story.tags or [], "data": json.loads(story.data or "{}") or None}
        return messages.Article.model_validate(fields | {"news_id": news_id, "blocked": blocked})

    def change_article(self, news_id: str, patch: messages.Patch) -> messages.Article:
        """Correct some fields, or block or pin the article. All else stays."""
        before = self.show_article(news_id)
        news_id, until = before.news_id, before.pin_until
        fields: Any = patch.model_dump(exclude_unset=True)
        fields |= {name: empty for name, empty in _CLEARED.items() if fields.get(name, "") is None}
        if "pin" in fields and until and (not patch.pin or until <= time_at(microseconds_now())):
            fields.setdefault("pin_until", None)  # That end date belonged to an earlier pin.
        rule: Any = {name: fields.pop(name) for name in Rule.__annotations__ if name in fields}
        corrected, rules = ({news_id: each} if each else {} for each in (fields, rule))
        self._write(Edits(corrected=corrected, rules=rules))
        return self.show_article(news_id)

    def remove_news(self, news_id: str) -> messages.Removed:
        """Withdraw an article, also from models that are promoted later, until it is added again."""
        self._replica.follow()
        story = self._worker.story(news_id := self._worker.article_id(news_id))
        self._write(Edits(removed={news_id: None}))
        return messages.Removed(removed=int(story is not None))

    def _sound(self, stories: messages.Stories) -> tuple[list[Story], list[str]]:
        def read(row: object) -> Story:
            story = Story.model_validate(row)
            return story.model_copy(update={"news_id": self._worker.article_id(story.news_id)})

        return sound_rows(stories.news, "news", read)

    def _add(self, stories: list[Story], is_encoded: bool) -> int:
        added = self._dated(stories)  # now, since an editor may have changed a date meanwhile
        if not is_encoded:
            self._encode(added)
        # A new text for a known article is a correction, which outlasts its place among the added.
        changed = (each for each in added if self._worker.story(each) not in (None, added[each]))
        self._write(Edits(added=added, corrected={i: added[i].as_correction() for i in changed}))
        return len(added)

    def _encode(self, added: dict[str, StoryFields]) -> None:
        """The vectors are stored before the articles are, so no other worker has to encode them."""
        for model in self._worker.models():
            model.vectors.of(model.reworded(added))

    def _dated(self, stories: list[Story]) -> dict[str, StoryFields]:
        self._replica.follow()
        now, added = time_at(microseconds_now()), {}
        for story in stories:
            known = self._worker.story(story.news_id)
            added[story.news_id] = StoryFields(
                title=story.title,
                abstract=story.abstract,
                category=story.category,
                tags=story.tags,
                data=story.data,
                published=story.published or (known.published if known else now),
                is_dated=bool(story.published or (known and known.is_dated)),
            )
        return added

    def _write(self, edits: Edits) -> None:
        """When this returns, this worker's answers show them."""
        # If the log's queue is full, its writer finds these edits in the state all the same.
        is_logged = self._log_writer and not self._log_writer.is_full
        for_the_log: list[Placement] | None = [] if is_logged else None
        self._worker.write(Entry(received=microseconds_now(), edits=edits, placements=for_the_log))
        for arm in self._worker.arms():
            arm.show_changes()
