"""A step's forward pass: encode each distinct title once, then score and compare.

Nothing here reads from the device, and no shape depends on a tensor's values.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from bigfair.core.hashing import mix
from bigfair.model.backbones import halves_in
from bigfair.model.kernels import use_kernels_for
from bigfair.model.losses import Prediction, click_loss, losses_of
from bigfair.model.network import AdaptiveMix, Network
from bigfair.model.registry import registered
from bigfair.model.scorer import Scorer
from bigfair.train.data.batches import Batch
from bigfair.train.data.frozen_cache import FrozenCache, MicroBatch
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.settings import TrainSettings


class Step:
    """A network's losses on a batch. All ranks call it together."""

    def __init__(
        self,
        network: Network,
        settings: TrainSettings,
        ranks: Ranks,
        cache: FrozenCache | None,
        kept_tokens: int,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """The activations of `kept_tokens` stay until the backward pass. The rest are recomputed."""
        use_kernels_for(ranks.device, network)
        self.network, self.ranks, self._seed = network, ranks, settings.seed
        self._cache, self._kept_tokens = cache, kept_tokens
        self._states_dtype = next((half.input_dtype(dtype) for half in halves_in(network)), dtype)
        self._added = [
            (registered("loss term", n), weight) for n, weight in settings.loss_terms.items()
        ]
        self.loss_names = ["click", "distillation", *settings.loss_terms]
        if isinstance(network.popularity, AdaptiveMix):
            self.loss_names.append("short_history")

    def __call__(self, batch: Batch, number: int) -> Tensor:
        """In the order of `loss_names`. `replay.py` takes these same turns."""
        self.seed_dropout(number, self.ranks.rank)
        share = self.encode(batch)
        vectors = self.ranks.concatenated(share.detach())
        self.seed_dropout(number)  # alike on all ranks, which must compute the same loss
        return self.losses(share, vectors, batch)

    def seed_dropout(self, *keys: int) -> None:
        seed = int(mix(self._seed, *keys)[0])
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def encode(self, batch: Batch) -> Tensor:
        """This rank's share of the titles, as [slots, size]."""

        def vectors_of(piece: MicroBatch, _on_the_device: Tensor | None = None) -> Tensor:
            states = self._cache.states(piece).to(self._states_dtype) if self._cache else None
            vectors: Tensor = self.network.news(piece.titles, states)
            return vectors

        # The backward pass frees the last ones first, which makes room to recompute the rest.
        pieces = batch.micro_batches
        kept = max(1, self._kept_tokens // pieces[0].titles.token_ids.numel())
        # torch repeats dropout's draws only on the devices of the tensors that it is given.
        recomputed = [
            checkpoint(partial(vectors_of, piece), piece.titles.token_ids, use_reentrant=False)
            for piece in pieces[:-kept]
        ]
        return torch.cat([*recomputed, *map(vectors_of, pieces[-kept:])]).flatten(0, 1)

    def losses(self, share: Tensor, vectors: Tensor, batch: Batch) -> Tensor:
        """`vectors` holds the values of all ranks' shares. Gradients go back into this rank's."""
        return self.head(F.embedding(batch.places, self.ranks.linked(vectors, share)), batch)

    def head(self, vectors: Tensor, batch: Batch) -> Tensor:
        """From the titles' [titles, size] vectors. It is cheap, so every rank computes all of it."""
        scorer = Scorer(self.network.user, self.network.popularity)
        samples = len(batch)
        readers = scorer.readers(vectors, scorer.user.per_news(vectors), batch.histories)
        candidates = F.embedding(batch.candidates, vectors)
        appeal = scorer.appeal(batch.signals)
        short: Sequence[Tensor] = ()
        if isinstance(scorer.popularity, AdaptiveMix):
            # Detached: only the mix learns from short histories, so they cost heavy users nothing.
            readers, with_few = readers[:-samples], readers[-samples:].detach()
            short = scorer.of_samples(with_few, candidates.detach(), appeal).unbind()
        teacher, *students = scorer.of_samples(readers, candidates, appeal).unbind()
        student, whole = students[0] if students else None, readers[:samples]
        users = scorer.user_vectors(whole)
        prediction = Prediction(teacher, student, users, candidates, whole.clicks)
        return torch.stack([*losses_of(prediction, self._added), *map(click_loss, short)])
