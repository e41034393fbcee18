"""`api.etl_events` under its earlier name, whose keywords for lists are plurals."""

from dataclasses import dataclass
from typing import Annotated

from bigfair.core.keywords import OneOrMany
from bigfair.core.options import Option, command
from bigfair.etl.options import DEFAULT_TOKENIZER, EventsOptions
from bigfair.etl.sources.events.job import ingest_events
from bigfair.store import Dataset

_PLURALS = {n: f"{n}s" for n in ("column", "view_event", "click_event", "segment", "tokenizer")}


@dataclass(frozen=True, kw_only=True)
class _BuildOptions(EventsOptions):
    USUAL_TOKENIZERS = ()  # Here an empty list has always meant none.

    tokenizer: Annotated[OneOrMany, Option("Models' names or folders.")] = DEFAULT_TOKENIZER


@command(_BuildOptions, spellings=_PLURALS)
def build_events(options: _BuildOptions) -> Dataset:
    """Build the dataset at `out`, or bring it up to date. Each table is a DataFrame or a path.

    Example:
        build_events(spark.table("views"), "news.csv", "out/dataset", columns={"user_id": "uid"})
    """
    return ingest_events(options)
