"""A step's forward pass: encode each distinct title once, then score and compare.

Nothing here reads from the device, and no shape depends on a tensor's values.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from bigfair.core.hashing import mix
from bigfair.model.losses import Objective, Prediction
from bigfair.model.network import NewsEncoder, UserEncoder, click_scores
from bigfair.model.popularity import PopularityMix
from bigfair.train.data.batches import Batch, MicroBatch, Window
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.step.frozen_cache import FrozenCache


class TitlePass(nn.Module):
    """From a window's titles to their vectors. Each rank encodes a share, and gets them all."""

    def __init__(
        self,
        news: NewsEncoder,
        cache: FrozenCache | None,
        ranks: Ranks,
        kept_tokens: int,
        seed: int,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """The activations of `kept_tokens` stay until the backward pass. The rest are recomputed."""
        super().__init__()
        self.news = news
        self._cache = cache
        self._ranks = ranks
        self.kept_tokens = kept_tokens
        self._seed = seed
        self._dtype = dtype

    def forward(self, window: Window, step: int) -> Tensor:
        """[slots of all ranks, size]"""
        pieces = window.micro_batches
        # The backward pass frees the last ones first, which makes room to recompute the rest.
        kept = max(1, self.kept_tokens // pieces[0].titles.token_ids.numel())
        vectors = [
            self._encode(piece, step, number)
            if number >= len(pieces) - kept
            else checkpoint(self._encode, piece, step, number, use_reentrant=False)
            for number, piece in enumerate(pieces)
        ]
        return self._ranks.exchange(torch.cat(vectors)).flatten(0, 1)

    def _encode(self, piece: MicroBatch, step: int, number: int) -> Tensor:
        states = None
        if self._cache and piece.lookup:
            states = self._cache.states(piece.lookup).to(self._dtype)
        _seed_dropout(self._ranks.device, self._seed, step, self._ranks.rank, number)
        vectors: Tensor = self.news(piece.titles, states)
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
        self.user = user
        self.popularity = popularity
        self.objective = objective or Objective()
        self._seed = seed

    def forward(self, vectors: Tensor, batch: Batch, step: int) -> Tensor:
        _seed_dropout(vectors.device, self._seed, step)
        return self.losses(vectors, batch)

    def losses(self, vectors: Tensor, batch: Batch) -> Tensor:
        """The objective's terms, from the [titles, size] vectors of the batch's titles."""
        vectors = self.projection(vectors)
        views = (-1, len(batch))  # the teacher's, and perhaps the student's
        users = self.user(vectors, self.user.per_news(vectors), batch.histories).unflatten(0, views)
        candidates = F.embedding(batch.candidates, vectors)
        scores = click_scores(users, candidates)
        clicks = batch.histories.mask.sum(1).view(views)
        if self.popularity:
            scores = self.popularity(scores, batch.signals, clicks[..., None])
        teacher, *students = scores.unbind()
        student = students[0] if students else None
        prediction = Prediction(teacher, student, users[0], candidates, clicks[0])
        return self.objective.terms(prediction, batch.cold)


class ExactStep(nn.Module):
    def __init__(self, titles: TitlePass, head: Head) -> None:
        super().__init__()
        self.titles = titles
        self.head = head

    def forward(self, window: Window, step: int) -> Tensor:
        [batch] = window.batches
        vectors = F.embedding(batch.places, self.titles(window, step))
        losses: Tensor = self.head(vectors, batch, step)
        return losses


def _seed_dropout(device: torch.device, *keys: int) -> None:
    seed = int(mix(*keys)[0])
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
