"""Ranking the requests that wait at one moment together. None of them waits for others to come.

Most of a ranking's time goes to starting small operators, which a batch does only once. So the
busier the service is, the less each request costs.
"""

import asyncio
from collections import defaultdict
from datetime import datetime

from bigfair.serve.ranking.choice import Request
from bigfair.serve.ranking.lists import Ranking
from bigfair.serve.state.replica import Replica

_Waiting = list[tuple[Request, asyncio.Future[Ranking]]]


class Batches:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._waiting: dict[datetime | None, _Waiting] = defaultdict(list)

    def rank(self, request: Request, time: datetime | None) -> asyncio.Future[Ranking]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._rank_all)
        self._waiting[time].append((request, answer := loop.create_future()))
        return answer

    def _rank_all(self) -> None:
        while self._waiting:
            time, waiting = self._waiting.popitem()
            self._answer([each for each in waiting if not each[1].cancelled()], time)

    def _answer(self, waiting: _Waiting, time: datetime | None) -> None:
        try:
            rankings = self._replica.model.recommender.rank([each for each, _ in waiting], time)
        except Exception as error:  # or they would wait for ever
            for _, answer in waiting:
                answer.set_exception(error)
            return
        for (_, answer), ranking in zip(waiting, rankings, strict=True):
            answer.set_result(ranking)
