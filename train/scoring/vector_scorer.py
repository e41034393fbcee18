"""Scoring impressions from ready news vectors."""

import pyarrow as pa
import torch
from torch import Tensor

from bigfair.core.histories import fed_history
from bigfair.core.popularity import stored_mix_inputs
from bigfair.core.ragged import Array, Ragged
from bigfair.model.network import Histories, Network
from bigfair.model.scorer import Scorer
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
        self._scorer = Scorer(network.user, network.popularity)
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
        device = self._vectors.device
        readers = self._scorer.readers(self._vectors, self._per_news, histories.to(device))
        candidates = Ragged.from_arrow(impressions["candidates"])
        shown = Ragged(self._rows[candidates.values], candidates.lengths)
        appeal = None
        if self.takes_signals:
            inputs = torch.from_numpy(stored_mix_inputs(impressions))
            appeal = self._scorer.appeal(inputs.to(device))
        return self._scorer.of_impressions(readers, self._vectors, shown, appeal)
