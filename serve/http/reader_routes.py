"""The routes for readers: their events, their histories, and erasing them."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from time import monotonic

from fastapi import APIRouter, HTTPException
from starlette.concurrency import run_in_threadpool

from bigfair.serve.http import messages
from bigfair.serve.http.messages import ANY_TEXT, checked_id
from bigfair.serve.http.metrics import Metrics
from bigfair.serve.http.request_ids import position_of, read_request_id
from bigfair.serve.http.worker import Worker
from bigfair.serve.ranking.arguments import as_context, as_ids, as_optional_id, microseconds_now
from bigfair.serve.state.entries import Entry, Placement
from bigfair.serve.state.histories import History
from bigfair.signals.live.events import IN_THE_FUTURE, TOO_OLD, Event

_SECONDS_FOR_LATE_EVENTS = 2


class ReaderRoutes:
    def __init__(self, worker: Worker, metrics: Metrics) -> None:
        self._worker, self._replica, self._metrics = worker, worker.replica, metrics
        self._erasing = ThreadPoolExecutor(1)  # Each makes a snapshot, as large as the state.

    def add_to(self, router: APIRouter) -> None:
        path = f"/users/{{user_id:{ANY_TEXT}}}"
        router.post("/events")(self.count_events)
        router.get(path)(self.show_history)
        router.put(path)(self.replace_history)
        router.delete(path)(self.forget_reader)

    async def count_events(self, views: messages.Views) -> messages.Counted:
        """Count views and clicks. With its impression id, an event that comes again counts once."""
        if (writer := self._worker.log_writer) and writer.is_full:
            message = "the log cannot be written, and can wait no longer. Send this again later."
            raise HTTPException(503, message, {"Retry-After": "10"})
        arms = self._worker.arms()
        counters = [arm.replica.model.recommender.counter for arm in arms]
        earlier = [counter.changes for counter in counters]
        counted = await run_in_threadpool(self._count, views)
        # Late events change the current counts. Answer once recommendations reflect them.
        deadline = monotonic() + _SECONDS_FOR_LATE_EVENTS
        for arm, counter, before in zip(arms, counters, earlier, strict=True):
            changes = counter.changes
            while changes > before and arm.is_behind(counter, changes) and monotonic() < deadline:
                await asyncio.sleep(0.01)
        return counted

    def show_history(self, user_id: str) -> messages.Remembered:
        """The reader's latest 50 clicks, oldest first."""
        self._require_remembering()
        ids, _ = self._worker.histories.of(checked_id(user_id)).before(None)
        return messages.Remembered(history=list(ids))

    def replace_history(self, user_id: str, body: messages.Remembered) -> messages.Remembered:
        """Later clicks go on from these."""
        self._require_remembering()
        history = History.imported(as_ids(body.history), len(body.history), microseconds_now())
        self._worker.histories.replace(checked_id(user_id), history)
        return messages.Remembered(history=list(history.before(None)[0]))

    async def forget_reader(self, user_id: str) -> messages.Removed:
        """Erase the reader from the state. `bigfair forget` does so for the log."""
        erased = self._erasing.submit(self._erase, checked_id(user_id))
        return messages.Removed(removed=int(await asyncio.wrap_future(erased)))

    def _erase(self, user_id: str) -> bool:
        was_remembered = self._worker.histories.remove(user_id)
        self._replica.forget(user_id)
        return was_remembered

    def _require_remembering(self) -> None:
        if not self._worker.options.remember:
            raise HTTPException(409, "this service keeps no histories. Start it with --remember.")

    def _count(self, views: messages.Views) -> messages.Counted:
        joined = [_joined_to_its_list(view) for view in views.events]
        events = [event for event, _ in joined]
        unknown = self._worker.unknown(event.news_id for event in events)
        placements = list(self._with_arms(joined)) if self._worker.log_writer else None
        now = microseconds_now()
        entry = Entry(received=now, events=events, unknown=unknown, placements=placements)
        receipt = self._worker.write(entry)
        if self._worker.options.remember:
            # Repeats too, since the first attempt may have failed between these two writes.
            outcomes = zip(events, receipt.outcomes, strict=True)
            self._worker.histories.add(e for e, o in outcomes if o not in (TOO_OLD, IN_THE_FUTURE))
        for outcome, count in {"taken": receipt.taken, **receipt.left_out}.items():
            self._metrics.events.labels(outcome).inc(count)
        left_out = sum(receipt.left_out.values())
        return messages.Counted(taken=receipt.taken, left_out=left_out, reasons=receipt.left_out)

    def _with_arms(self, joined: list[tuple[Event, Placement]]) -> Iterator[Placement]:
        """An event without a request id gets its reader's arm, if the experiment had begun."""
        running, history_of = self._worker.watcher.experiment, cache(self._worker.histories.of)
        remembers = self._worker.options.remember and self._replica.can_read
        for event, placement in joined:
            user_id, time = event.user_id, event.microseconds
            if running and user_id and not placement.model and time >= running.since:
                length = history_of(user_id).before(time)[1] if remembers else None
                assigned = running.plan.assign(user_id)._asdict()
                yield Placement(placement.position, history_length=length, **assigned)
            else:
                yield placement


def _joined_to_its_list(view: messages.View) -> tuple[Event, Placement]:
    """What the event says itself wins, since a site may reorder a list."""
    news_id, impression_id = str(view.news_id), as_optional_id(view.impression_id)
    page, context = as_optional_id(view.page), as_context(view.context)
    placement = Placement(view.position)
    if impression_id and (request := read_request_id(impression_id)):
        served, positions = request
        page, context = page or served.page, context or as_context(served.context)
        position = view.position or position_of(news_id, positions)
        # A story that the site put in itself was not placed by chance.
        shuffled = served.shuffled and position_of(news_id, positions) is not None
        placement = Placement(
            position=position,
            model=served.model,
            arm=served.arm,
            arm_share=served.arm_share,
            experiment=served.experiment,
            history_length=served.history_length,
            shuffled=shuffled,
        )
    user_id, segments = as_optional_id(view.user_id), tuple(context.items())
    seen = news_id, view.time, view.clicked, user_id, impression_id
    return Event(*seen, page, segments, placement.position), placement
