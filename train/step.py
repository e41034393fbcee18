"""A step's forward pass: encode each distinct title once, then score and compare.

Nothing here reads from the device, and no shape depends on a tensor's values.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from bigfair.core.hashing import mix
from bigfair.model.losses import Objective, Prediction, click_loss
from bigfair.model.network import AdaptiveMix, NewsEncoder, PopularityMix, UserEncoder
from bigfair.model.scorer import EncodedReaders, Scorer
from bigfair.train.data.batches import Batch, MicroBatch
from bigfair.train.data.frozen_cache import FrozenCache
from bigfair.train.distributed.ranks import Ranks


@dataclass(frozen=True)
class TitlePass:
    """From one rank's share of the titles to their vectors."""

    news: NewsEncoder
    cache: FrozenCache | None
    kept_tokens: int  # whose activations stay until the backward pass; the rest are recomputed
    states_dtype: torch.dtype = torch.float32

    def __call__(self, pieces: list[MicroBatch]) -> Tensor:
        """[slots, size]"""
        # The backward pass frees the last ones first, which makes room to recompute the rest.
        kept = max(1, self.kept_tokens // pieces[0].titles.token_ids.numel())
        vectors = [self._recomputed(piece) for piece in pieces[:-kept]]
        vectors += [self._encode(piece) for piece in pieces[-kept:]]
        return torch.cat(vectors).flatten(0, 1)

    def _recomputed(self, piece: MicroBatch) -> Tensor:
        # torch repeats dropout's draws only on the devices of the tensors that it is given.
        on_the_device = piece.titles.token_ids
        vectors: Tensor = checkpoint(
            lambda _: self._encode(piece), on_the_device, use_reentrant=False
        )
        return vectors

    def _encode(self, piece: MicroBatch) -> Tensor:
        states = None
        if self.cache and piece.lookup:
            states = self.cache.states(piece.lookup).to(self.states_dtype)
        vectors: Tensor = self.news(piece.titles, states)
        return vectors


@dataclass(frozen=True)
class LossHead:
    """From a batch's vectors to its losses. It is cheap, so every rank computes all of it."""

    user: UserEncoder
    objective: Objective = field(default_factory=Objective)
    popularity: PopularityMix | None = None

    @property
    def loss_names(self) -> list[str]:
        learns_short = isinstance(self.popularity, AdaptiveMix)
        return [*self.objective.names, "short_history"] if learns_short else self.objective.names

    def __call__(self, vectors: Tensor, batch: Batch) -> Tensor:
        """In the order of `loss_names`, from the [titles, size] vectors of the batch's titles."""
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
            return self.objective.terms(prediction)

        if not isinstance(self.popularity, AdaptiveMix):
            return objective_of(readers)
        # Detached: only the mix learns from short histories, so they cost heavy users nothing.
        [short] = scorer.of_samples(readers[-len(batch) :].detach(), candidates.detach(), appeal)
        return torch.cat([objective_of(readers[: -len(batch)]), click_loss(short)[None]])


@dataclass(frozen=True)
class Step:
    titles: TitlePass
    head: LossHead
    ranks: Ranks
    seed: int

    def __call__(self, batch: Batch, number: int) -> Tensor:
        """`replay.py` takes these same turns."""
        self.seed_titles(number)
        share = self.encode(batch)
        vectors = self.ranks.concatenated(share.detach())
        self.seed_head(number)
        return self.losses(share, vectors, batch)

    def encode(self, batch: Batch) -> Tensor:
        return self.titles(batch.micro_batches)

    def losses(self, share: Tensor, vectors: Tensor, batch: Batch) -> Tensor:
        """`vectors` holds the values of all ranks' shares. Gradients go back into this rank's."""
        return self.head(F.embedding(batch.places, self.ranks.linked(vectors, share)), batch)

    def seed_titles(self, number: int) -> None:
        self._seed_dropout(number, self.ranks.rank)

    def seed_head(self, number: int) -> None:
        """Alike on all ranks, which must compute the same loss."""
        self._seed_dropout(number)

    def _seed_dropout(self, *keys: int) -> None:
        seed = int(mix(self.seed, *keys)[0])
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)
