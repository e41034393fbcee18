"""The routes for lists, health and metrics. Whatever may wait for the store runs in a thread."""

import asyncio
import random
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime

import fastapi
from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from jinja2 import Environment, PackageLoader
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool

from bigfair.serve.http import messages
from bigfair.serve.http.batches import Batches
from bigfair.serve.http.metrics import Metrics
from bigfair.serve.http.request_ids import Served, request_id
from bigfair.serve.http.worker import Worker
from bigfair.serve.options import TOKEN_VARIABLE, token
from bigfair.serve.ranking.arguments import (
    as_context,
    as_ids,
    as_optional_id,
    microseconds_now,
    microseconds_of,
)
from bigfair.serve.ranking.choice import Choice, Request
from bigfair.serve.ranking.lists import Ranking
from bigfair.serve.state.arms import Arm
from bigfair.serve.state.log import StateAway
from bigfair.serve.state.served import ServedModel

_PAGES = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
_THREADS_FOR_HISTORIES = 4
_SECONDS_FOR_A_HISTORY = 1
_CHANCE = random.Random()  # Our own, since a plugin may seed the common one.


class Routes:
    def __init__(self, worker: Worker, metrics: Metrics) -> None:
        self._worker, self._replica, self._metrics = worker, worker.replica, metrics
        self._batches = Batches()
        # Its own, since writes that wait for the store may take all the common threads.
        self._recalling = ThreadPoolExecutor(_THREADS_FOR_HISTORIES)

    def add_to(self, router: APIRouter) -> None:
        router.get("/", response_class=HTMLResponse)(self.welcome)
        router.post("/recommend", response_model=messages.Answer)(self.recommend)
        router.get("/health", openapi_extra={"security": []})(self.health)
        router.get("/metrics", response_class=PlainTextResponse)(self.metrics)

    def welcome(self, request: fastapi.Request) -> HTMLResponse:
        """How to make a first request."""
        recommender = self._replica.model.recommender
        page = _PAGES.get_template("welcome.html.jinja").render(
            address=shlex.quote(f"{request.base_url}recommend"),
            token_variable=TOKEN_VARIABLE if token() else None,
            model=recommender.record.identity,
            articles=recommender.count_news(),
            has_ranker=recommender.record.has_ranker,
            counts_as_of=recommender.recommend(candidates=[]).counts_as_of,
        )
        return HTMLResponse(page)

    async def recommend(self, question: messages.Question) -> Response:
        """Rank candidates, or choose a front page, for one reader."""
        settings = self._worker.settings
        choice = Choice.of(
            candidates=question.candidates,
            top=question.top,
            exclude=question.exclude,
            categories=question.categories,
            exclude_categories=question.exclude_categories,
            similar_to=question.similar_to,
            max_age_hours=question.max_age_hours,
            skip_read=question.skip_read,
            skip_unknown=True,
            explore=settings.explore if question.explore is None else question.explore,
            variety=settings.variety if question.variety is None else question.variety,
            explain=question.explain,
        )
        user_id, page = as_optional_id(question.user_id), as_optional_id(question.page)
        if question.history is None:
            history, length = await self._remembered(user_id, question.time)
        else:
            history, length = as_ids(question.history), len(question.history)
        request = Request(history, user_id, choice, page, context := as_context(question.context))
        arm, assigned = self._worker.arm_for(user_id)
        if question.time:
            model, ranking = await run_in_threadpool(self._replayed, arm, request, question.time)
        else:
            ready = arm.prepared.take() or await run_in_threadpool(arm.prepared.prepare)
            model, ranking = ready.model, await self._batches.rank(request, ready)
        listed = ranking.to_dicts()
        if shuffled := self._leaves_to_chance(model, ranking, question.time):
            _CHANCE.shuffle(listed)
        name, share, experiment = assigned
        served = Served(model.identity, name, length, page, context, shuffled, share, experiment)
        if name:
            self._metrics.arm_requests.labels(name).inc()
        is_cold = length <= model.folder.record.cold_threshold
        (self._metrics.cold_requests if is_cold else self._metrics.heavy_requests).inc()
        self._metrics.unknown_ids.inc(len(ranking.unknown))
        answer = {
            "recommendations": listed,
            "unknown": ranking.unknown,
            "counts_as_of": ranking.counts_as_of,
            "request_id": request_id(served, [str(each["news_id"]) for each in listed]),
            "model": served.model,
            "arm": served.arm,
        }
        return Response(to_json(answer), media_type="application/json")

    def _leaves_to_chance(
        self, model: ServedModel, ranking: Ranking, time: datetime | None
    ) -> bool:
        """Never a list with a pinned story, whose places would not all get the same stories."""
        if _CHANCE.random() >= self._worker.settings.shuffle_share or len(ranking) < 2:
            return False
        now = microseconds_of(time) if time else microseconds_now()
        pinned = {pin.news_id for pin in model.recommender.catalogue.pins if now < pin.until}
        return pinned.isdisjoint(each.news_id for each in ranking)

    async def _remembered(
        self, user_id: str | None, time: datetime | None
    ) -> tuple[list[str], int]:
        """The history and its length. If the store is away, those of a newcomer."""
        if not (user_id and self._worker.settings.remember):
            return [], 0
        if self._replica.can_read:
            recalled = self._recalling.submit(self._worker.histories.of, user_id)
            with suppress(StateAway, TimeoutError):
                async with asyncio.timeout(_SECONDS_FOR_A_HISTORY):
                    history = await asyncio.wrap_future(recalled)
                return history.before(microseconds_of(time) if time else None)
        self._metrics.histories_missed.inc()
        return [], 0

    def _replayed(self, arm: Arm, request: Request, time: datetime) -> tuple[ServedModel, Ranking]:
        """A replay runs faster than replicas follow each other, and must see all earlier writes."""
        if not self._replica.trouble:
            arm.replica.follow()
        arm.replica.apply_edits()
        recommender = (model := arm.replica.model).recommender
        return model, recommender.rank([request], *recommender.lister_at(time))[0]

    async def health(self) -> messages.Health:
        """200 as long as it can recommend. It needs no token, and so names no path."""
        problems = [name for name, is_so in self._worker.problems().items() if is_so]
        experiment = None
        if running := self._worker.watcher.experiment:
            plan, candidate = running.plan, running.candidate.answering.identity
            experiment = messages.Experiment(id=plan.id, candidate=candidate, share=plan.share)
        return messages.Health.model_validate(
            {
                "status": "degraded" if problems else "ok",
                "model": self._worker.control.answering.identity,
                "experiment": experiment,
                "problems": problems,
            }
        )

    def metrics(self) -> Response:
        """For Prometheus."""
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)
