"""The routes. Whatever may wait for the store runs in a thread. Docstrings are the schema's."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import fastapi
from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool

from bigfair.core.errors import InputError
from bigfair.core.process import yield_to_other_threads
from bigfair.events.times import time_at, time_of
from bigfair.inputs.rows import plain_value
from bigfair.recommend.arguments import as_ids, microseconds_now
from bigfair.recommend.lists import Ranking
from bigfair.recommend.request import Request
from bigfair.serve import messages
from bigfair.serve.events import ServedList, count_views, reader_mark, request_id
from bigfair.serve.state import StateAway
from bigfair.serve.state.entries import Edits, Entry, Rule, StoryFields
from bigfair.serve.state.histories import History
from bigfair.serve.state.replica import Prepared, Replica, ServedModel
from bigfair.serve.status import Metrics, editors_page
from bigfair.serve.worker import Worker

_SECONDS_FOR_A_HISTORY, _SECONDS_FOR_LATE_EVENTS = 1, 2
_RANDOM = random.Random()  # Our own, since a plugin may seed the common one.
_LARGEST_BATCH = 32  # Between two batches the loop takes in new requests, or refuses them.
_FEW_STORIES = 16  # Breaking news does not queue behind an archive.
_CLEARED = {"tags": [], "data": "{}"}  # since None would let the export's hold


class Routes:
    def __init__(self, worker: Worker, metrics: Metrics) -> None:
        self._worker, self._replica, self._metrics = worker, worker.replica, metrics
        self._batches = _Batches()
        # Pools of their own, since writes that wait for the store may take all the shared threads.
        self._recalling = ThreadPoolExecutor(4)
        self._encoding = ThreadPoolExecutor(2, initializer=yield_to_other_threads)
        self._erasing = ThreadPoolExecutor(1)  # Each makes a snapshot, as large as the state.

    def add_to(self, router: APIRouter) -> None:
        reader, article = "/users/{user_id:any_text}", "/news/{news_id:any_text}"
        router.get("/", response_class=HTMLResponse)(self.editors_page)
        router.post("/recommend", response_model=messages.Answer)(self.recommend)
        router.get("/health", openapi_extra={"security": []})(self.health)
        router.get("/metrics", response_class=PlainTextResponse)(self.metrics)
        router.post("/events")(self.count_events)
        router.post(f"{reader}/merge")(self.merge_readers)
        router.get(reader)(self.show_history)
        router.put(reader)(self.replace_history)
        router.delete(reader)(self.forget_reader)
        router.put("/news")(self.add_news)
        router.get(article)(self.show_article)
        router.patch(article)(self.change_article)
        router.delete(article)(self.remove_news)

    def editors_page(self, request: fastapi.Request) -> HTMLResponse:
        """Today's click rates, a newcomer's front page, editors' rules and any problem."""
        page = editors_page(self._worker, str(request.base_url))
        return HTMLResponse(page, headers={"Cache-Control": "no-store"})

    async def health(self) -> messages.Health:
        """200 as long as it can recommend. It needs no token, and so names no path."""
        problems = [name for name, is_so in self._worker.problems().items() if is_so]
        experiment = None
        if running := self._worker.experiment:
            plan, candidate = running.plan, running.candidate.answering.identity
            experiment = messages.Experiment(id=plan.id, candidate=candidate, share=plan.share)
        status, model = "degraded" if problems else "ok", self._replica.answering.identity
        fields = {"status": status, "model": model, "experiment": experiment, "problems": problems}
        return messages.Health.model_validate(fields)

    def metrics(self) -> Response:
        """For Prometheus."""
        return Response(generate_latest(self._metrics), media_type=CONTENT_TYPE_LATEST)

    async def recommend(self, question: messages.Question) -> Response:
        """Rank candidates, or choose a front page. Without a history, the remembered one counts."""
        asked: Any = {"variety": self._worker.options.variety, "skip_unknown": True}
        asked |= {name: value for name, value in question if value is not None}
        user_id = asked["user_id"] = self._worker.reader(asked.get("user_id"))
        time = time_of(asked["time"]) if "time" in asked else None
        if "history" in asked:
            length = len(asked["history"])
        else:
            asked["history"], length = (await self._history_of(user_id)).before(time)
        request = Request(**asked)
        arm, (arm_name, share, experiment) = self._worker.arm_for(user_id)
        for subject in request.interests or ():  # Encoding it must not hold up other requests.
            await run_in_threadpool(arm.answering.recommender.interest_vector, subject)
        if request.time:
            model, ranking = await run_in_threadpool(self._replayed, arm, request)
        else:
            prepared = arm.prepared_for_request() or await run_in_threadpool(arm.prepare)
            model, ranking = prepared.model, await self._batches.rank(request, prepared)
        listed = ranking.to_dicts()
        if shuffled := self._should_shuffle(model, ranking, time):
            _RANDOM.shuffle(listed)
        if arm_name:
            self._metrics.arm_requests.labels(arm_name).inc()
        is_cold = length <= model.folder.record.cold_threshold
        (self._metrics.cold_requests if is_cold else self._metrics.heavy_requests).inc()
        self._metrics.unknown_ids.inc(len(ranking.unknown))
        secret, page = self._replica.state.secret, request.page
        reader = reader_mark(user_id, secret)
        context = dict(request.context or {})
        served = ServedList(
            model.identity, arm_name, length, page, context, shuffled, share, experiment, reader
        )
        answer = {
            "recommendations": listed,
            "unknown": ranking.unknown,
            "unknown_filters": ranking.unknown_filters,
            "counts_as_of": ranking.counts_as_of,
            "request_id": request_id(served, [str(each["news_id"]) for each in listed], secret),
            "model": model.identity,
            "arm": arm_name,
        }
        return Response(to_json(answer), media_type="application/json")

    async def _history_of(self, user_id: str | None) -> History:
        """If the store is away, that of a newcomer."""
        if user_id and self._worker.options.remember:
            if self._replica.can_read:
                recalled = self._recalling.submit(self._worker.histories.of, user_id)
                with suppress(StateAway, TimeoutError):
                    async with asyncio.timeout(_SECONDS_FOR_A_HISTORY):
                        return await asyncio.wrap_future(recalled)
            self._metrics.histories_missed.inc()
        return History()

    def _replayed(self, arm: Replica, request: Request) -> tuple[ServedModel, Ranking]:
        """A replay runs faster than replicas follow each other, and must see all earlier writes."""
        if not self._replica.trouble:
            arm.follow()
        arm.apply_edits()
        recommender = (model := arm.model).recommender
        return model, recommender.rank([request], *recommender.lister_at(request.time))[0]

    def _should_shuffle(self, model: ServedModel, ranking: Ranking, time: int | None) -> bool:
        """A list with a pinned story is never shuffled, since the pin must keep its place."""
        if _RANDOM.random() >= self._worker.options.shuffle_share or len(ranking) < 2:
            return False
        now = microseconds_now() if time is None else time
        pinned = {pin.news_id for pin in model.recommender.catalogue.pins if now < pin.until}
        return pinned.isdisjoint(each.news_id for each in ranking)

    async def count_events(self, views: messages.Views) -> messages.Counted:
        """Count views and clicks. With its impression id, an event that comes again counts once."""
        self._require_room_in_the_log()
        counters = {arm: arm.counter for arm in self._worker.arms()}
        before = {arm: counter.changes for arm, counter in counters.items()}
        counted = await run_in_threadpool(count_views, self._worker, views.events)
        for outcome, count in {"taken": counted.taken, **counted.reasons}.items():
            self._metrics.events.labels(outcome).inc(count)
        # Late events change the current counts. Answer once recommendations reflect them.
        deadline = monotonic() + _SECONDS_FOR_LATE_EVENTS
        for arm, counter in counters.items():
            if (changes := counter.changes) > before[arm]:
                while arm.is_behind(counter, changes) and monotonic() < deadline:
                    await asyncio.sleep(0.01)
        return counted

    def show_history(self, user_id: str) -> messages.Remembered:
        """The reader's latest 50 clicks, oldest first."""
        reader = self._remembered_reader(user_id)
        history = self._worker.histories.of(reader) if reader else History()
        return messages.Remembered(history=[*history.ids])

    def replace_history(self, user_id: str, body: messages.Remembered) -> messages.Remembered:
        """Later clicks go on from these."""
        if not (reader := self._remembered_reader(user_id)):
            raise InputError(f"{user_id!r} stands for logged-out readers, who have no history.")
        ids = list(map(self._worker.article_id, as_ids(body.history)))
        history = History.imported(ids, len(ids), microseconds_now())
        self._worker.histories.replace(reader, history)
        return messages.Remembered(history=[*history.ids])

    def merge_readers(self, user_id: str, body: messages.Merge) -> messages.Remembered:
        """When a visitor logs in: all that they have done so far becomes this reader's."""
        worker, now = self._worker, microseconds_now()
        account = worker.reader(user_id)
        visitor = worker.reader(body.visitor)
        if not (account and visitor):
            raise InputError("an id that stands for all logged-out readers cannot be merged.")
        if account != visitor:
            self._require_room_in_the_log()
            for_the_log: Any = [] if worker.log_writer else None
            worker.write(Entry(received=now, merged=(visitor, account), placements=for_the_log))
            worker.histories.merge(visitor, account, now)
        return messages.Remembered(history=[*worker.histories.of(account).ids])

    async def forget_reader(self, user_id: str) -> messages.Removed:
        """Erase the reader from the state. `bigfair forget` does so everywhere."""
        if not user_id:
            raise InputError("name the reader, as in DELETE /users/U1.")
        spellings = {user_id, plain_value(user_id) or user_id}  # Earlier releases stored any text.
        erased = self._erasing.submit(self._replica.erase_readers, spellings)
        return messages.Removed(removed=int(bool(await asyncio.wrap_future(erased))))

    def _remembered_reader(self, user_id: str) -> str | None:
        if not self._worker.options.remember:
            raise HTTPException(409, "this service keeps no histories. Start it with --remember.")
        return self._worker.reader(user_id)

    def _require_room_in_the_log(self) -> None:
        if (writer := self._worker.log_writer) and writer.is_full:
            message = "the log cannot be written, and can wait no longer. Send this again later."
            raise HTTPException(503, message, {"Retry-After": "10"})

    async def add_news(self, stories: messages.Stories) -> messages.Added:
        """Add articles, or replace known ones. Without a time, a new one counts as published now."""
        if trouble := self._replica.trouble:
            raise StateAway(trouble)
        read = partial(messages.sound_rows, stories.news, "news", self._read_story)
        rows, faults = await run_in_threadpool(read)
        if len(added := dict(rows)) > _FEW_STORIES:
            await asyncio.wrap_future(self._encoding.submit(self._encode, added))
        else:
            await run_in_threadpool(self._encode, added)
        await run_in_threadpool(self._add, added)
        return messages.Added(added=len(added), faults=faults)

    def _read_story(self, row: object) -> tuple[str, StoryFields]:
        story = messages.Story.model_validate(row)
        fields = StoryFields(**dict(story), is_dated=bool(story.published))
        return self._worker.article_id(story.news_id), fields

    def _encode(self, stories: dict[str, StoryFields]) -> None:
        """The vectors are stored before the articles are, so no other worker has to encode them."""
        for model in self._worker.models():
            model.vectors_of(stories)

    def _add(self, stories: dict[str, StoryFields]) -> None:
        self._replica.follow()  # An editor may have changed a date meanwhile.
        edits = Edits()
        now = time_at(microseconds_now())
        for news_id, story in stories.items():
            known = self._worker.story(news_id)
            if not story.published:
                published, is_dated = (known.published, known.is_dated) if known else (now, False)
                story = story.model_copy(update={"published": published, "is_dated": is_dated})
            edits.added[news_id] = story
            if known and known != story:  # As a correction, it outlasts its place among the added.
                edits.corrected[news_id] = story.as_correction()
        self._edit(edits)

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
        self._edit(Edits(corrected=corrected, rules=rules))
        return self.show_article(news_id)

    def remove_news(self, news_id: str) -> messages.Removed:
        """Withdraw an article, also from models that are promoted later, until it is added again."""
        self._replica.follow()
        story = self._worker.story(news_id := self._worker.article_id(news_id))
        self._edit(Edits(removed={news_id: None}))
        return messages.Removed(removed=int(story is not None))

    def _edit(self, edits: Edits) -> None:
        """When this returns, this worker's answers show them."""
        # If the log's queue is full, its writer finds these edits in the state all the same.
        is_logged = (writer := self._worker.log_writer) and not writer.is_full
        self._worker.write(Entry(edits=edits, placements=[] if is_logged else None))
        for arm in self._worker.arms():
            arm.show_changes()


class _Batches:
    """Ranks the requests that are waiting at one moment together, and never waits for more.

    Most of a ranking's time goes to starting small operators, which a batch does only once.
    """

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[Ranking], tuple[Request, Prepared]] = {}

    def rank(self, request: Request, prepared: Prepared) -> asyncio.Future[Ranking]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._rank_some)
        self._waiting[answer := loop.create_future()] = request, prepared
        return answer

    def _rank_some(self) -> None:
        # An experiment's two arms arrive mixed, so a batch passes over the other arm's requests.
        _, prepared = next(iter(self._waiting.values()))
        answers = [answer for answer, (_, own) in self._waiting.items() if own is prepared]
        batch = {answer: self._waiting.pop(answer)[0] for answer in answers[:_LARGEST_BATCH]}
        batch = {answer: request for answer, request in batch.items() if not answer.cancelled()}
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._rank_some)
        try:
            recommender, now = prepared.model.recommender, microseconds_now()
            rankings = recommender.rank(list(batch.values()), prepared.lister, now)
        except Exception as error:  # Pass it on, or the requests would wait for ever.
            for answer in batch:
                answer.set_exception(error)
        else:
            for answer, ranking in zip(batch, rankings, strict=True):
                answer.set_result(ranking)
