"""The routes. Ranking runs on the event loop, and whatever may wait for the store in a thread."""

import shlex
from typing import Any

import fastapi
from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from jinja2 import Environment, PackageLoader
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool

from bigfair.core.errors import InputError
from bigfair.serve.http import messages
from bigfair.serve.http.batches import Batches
from bigfair.serve.http.metrics import Metrics
from bigfair.serve.http.settings import TOKEN_VARIABLE, ServiceSettings, token
from bigfair.serve.ranking.arguments import (
    as_context,
    as_ids,
    as_optional_id,
    microseconds_now,
    microseconds_of,
    time_at,
)
from bigfair.serve.ranking.choice import Choice, Request
from bigfair.serve.state.entries import AddedArticle, Edits, Entry
from bigfair.serve.state.replica import Replica
from bigfair.serve.state.watcher import ModelWatcher
from bigfair.signals.live.observations import Event

_PAGES = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
_AWAY: dict[int | str, dict[str, Any]] = {
    503: {"model": messages.Refusal, "description": "The state's store is away."}
}


class Routes:
    def __init__(
        self, settings: ServiceSettings, replica: Replica, watcher: ModelWatcher, metrics: Metrics
    ) -> None:
        self._settings = settings
        self._replica = replica
        self._watcher = watcher
        self._metrics = metrics
        self._batches = Batches(replica)

    def add_to(self, router: APIRouter) -> None:
        router.get("/", response_class=HTMLResponse)(self.welcome)
        router.post("/recommend", response_model=messages.Answer)(self.recommend)
        router.post("/events", responses=_AWAY)(self.count_events)
        router.put("/news", responses=_AWAY)(self.add_news)
        router.delete("/news/{news_id:path}", responses=_AWAY)(self.remove_news)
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
        # A replay runs faster than replicas follow each other, and must see all earlier events.
        if question.time and self._replica.is_behind():
            await run_in_threadpool(self._replica.follow)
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
        ranking = await self._batches.rank(request, question.time)
        is_cold = len(question.history) <= model.folder.record.cold_threshold
        (self._metrics.cold_requests if is_cold else self._metrics.heavy_requests).inc()
        self._metrics.unknown_ids.inc(len(ranking.unknown))
        answer = {
            "recommendations": ranking.to_dicts(),
            "unknown": ranking.unknown,
            "counts_as_of": ranking.counts_as_of,
        }
        return Response(to_json(answer), media_type="application/json")

    def count_events(self, views: messages.Views) -> messages.Counted:
        """Count views and clicks. With its impression id, an event that comes again counts once."""
        events = [
            Event(
                news_id=str(each.news_id),
                microseconds=microseconds_of(each.time),
                clicked=each.clicked,
                user_id=as_optional_id(each.user_id),
                impression_id=as_optional_id(each.impression_id),
                page=as_optional_id(each.page),
                context=tuple(as_context(each.context).items()),
            )
            for each in views.events
        ]
        receipt = self._replica.write(Entry(received=microseconds_now(), events=events))
        for outcome, count in {"taken": receipt.taken, **receipt.left_out}.items():
            self._metrics.events.labels(outcome).inc(count)
        left_out = sum(receipt.left_out.values())
        return messages.Counted(taken=receipt.taken, left_out=left_out, reasons=receipt.left_out)

    def add_news(self, stories: messages.Stories) -> messages.Added:
        """Add articles, or replace known ones. Without a time, a new one counts as published now."""
        now, model = microseconds_now(), self._replica.model
        ids = [str(each.news_id) for each in stories.news]
        known = {each.news_id: each.published for each in model.recommender.list_news(ids)}
        added = {}
        for news_id, story in zip(ids, stories.news, strict=True):
            published = story.published or known.get(news_id, time_at(now))
            added[news_id] = AddedArticle(
                title=story.title,
                abstract=story.abstract,
                category=story.category,
                published=published and time_at(microseconds_of(published)),
                is_dated=bool(story.published) or model.recommender.catalogue.is_dated(news_id),
            )
        self._replica.write(Entry(received=now, edits=Edits(added=added)))
        return messages.Added(added=len(added))

    def remove_news(self, news_id: str) -> messages.Removed:
        """Withdraw an article, also from models that are promoted later."""
        if not 0 < len(news_id) <= messages.LONGEST_ID:
            raise InputError(f"a news id has from 1 to {messages.LONGEST_ID} characters.")
        was_known = news_id in self._replica.model.recommender
        self._replica.write(
            Entry(received=microseconds_now(), edits=Edits(removed={news_id: None}))
        )
        return messages.Removed(removed=int(was_known))

    async def health(self) -> messages.Health:
        """200 as long as it can recommend. It needs no token, and so names no path."""
        troubles = {
            "state_away": self._replica.trouble,
            "promoted_model_failed": self._watcher.trouble,
        }
        problems = [name for name, trouble in troubles.items() if trouble]
        return messages.Health.model_validate(
            {
                "status": "degraded" if problems else "ok",
                "model": self._replica.model.folder.record.identity,
                "problems": problems,
            }
        )

    def metrics(self) -> Response:
        """For Prometheus."""
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)
