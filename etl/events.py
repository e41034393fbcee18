"""`etl events` for Python programs, which can give it DataFrames."""

from bigfair.etl.sources.events.job import build_events

__all__ = ["build_events"]
