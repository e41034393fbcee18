"""What requests rank with. It is made ready beside them, so none waits for an edit or a late event."""

import math
import threading
import time
from typing import NamedTuple

from bigfair.serve.ranking.arguments import microseconds_now
from bigfair.serve.ranking.lists import Lister
from bigfair.serve.state.replica import Replica
from bigfair.serve.state.served import ServedModel
from bigfair.signals.live.counter import PopularityCounter
from bigfair.signals.totals import MICROSECONDS_PER_MINUTE

_IDLE_SECONDS = 600  # After so long without a request, as in a replay, nothing is kept ready.
_REST = 9  # times as long as it worked, so that late events take at most a tenth of a core


class Ready(NamedTuple):
    model: ServedModel
    lister: Lister
    counter: PopularityCounter
    changes: int  # the counter's
    minute: int


class Prepared:
    def __init__(self, replica: Replica) -> None:
        self.ready: Ready | None = None
        self._replica = replica
        self._preparing = threading.Lock()
        self._asked_at = self._rested_at = -math.inf

    def take(self) -> Ready | None:
        self._asked_at = time.monotonic()
        return self.ready

    def keep_up(self) -> None:
        if time.monotonic() > self._asked_at + _IDLE_SECONDS:
            self.ready = None
        else:
            self.prepare(with_late_events=time.monotonic() > self._rested_at)

    def prepare(self, with_late_events: bool = True) -> Ready:
        with self._preparing:
            began, model, ready = time.thread_time(), self._replica.model, self.ready
            recommender, minute = model.recommender, microseconds_now() // MICROSECONDS_PER_MINUTE
            counter, changes = recommender.counter, recommender.counter.changes
            if (
                ready
                and (ready.counter, ready.minute) == (counter, minute)
                and ready.lister.catalogue is recommender.catalogue
                and (ready.changes == changes or not with_late_events)
            ):
                return ready
            lister, now = recommender.lister_at(None)
            lister.warm_up(now)
            ready = self.ready = Ready(model, lister, counter, changes, minute)
            self._rested_at = time.monotonic() + _REST * (time.thread_time() - began)
            return ready

    def lacks(self, counter: PopularityCounter, changes: int) -> bool:
        """Whether requests would miss some of the counter's first `changes`."""
        ready = self.ready
        return ready is not None and ready.counter is counter and ready.changes < changes
