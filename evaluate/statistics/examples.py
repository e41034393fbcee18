"""How each model ranked the impressions that were drawn as examples."""

from collections.abc import Sequence

from bigfair.core.buckets import HEAVY_AND_COLD
from bigfair.evaluate.results import Example, ExampleRanking, RankedNews
from bigfair.evaluate.sources.scope import Scope
from bigfair.evaluate.statistics.scored import Scored


def examples_of(scope: Scope, models: Sequence[Scored]) -> list[Example]:
    examples = [
        Example(
            bucket=HEAVY_AND_COLD[reader.history_length <= scope.plan.buckets.cold_threshold],
            history_length=reader.history_length,
            latest_clicks=list(reader.latest_clicks),
            candidates=reader.candidates,
            rankings=_rankings(scope, models, number),
            reader_group=reader.group,
        )
        for number, reader in enumerate(scope.readers)
    ]
    return sorted(examples, key=lambda example: example.history_length)


def _rankings(scope: Scope, models: Sequence[Scored], number: int) -> list[ExampleRanking]:
    placed_by_run = {model.name: model.selected.example(number) for model in models}
    return [
        ExampleRanking(
            run=run,
            news=[
                RankedNews(title=scope.titles[at.news].as_py(), rank=at.rank, clicked=at.clicked)
                for at in placed
            ],
        )
        for run, placed in placed_by_run.items()
        if placed
    ]
