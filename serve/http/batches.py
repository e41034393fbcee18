"""Ranking the requests that wait at one moment together. None of them waits for others to come.

Most of a ranking's time goes to starting small operators, which a batch does only once. So the
busier the service is, the less each request costs.
"""

import asyncio
from typing import NamedTuple

from bigfair.serve.ranking.arguments import microseconds_now
from bigfair.serve.ranking.choice import Request
from bigfair.serve.ranking.lists import Ranking
from bigfair.serve.state.prepared import Ready

_AT_ONCE = 32  # Between two batches the loop takes in new requests, or refuses them.


class _Waiting(NamedTuple):
    request: Request
    ready: Ready
    answer: asyncio.Future[Ranking]


class Batches:
    def __init__(self) -> None:
        self._waiting: list[_Waiting] = []

    def rank(self, request: Request, ready: Ready) -> asyncio.Future[Ranking]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._rank_some)
        self._waiting.append(_Waiting(request, ready, answer := loop.create_future()))
        return answer

    def _rank_some(self) -> None:
        # An experiment's two arms arrive mixed, so a batch passes over the other arm's requests.
        ready, batch, rest = self._waiting[0].ready, list[_Waiting](), list[_Waiting]()
        for each in self._waiting:
            (batch if each.ready is ready and len(batch) < _AT_ONCE else rest).append(each)
        self._waiting = rest
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._rank_some)
        batch = [each for each in batch if not each.answer.cancelled()]
        try:
            requests = [each.request for each in batch]
            rankings = ready.model.recommender.rank(requests, ready.lister, microseconds_now())
        except Exception as error:  # or they would wait for ever
            for each in batch:
                each.answer.set_exception(error)
            return
        for each, ranking in zip(batch, rankings, strict=True):
            each.answer.set_result(ranking)
