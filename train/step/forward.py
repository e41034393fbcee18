"""A step's forward pass: encode each distinct title once, then score and compare.

Nothing here reads from the device, and no shape depends on a tensor's values.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from bigfair.core.hashing import mix
from bigfair.model.losses import Objective, Prediction, click_loss
from bigfair.model.network import NewsEncoder, UserEncoder
from bigfair.model.popularity import AdaptiveMix, PopularityMix
from bigfair.model.scorer import EncodedReaders, Scorer
from bigfair.train.data.batches import MicroBatch, StepBatch, Window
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
        going_back = self._of_all_ranks(vectors)
        if window.gradient_weights is None:
            return going_back
        # These run last, because the weights' views must first be made with gradients enabled.
        with torch.no_grad():
            numbered = enumerate(window.forward_only, len(pieces))
            others = self._of_all_ranks([self._encode(piece, step, n) for n, piece in numbered])
        return torch.cat([_with_gradient_times(going_back, window.gradient_weights), others])

    def _of_all_ranks(self, vectors: list[Tensor]) -> Tensor:
        return self._ranks.exchange(torch.cat(vectors)).flatten(0, 1)

    def _encode(self, piece: MicroBatch, step: int, number: int) -> Tensor:
        states = None
        if self._cache and piece.lookup:
            states = self._cache.states(piece.lookup).to(self._dtype)
        _seed_dropout(self._ranks.device, self._seed, step, self._ranks.rank, number)
        vectors: Tensor = self.news(piece.titles, states)
        return vectors


class LossHead(nn.Module):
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

    def forward(self, vectors: Tensor, batch: StepBatch, step: int) -> Tensor:
        _seed_dropout(vectors.device, self._seed, step)
        return self.losses(vectors, batch)

    @property
    def loss_names(self) -> list[str]:
        learns_short = isinstance(self.popularity, AdaptiveMix)
        return [*self.objective.names, "short_history"] if learns_short else self.objective.names

    def losses(self, vectors: Tensor, batch: StepBatch) -> Tensor:
        """In the order of `loss_names`, from the [titles, size] vectors of the batch's titles."""
        vectors = self.projection(vectors)
        scorer = Scorer(self.user, self.popularity)
        readers = scorer.readers(vectors, self.user.per_news(vectors), batch.histories)
        candidates = F.embedding(batch.candidates, vectors)
        appeal = scorer.appeal(batch.signals)

        def objective_of(readers: EncodedReaders) -> Tensor:
            teacher, *students = scorer.of_samples(readers, candidates, appeal).unbind()
            student = students[0] if students else None
            whole = readers[: len(batch)]
            users = scorer.user_vectors(whole)
            prediction = Prediction(teacher, student, users, candidates, whole.clicks)
            return self.objective.terms(prediction, batch.cold)

        if not isinstance(self.popularity, AdaptiveMix):
            return objective_of(readers)
        # Detached: only the mix learns from short histories, so they cost heavy users nothing.
        [short] = scorer.of_samples(readers[-len(batch) :].detach(), candidates.detach(), appeal)
        return torch.cat([objective_of(readers[: -len(batch)]), click_loss(short)[None]])


class ExactStep(nn.Module):
    def __init__(self, titles: TitlePass, head: LossHead) -> None:
        super().__init__()
        self.titles = titles
        self.head = head

    def forward(self, window: Window, step: int) -> Tensor:
        [batch] = window.batches
        vectors = F.embedding(batch.places, self.titles(window, step))
        losses: Tensor = self.head(vectors, batch, step)
        return losses


def _with_gradient_times(vectors: Tensor, weights: Tensor) -> Tensor:
    """Exactly the same values, with each row's gradient multiplied by its weight."""
    fixed = vectors.detach()
    return fixed + (vectors - fixed) * weights[:, None].to(vectors.dtype)


def _seed_dropout(device: torch.device, *keys: int) -> None:
    seed = int(mix(*keys)[0])
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)
