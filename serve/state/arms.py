"""A model that answers requests: the control, or an experiment's candidate.

Each has a replica of its own. So both see every write, and neither can change the other's counts.
"""

import math
import threading
import time
from typing import NamedTuple

from bigfair.recommend.arguments import microseconds_now
from bigfair.recommend.lists import Lister
from bigfair.serve.state.replica import Replica
from bigfair.serve.state.served import ServedModel
from bigfair.signals.live.counter import PopularityCounter
from bigfair.signals.totals import MICROSECONDS_PER_MINUTE

_IDLE_SECONDS = 600  # After so long without a request, as in a replay, nothing is kept prepared.
_PAUSE_FACTOR = 9  # It pauses nine times as long as it worked, and so takes a tenth of a core.


class Prepared(NamedTuple):
    """What requests rank with. It is built in the background, so none waits for an edit or event."""

    model: ServedModel
    lister: Lister
    counter: PopularityCounter
    changes: int  # the counter's
    minute: int


class ServedArm:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self._prepared: Prepared | None = None
        self._preparing = threading.Lock()
        self._last_request = self._paused_until = -math.inf

    @property
    def answering(self) -> ServedModel:
        prepared = self._prepared
        return prepared.model if prepared else self.replica.model

    def prepared_for_request(self) -> Prepared | None:
        self._last_request = time.monotonic()
        return self._prepared

    def show_changes(self) -> None:
        """When this returns, answers have the replica's model and edits."""
        self.replica.apply_edits()
        if self._prepared:
            self.prepare()

    def keep_prepared(self) -> None:
        if time.monotonic() > self._last_request + _IDLE_SECONDS:
            self._prepared = None
        else:
            self.prepare(with_late_events=time.monotonic() > self._paused_until)

    def prepare(self, with_late_events: bool = True) -> Prepared:
        with self._preparing:
            began, model, prepared = time.thread_time(), self.replica.model, self._prepared
            recommender, minute = model.recommender, microseconds_now() // MICROSECONDS_PER_MINUTE
            counter, changes = recommender.counter, recommender.counter.changes
            if (
                prepared
                and (prepared.counter, prepared.minute) == (counter, minute)
                and prepared.lister.catalogue is recommender.catalogue
                and (prepared.changes == changes or not with_late_events)
            ):
                return prepared
            lister, now = recommender.lister_at(None)
            lister.warm_up(now)
            prepared = self._prepared = Prepared(model, lister, counter, changes, minute)
            self._paused_until = time.monotonic() + _PAUSE_FACTOR * (time.thread_time() - began)
            return prepared

    def is_behind(self, counter: PopularityCounter, changes: int) -> bool:
        """Whether requests would miss some of the counter's first `changes`."""
        prepared = self._prepared
        return prepared is not None and prepared.counter is counter and prepared.changes < changes
