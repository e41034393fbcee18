"""Scoring impressions from ready news vectors."""

import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional as F

from bigfair.core.histories import fed_history
from bigfair.core.popularity import unpack_signals
from bigfair.core.ragged import Array, Ragged
from bigfair.model.kernels.dot_products import sampled_dot_products
from bigfair.model.network import Histories, Network
from bigfair.store.id_maps import IdMap
from bigfair.train.data.samples import user_numbers

_IMPRESSIONS_AT_ONCE = 512


class VectorScorer:
    """`rows` maps a news index to its vector."""

    def __init__(
        self,
        network: Network,
        vectors: Tensor,
        rows: Array,
        has_article: Array,
        users: IdMap | None,
    ) -> None:
        self._user, self._popularity = network.user, network.popularity
        self._vectors, self._per_news = vectors, network.user.per_news(vectors)
        self.takes_signals = network.popularity is not None
        self._rows, self._has_article, self._users = rows.clip(0), has_article, users

    def scores(self, impressions: pa.Table) -> Ragged:
        starts = range(0, impressions.num_rows, _IMPRESSIONS_AT_ONCE)
        scores = [self._some(impressions.slice(start, _IMPRESSIONS_AT_ONCE)) for start in starts]
        lengths = Ragged.from_arrow(impressions["candidates"]).lengths
        return Ragged(torch.cat(scores).cpu().numpy(), lengths)

    def _some(self, impressions: pa.Table) -> Tensor:
        history, mask = fed_history(impressions, self._has_article)
        known = (self._rows[history], mask, user_numbers(impressions, self._users))
        clicks, seen, numbers = map(torch.from_numpy, known)
        histories = Histories(clicks, seen, numbers, chance=torch.zeros(len(clicks)))
        users = self._user(self._vectors, self._per_news, histories.to(self._vectors.device))
        candidates = Ragged.from_arrow(impressions["candidates"])
        shown = Ragged(self._rows[candidates.values], candidates.lengths)
        interest = _dot_products(users, self._vectors, shown)
        if not self._popularity:
            return interest
        given = (unpack_signals(impressions["signals"]), mask.sum(1)[shown.rows])
        mixed: Tensor = self._popularity(
            interest, *(torch.tensor(each, device=users.device) for each in given)
        )
        return mixed


def _dot_products(users: Tensor, vectors: Tensor, shown: Ragged) -> Tensor:
    """Of each user with the vectors that their row of `shown` names, end to end."""
    if users.is_cpu:
        return sampled_dot_products(users, vectors, shown)
    owners, rows = (torch.from_numpy(a).to(users.device) for a in (shown.rows, shown.values))
    return F.embedding(rows, vectors).mul_(F.embedding(owners, users)).sum(1)
