"""The routes for readers: their events, their histories, and merging and erasing them."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from time import monotonic

from fastapi import APIRouter, HTTPException
from starlette.concurrency import run_in_threadpool

from bigfair.core.errors import InputError
from bigfair.events.ids import id_of
from bigfair.inputs.rows import plain_value
from bigfair.recommend.arguments import as_context, as_ids, microseconds_now
from bigfair.serve import messages
from bigfair.serve.messages import ANY_TEXT, sound_rows
from bigfair.serve.request_ids import position_of, read_request_id, reader_mark
from bigfair.serve.state.entries import Entry, Placement, is_erased
from bigfair.serve.state.histories import History
from bigfair.serve.status import Metrics
from bigfair.serve.worker import Worker
from bigfair.signals.live.events import IN_THE_FUTURE, TOO_OLD, Event

_SECONDS_FOR_LATE_EVENTS = 2


class ReaderRoutes:
    def __init__(self, worker: Worker, metrics: Metrics) -> None:
        self._worker, self._replica, self._metrics = worker, worker.replica, metrics
        self._erasing = ThreadPoolExecutor(1)  # Each makes a snapshot, as large as the state.

    def add_to(self, router: APIRouter) -> None:
        path = f"/users/{{user_id:{ANY_TEXT}}}"
        router.post("/events")(self.count_events)
        router.post(f"{path}/merge")(self.merge_readers)
        router.get(path)(self.show_history)
        router.put(path)(self.replace_history)
        router.delete(path)(self.forget_reader)

    async def count_events(self, views: messages.Views) -> messages.Counted:
        """Count views and clicks. With its impression id, an event that comes again counts once."""
        self._require_room_in_the_log()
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
        reader = self._worker.reader(user_id)
        history = self._worker.histories.of(reader) if reader else History()
        return messages.Remembered(history=list(history.before(None)[0]))

    def replace_history(self, user_id: str, body: messages.Remembered) -> messages.Remembered:
        """Later clicks go on from these."""
        self._require_remembering()
        if not (reader := self._worker.reader(user_id)):
            raise InputError(f"{user_id!r} stands for logged-out readers, who have no history.")
        ids = list(map(self._worker.article_id, as_ids(body.history)))
        history = History.imported(ids, len(ids), microseconds_now())
        self._worker.histories.replace(reader, history)
        return messages.Remembered(history=list(history.before(None)[0]))

    def merge_readers(self, user_id: str, body: messages.Merge) -> messages.Remembered:
        """When a visitor logs in: all that they have done so far becomes this reader's."""
        account, visitor = map(self._worker.reader, (user_id, body.visitor))
        if not (account and visitor):
            raise InputError("an id that stands for all logged-out readers cannot be merged.")
        if account != visitor:
            self._require_room_in_the_log()
            for_the_log: list[Placement] | None = [] if self._worker.log_writer else None
            now, pair = microseconds_now(), (visitor, account)
            self._worker.write(Entry(received=now, merged=pair, placements=for_the_log))
            self._worker.histories.merge(visitor, account, now)
        return messages.Remembered(history=list(self._worker.histories.of(account).before(None)[0]))

    async def forget_reader(self, user_id: str) -> messages.Removed:
        """Erase the reader from the state. `bigfair forget` does so everywhere."""
        if not user_id:
            raise InputError("name the reader, as in DELETE /users/U1.")
        spellings = {user_id, plain_value(user_id) or user_id}  # Earlier releases stored any text.
        erased = self._erasing.submit(self._worker.eraser.erase, spellings)
        return messages.Removed(removed=int(bool(await asyncio.wrap_future(erased))))

    def _require_room_in_the_log(self) -> None:
        if (writer := self._worker.log_writer) and writer.is_full:
            message = "the log cannot be written, and can wait no longer. Send this again later."
            raise HTTPException(503, message, {"Retry-After": "10"})

    def _require_remembering(self) -> None:
        if not self._worker.options.remember:
            raise HTTPException(409, "this service keeps no histories. Start it with --remember.")

    def _count(self, views: messages.Views) -> messages.Counted:
        sound, faults = sound_rows(views.events, "events", self._joined_to_its_list)
        joined = [each for each in sound if not is_erased(each[0], self._replica.state.erased)]
        joined = list(self._with_what_we_remember(joined))
        events = [self._worker.described(event) for event, _ in joined]
        unknown = self._worker.unknown(event.news_id for event in events)
        placements = [placement for _, placement in joined] if self._worker.log_writer else None
        now = microseconds_now()
        entry = Entry(received=now, events=events, unknown=unknown, placements=placements)
        receipt = self._worker.write(entry)
        if self._worker.options.remember:
            # Repeats too, since the first attempt may have failed between these two writes.
            outcomes = zip(events, receipt.outcomes, strict=True)
            self._worker.histories.add(e for e, o in outcomes if o not in (TOO_OLD, IN_THE_FUTURE))
        unusual = {"malformed": len(views.events) - len(sound), "erased": len(sound) - len(events)}
        reasons = receipt.left_out | {reason: count for reason, count in unusual.items() if count}
        for outcome, count in {"taken": receipt.taken, **reasons}.items():
            self._metrics.events.labels(outcome).inc(count)
        left_out = sum(reasons.values())
        return messages.Counted(
            taken=receipt.taken, left_out=left_out, reasons=reasons, faults=faults
        )

    def _with_what_we_remember(
        self, joined: list[tuple[Event, Placement]]
    ) -> Iterator[tuple[Event, Placement]]:
        """Whether each reader was cold. Without a request id, also their arm in a running experiment."""
        running, history_of = self._worker.watcher.experiment, cache(self._worker.histories.of)
        remembers = self._worker.options.remember and self._replica.can_read
        threshold = self._replica.model.folder.record.cold_threshold
        for event, placement in joined:
            user_id, time, length = event.user_id, event.microseconds, placement.history_length
            if length is None and not user_id:
                length = 0
            elif length is None and user_id and remembers:
                length = history_of(user_id).before(time)[1]
            if running and user_id and not placement.model and time >= running.since:
                assigned = running.plan.assign(user_id)._asdict()
                placement = Placement(placement.position, history_length=length, **assigned)
            yield event._replace(is_cold=None if length is None else length <= threshold), placement

    def _joined_to_its_list(self, row: object) -> tuple[Event, Placement]:
        """What the event says itself wins, since a site may reorder a list."""
        view, secret = messages.View.model_validate(row), self._replica.state.secret
        news_id, page = self._worker.article_id(view.news_id), view.page
        context, placement = as_context(view.context), Placement(view.position)
        if view.impression_id and (request := read_request_id(view.impression_id, secret)):
            served, positions = request
            served = served.as_seen_by(reader_mark(self._worker.reader(view.user_id), secret))
            page, context = page or id_of(served.page), context or served.context
            served_at = position_of(news_id, positions)
            placement = Placement(
                position=view.position or served_at,
                model=served.model,
                arm=served.arm,
                arm_share=served.arm_share,
                experiment=served.experiment,
                history_length=served.history_length,
                # A story that the site put in itself was not placed by chance.
                shuffled=served.shuffled and served_at is not None,
            )
        seen = news_id, view.time, view.clicked, self._worker.reader(view.user_id)
        return Event(
            *seen, view.impression_id, page, tuple(context.items()), placement.position
        ), placement
