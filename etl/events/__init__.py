"""A publisher's raw events to a dataset, a day at a time. `job.py` tells the steps in order."""

from bigfair.etl.events.job import build_events

__all__ = ["build_events"]
