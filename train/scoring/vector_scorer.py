"""Scoring impressions from ready news vectors."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from bigfair.core.errors import BigfairError
from bigfair.core.ragged import Array, Ragged, fed_history
from bigfair.model.network import Histories, Network
from bigfair.model.scorer import Scorer
from bigfair.recommend.ranker.blend import Evidence
from bigfair.signals.definitions import stored_mix_inputs
from bigfair.signals.facts import Likeness, Lists, lengths_of
from bigfair.store.run import IdMap
from bigfair.train.data.samples import user_numbers

_IMPRESSIONS_AT_ONCE = 512


class NonFiniteScores(BigfairError):
    pass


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
        self.network = network
        self._scorer = Scorer(network.user, network.popularity)
        self._vectors, self._per_news = vectors, network.user.per_news(vectors)
        self._rows, self._has_article, self._users = rows.clip(0), has_article, users

    def scores(self, impressions: pa.Table) -> Array:
        """The network's scores of all candidates, as one flat array."""
        return self._scores_and_appeal(impressions)[0]

    def evidence(self, impressions: pa.Table, lists: Lists) -> Evidence:
        scores, appeal = self._scores_and_appeal(impressions)
        likeness = Likeness.of(lists.renumbered(self._rows), *self.on_host)
        return Evidence(lists, likeness, scores - appeal, appeal)

    @cached_property
    def on_host(self) -> tuple[Array, Array]:
        """The vectors, and their lengths."""
        vectors = self._vectors.float().cpu().numpy()
        return vectors, lengths_of(vectors)

    def _scores_and_appeal(self, impressions: pa.Table) -> tuple[Array, Array]:
        starts = range(0, impressions.num_rows, _IMPRESSIONS_AT_ONCE)
        blocks = [
            self._score_block(impressions.slice(start, _IMPRESSIONS_AT_ONCE)) for start in starts
        ]
        scores, appeal = torch.cat(blocks, 1).cpu().numpy()
        if not np.isfinite(scores).all():
            raise NonFiniteScores("the checkpoint's weights give non-finite scores.")
        return scores, appeal

    def _score_block(self, impressions: pa.Table) -> Tensor:
        """[2, candidates]: the scores, and what popularity adds to them."""
        history, mask = fed_history(impressions, self._has_article)
        known = (self._rows[history], mask, user_numbers(impressions, self._users))
        clicks, seen, numbers = map(torch.from_numpy, known)
        histories = Histories(clicks, seen, numbers, chance=torch.zeros(len(clicks)))
        device = self._vectors.device
        readers = self._scorer.readers(self._vectors, self._per_news, histories.to(device))
        candidates = Ragged.from_arrow(impressions["candidates"])
        shown = Ragged(self._rows[candidates.values], candidates.lengths)
        appeal = None
        if self._scorer.popularity:
            inputs = torch.from_numpy(stored_mix_inputs(impressions))
            appeal = self._scorer.appeal(inputs.to(device))
        scores = self._scorer.of_impressions(readers, self._vectors, shown, appeal)
        if appeal is None:
            return torch.stack([scores, torch.zeros_like(scores)])
        owners = torch.from_numpy(shown.rows).to(device)
        return torch.stack([scores, self._scorer.share_of_appeal(appeal, readers.clicks[owners])])
