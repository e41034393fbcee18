"""One training step's forward pass: encode each distinct title once, then score and compare."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from bigfair.core.hashing import mix
from bigfair.core.ragged import Array
from bigfair.model.losses import Prediction, click_loss, self_distillation_loss
from bigfair.model.network import Histories, Network, click_scores
from bigfair.model.packing import ROW_TOKENS, PackedTitles
from bigfair.model.registry import find_loss
from bigfair.train.ranks import Ranks
from bigfair.train.samples import Samples
from bigfair.train.titles import FrozenCache, Titles


@dataclass(frozen=True)
class Batch:
    """A global batch. Histories and candidates refer to its distinct titles."""

    titles: PackedTitles
    places: Tensor  # [titles], where each lies among the packed slots
    histories: Histories  # the teacher's, then the student's if BigFair is on
    candidates: Tensor  # [samples, 5]

    @classmethod
    def of(cls, samples: Samples, titles: Titles, distils: bool, ranks: int) -> "Batch":
        news = np.unique(samples.news())
        packed, places = titles.pack(news, row_multiple=ranks)
        masks = [samples.seen_by_teacher, samples.seen_by_student][: 1 + distils]

        def for_each_view(values: Array) -> Tensor:
            return torch.from_numpy(np.concatenate([values] * len(masks)))

        histories = Histories(
            clicks=for_each_view(np.searchsorted(news, samples.history)),
            mask=torch.from_numpy(np.concatenate(masks)),
            users=for_each_view(samples.users),
            chance=for_each_view(samples.chance),
        )
        candidates = torch.from_numpy(np.searchsorted(news, samples.candidates))
        return cls(packed, places, histories, candidates)

    def share(self, rank: int, ranks: int) -> PackedTitles:
        """A rank's titles. Rows are full, so equally many rows are equally many tokens."""
        return self.titles[slice(rank * (rows := len(self.titles) // ranks), (rank + 1) * rows)]


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    kept_tokens: int  # whose activations stay until the backward pass; the rest are recomputed


class TrainingStep(nn.Module):
    """The module that DeepSpeed wraps. Every rank computes the same losses for the whole batch."""

    def __init__(
        self,
        network: Network,
        cache: FrozenCache | None,
        ranks: Ranks,
        memory: MemoryPlan,
        seed: int,
        loss_terms: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        weights = loss_terms or {}
        self.loss_names = ["click", "distillation", *weights]
        self._terms = [(find_loss(name), weight) for name, weight in weights.items()]
        self.network = network
        self._cache, self._ranks, self._memory, self._seed = cache, ranks, memory, seed

    def forward(self, batch: Batch, step: int) -> Tensor:
        """The losses, in the order of `loss_names`."""
        device, user = self._ranks.device, self.network.user
        own = self._encode(batch.share(self._ranks.rank, self._ranks.count), step)
        vectors = F.embedding(batch.places.to(device), self._ranks.exchange(own).flatten(0, 1))

        self._seed_dropout(step)
        histories = batch.histories.to(device)
        candidates = F.embedding(batch.candidates.to(device), vectors)
        users = user(vectors, user.per_news(vectors), histories).unflatten(0, (-1, len(candidates)))
        teacher, *thinned = click_scores(users, candidates)
        student = thinned[0] if thinned else None
        clicks = histories.mask[: len(candidates)].sum(1)
        return self._losses(Prediction(teacher, student, users[0], candidates, clicks))

    def _losses(self, prediction: Prediction) -> Tensor:
        teacher, student = prediction.teacher, prediction.student
        distillation = (
            teacher.new_zeros(()) if student is None else self_distillation_loss(teacher, student)
        )
        added = [weight * term(prediction).float() for term, weight in self._terms]
        return torch.stack([click_loss(teacher), distillation, *added])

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
        states = self._cache.states(titles) if self._cache else None
        if states is not None:
            states = states.to(self.network.user.newcomer.dtype)
        self._seed_dropout(step, self._ranks.rank, piece)
        vectors: Tensor = self.network.news(titles.to(self._ranks.device), states)
        return vectors

    def _seed_dropout(self, *keys: int) -> None:
        seed = int(mix(self._seed, *keys)[0])
        if self._ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)
