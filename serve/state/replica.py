"""One worker's copy of the state, with the model that answers from it."""

import base64
from contextlib import suppress

from safetensors.numpy import save

from bigfair.recommend.arguments import microseconds_now
from bigfair.serve.state.entries import Entry
from bigfair.serve.state.log import StateAway, StateLog
from bigfair.serve.state.served import ServedModel
from bigfair.serve.state.state_copy import StateCopy
from bigfair.signals.live.counter import PopularityCounter


class Replica(StateCopy):
    def __init__(self, log: StateLog, model: ServedModel) -> None:
        self.model = model
        super().__init__(log)
        self.apply_edits()
        self._count_what_waited()
        self._offer_exported_rates()

    def apply_edits(self) -> None:
        """It takes no lock here, since it may have to encode articles."""
        self.model.apply(self.state)

    def swap(self, model: ServedModel) -> None:
        while self.model is not model:
            model.apply(self.state)  # The long part, while the old model answers.
            with self._changing:
                if model.has_applied(self.state):
                    model.recommender.use_observations(self.state.observations)
                    self.model = model
        self._count_what_waited()

    def _use_state(self) -> None:
        self.model.recommender.use_observations(self.state.observations)

    def _counter(self) -> PopularityCounter:
        return self.model.recommender.counter

    def _offer_exported_rates(self) -> None:
        """Through the store, so that all replicas start alike, whatever their models."""
        exported = self.model.recommender.model.front_page.rates
        if exported and self.state.observations.rates.is_empty:
            with suppress(StateAway):  # It then learns them anew.
                first_rates = base64.b64encode(save(exported)).decode()
                self.write(Entry(received=microseconds_now(), first_rates=first_rates))

    def _count_what_waited(self) -> None:
        """Count the held-back events of ids that this model knows and the one before did not."""
        with self._changing:
            waiting = self.state.observations.waiting.keys()
        arrived = waiting[self.model.recommender.catalogue.shelf.find(waiting) >= 0]
        if len(arrived):
            with suppress(StateAway):  # Each one's next event then does it.
                self.write(Entry(received=microseconds_now(), arrived=arrived.tolist()))
