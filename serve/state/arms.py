"""A model that answers, and an experiment's second one.

The candidate follows the store with a replica of its own. So it is told all that the control is
told, and the two share no count, vector or cache that one could change for the other.
"""

from typing import NamedTuple

from bigfair.serve.state.prepared import Prepared
from bigfair.serve.state.replica import Replica
from bigfair.serve.state.served import ServedModel
from bigfair.store.production import Experiment


class Arm:
    def __init__(self, replica: Replica) -> None:
        self.replica, self.prepared = replica, Prepared(replica)

    @property
    def answering(self) -> ServedModel:
        ready = self.prepared.ready
        return ready.model if ready else self.replica.model

    def show_changes(self) -> None:
        """When this returns, answers have the replica's model and edits."""
        self.replica.apply_edits()
        if self.prepared.ready:
            self.prepared.prepare()


class RunningExperiment(NamedTuple):
    """One whose two models this worker has loaded."""

    plan: Experiment
    candidate: Arm
    since: int  # in microseconds
