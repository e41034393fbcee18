"""A step's forward pass: encode each distinct title once, then score and compare."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from bigfair.core.hashing import mix
from bigfair.model.losses import Objective, Prediction
from bigfair.model.network import NewsEncoder, UserEncoder, click_scores
from bigfair.model.packing import ROW_TOKENS, PackedTitles
from bigfair.model.popularity import PopularityMix
from bigfair.train.data.batches import Batch, Window
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.step.frozen_cache import FrozenCache


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    kept_tokens: int  # whose activations stay until the backward pass; the rest are recomputed


class TitlePass(nn.Module):
    """From a window's titles to their vectors. Each rank encodes a share, and gets them all."""

    def __init__(
        self,
        news: NewsEncoder,
        cache: FrozenCache | None,
        ranks: Ranks,
        memory: MemoryPlan,
        seed: int,
    ) -> None:
        super().__init__()
        self.news = news
        self._cache, self._ranks, self._memory, self._seed = cache, ranks, memory, seed

    def forward(self, window: Window, step: int) -> Tensor:
        """[titles, size]"""
        ranks = self._ranks
        slots = ranks.exchange(self._encode(window.share(ranks.rank, ranks.count), step))
        return F.embedding(window.places.to(ranks.device, non_blocking=True), slots.flatten(0, 1))

    def _encode(self, titles: PackedTitles, step: int) -> Tensor:
        """In micro-batches. All ranks have equally many rows, as ZeRO 3 needs."""
        pieces = -(-len(titles) * ROW_TOKENS // self._memory.micro_batch_tokens)
        rows = -(-len(titles) // pieces)
        vectors = []
        for first in range(0, len(titles), rows):
            arguments = (titles[first : first + rows], step, first)
            # The backward pass frees the last ones first, which makes room to recompute the rest.
            last = first + rows >= len(titles)
            if last or (len(titles) - first) * ROW_TOKENS <= self._memory.kept_tokens:
                vectors.append(self._encode_piece(*arguments))
            else:
                vectors.append(checkpoint(self._encode_piece, *arguments, use_reentrant=False))
        return torch.cat(vectors)

    def _encode_piece(self, titles: PackedTitles, step: int, piece: int) -> Tensor:
        device = self._ranks.device
        states = self._cache.states(titles) if self._cache else None
        if states is not None:
            states = states.to(next(self.parameters()).dtype)
        _seed_dropout(device, self._seed, step, self._ranks.rank, piece)
        vectors: Tensor = self.news(titles.to(device), states)
        return vectors


class Head(nn.Module):
    """From a batch's vectors to its losses. It is cheap, so every rank computes all of it."""

    def __init__(
        self,
        user: UserEncoder,
        seed: int,
        objective: Objective | None = None,
        popularity: PopularityMix | None = None,
    ) -> None:
        super().__init__()
        self.projection: nn.Module = nn.Identity()
        self.user, self.popularity = user, popularity
        self._seed, self.objective = seed, objective or Objective()

    def forward(self, vectors: Tensor, batch: Batch, step: int) -> Tensor:
        """The objective's terms."""
        user, batch = self.user, batch.to(vectors.device)
        _seed_dropout(vectors.device, self._seed, step)
        vectors = self.projection(vectors.to(user.newcomer.dtype))
        views = (-1, len(batch))  # the teacher's, and perhaps the student's
        users = user(vectors, user.per_news(vectors), batch.histories).unflatten(0, views)
        candidates = F.embedding(batch.candidates, vectors)
        scores, clicks = click_scores(users, candidates), batch.histories.mask.sum(1).view(views)
        if self.popularity:
            scores = self.popularity(scores, batch.signals, clicks[..., None])
        student = scores[1] if len(scores) > 1 else None
        prediction = Prediction(scores[0], student, users[0], candidates, clicks[0])
        return self.objective.terms(prediction, batch.cold)


class ExactStep(nn.Module):
    def __init__(self, titles: TitlePass, head: Head) -> None:
        super().__init__()
        self.titles, self.head = titles, head

    def forward(self, window: Window, step: int) -> Tensor:
        [batch] = window.batches
        losses: Tensor = self.head(self.titles(window, step), batch, step)
        return losses


def _seed_dropout(device: torch.device, *keys: int) -> None:
    seed = int(mix(*keys)[0])
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
