"""The routes. Ranking runs on the event loop, and whatever may wait for the store in a thread."""

import asyncio
import shlex
from datetime import datetime
from time import monotonic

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
from bigfair.serve.http.settings import TOKEN_VARIABLE, ServiceSettings, token
from bigfair.serve.ranking.arguments import (
    as_context,
    as_ids,
    as_optional_id,
    microseconds_now,
)
from bigfair.serve.ranking.choice import Choice, Request
from bigfair.serve.ranking.lists import Ranking
from bigfair.serve.state.entries import Entry
from bigfair.serve.state.prepared import Prepared
from bigfair.serve.state.replica import Replica
from bigfair.serve.state.watcher import ModelWatcher
from bigfair.signals.live.events import Event

_PAGES = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
_SECONDS_FOR_LATE_EVENTS = 2


class Routes:
    def __init__(
        self,
        settings: ServiceSettings,
        replica: Replica,
        prepared: Prepared,
        watcher: ModelWatcher,
        metrics: Metrics,
    ) -> None:
        self._settings = settings
        self._replica = replica
        self._watcher = watcher
        self._metrics = metrics
        self._prepared = prepared
        self._batches = Batches()

    def add_to(self, router: APIRouter) -> None:
        router.get("/", response_class=HTMLResponse)(self.welcome)
        router.post("/recommend", response_model=messages.Answer)(self.recommend)
        router.post("/events")(self.count_events)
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
        model, settings = self._replica.model, self._settings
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
        request = Request(
            as_ids(question.history), user_id, choice, page, as_context(question.context)
        )
        if question.time:
            ranking = await run_in_threadpool(self._replayed, request, question.time)
        else:
            ready = self._prepared.take() or await run_in_threadpool(self._prepared.prepare)
            ranking = await self._batches.rank(request, ready)
        is_cold = len(question.history) <= model.folder.record.cold_threshold
        (self._metrics.cold_requests if is_cold else self._metrics.heavy_requests).inc()
        self._metrics.unknown_ids.inc(len(ranking.unknown))
        answer = {
            "recommendations": ranking.to_dicts(),
            "unknown": ranking.unknown,
            "counts_as_of": ranking.counts_as_of,
        }
        return Response(to_json(answer), media_type="application/json")

    def _replayed(self, request: Request, time: datetime) -> Ranking:
        """A replay runs faster than replicas follow each other, and must see all earlier writes."""
        if not self._replica.trouble:
            self._replica.follow()
        self._replica.apply_edits()
        recommender = self._replica.model.recommender
        return recommender.rank([request], *recommender.lister_at(time))[0]

    async def count_events(self, views: messages.Views) -> messages.Counted:
        """Count views and clicks. With its impression id, an event that comes again counts once."""
        counter = self._replica.model.recommender.counter
        before, receipt = counter.changes, await run_in_threadpool(self._count, views)
        # Late events change the present counts. Their sender waits for that, and readers do not.
        changes, deadline = counter.changes, monotonic() + _SECONDS_FOR_LATE_EVENTS
        while (
            changes > before and self._prepared.lacks(counter, changes) and monotonic() < deadline
        ):
            await asyncio.sleep(0.01)
        return receipt

    def _count(self, views: messages.Views) -> messages.Counted:
        events = [
            Event(
                news_id=str(each.news_id),
                microseconds=each.time,
                clicked=each.clicked,
                user_id=as_optional_id(each.user_id),
                impression_id=as_optional_id(each.impression_id),
                page=as_optional_id(each.page),
                context=tuple(as_context(each.context).items()),
            )
            for each in views.events
        ]
        unknown = self._replica.model.recommender.catalogue.unknown(e.news_id for e in events)
        entry = Entry(received=microseconds_now(), events=events, unknown=sorted(unknown))
        receipt = self._replica.write(entry)
        for outcome, count in {"taken": receipt.taken, **receipt.left_out}.items():
            self._metrics.events.labels(outcome).inc(count)
        left_out = sum(receipt.left_out.values())
        return messages.Counted(taken=receipt.taken, left_out=left_out, reasons=receipt.left_out)

    async def health(self) -> messages.Health:
        """200 as long as it can recommend. It needs no token, and so names no path."""
        troubles = {
            "state_away": self._replica.trouble,
            "promoted_model_failed": self._watcher.trouble,
        }
        ready = self._prepared.ready
        model = ready.model if ready else self._replica.model
        problems = [name for name, trouble in troubles.items() if trouble]
        return messages.Health.model_validate(
            {
                "status": "degraded" if problems else "ok",
                "model": model.folder.record.identity,
                "problems": problems,
            }
        )

    def metrics(self) -> Response:
        """For Prometheus."""
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)
