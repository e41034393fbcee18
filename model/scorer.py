"""From news vectors, a history and popularity to scores: for training, scoring and serving alike."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bigfair.core.ragged import Ragged
from bigfair.model.encoders import MinerUserEncoder
from bigfair.model.network import Histories, PopularityMix, UserEncoder


@dataclass(frozen=True)
class EncodedReaders:
    """What the user encoder made of some histories."""

    vectors: Tensor  # [readers, vectors, size]; most encoders give each reader one
    newcomer: Tensor  # [size]
    clicks: Tensor  # [readers], how many the encoder saw

    def __getitem__(self, rows: slice) -> "EncodedReaders":
        return EncodedReaders(self.vectors[rows], self.newcomer, self.clicks[rows])

    def detach(self) -> "EncodedReaders":
        return EncodedReaders(self.vectors.detach(), self.newcomer.detach(), self.clicks)


@dataclass(frozen=True)
class Scorer:
    """The `of_` methods differ only in how the candidates are laid out. All give fp32.

    `appeal` is laid out as the scores are, and is None without popularity.
    """

    user: UserEncoder
    popularity: PopularityMix | None

    def readers(self, vectors: Tensor, per_news: Tensor, histories: Histories) -> EncodedReaders:
        histories = histories.latest(self.user.history_length)
        users = self.user(vectors, per_news, histories)
        each = users if isinstance(self.user, MinerUserEncoder) else users[:, None]
        return EncodedReaders(each, self.user.newcomer, histories.mask.sum(1))

    def user_vectors(self, readers: EncodedReaders) -> Tensor:
        """[readers, size]. For an encoder with several vectors a reader, this is their summary."""
        users = self._trusted(readers)
        if isinstance(self.user, MinerUserEncoder):
            return self.user.summary(users)
        return users.squeeze(1)

    def appeal(self, inputs: Tensor) -> Tensor | None:
        return self.popularity.appeal(inputs) if self.popularity else None

    def of_samples(
        self, readers: EncodedReaders, candidates: Tensor, appeal: Tensor | None
    ) -> Tensor:
        """[views, samples, 5], from [samples, 5, size]. Each view has a reader for each sample."""
        views = (-1, len(candidates))
        users = self._trusted(readers).float().unflatten(0, views)
        if users.shape[2] == 1:  # No matrix product, which autocast would take in half precision.
            products = (users * candidates.float()).sum(-1, keepdim=True)
        else:
            products = candidates.float() @ users.mT
        return self._scores(products, appeal, readers.clicks.view(*views, 1))

    def of_impressions(
        self, readers: EncodedReaders, vectors: Tensor, shown: Ragged, appeal: Tensor | None
    ) -> Tensor:
        """Flat scores, for the rows of `vectors` that each reader's row of `shown` names."""
        products = _sampled_dot_products(self._trusted(readers), vectors, shown)
        owners = torch.from_numpy(shown.rows).to(vectors.device)
        return self._scores(products, appeal, readers.clicks[owners])

    def interest_of_several(self, readers: EncodedReaders, candidates: Sequence[Tensor]) -> Tensor:
        """Flat scores, from each reader's [candidates, size]. Popularity is not mixed in yet."""
        pairs = zip(candidates, self._trusted(readers).mT.unbind(), strict=True)
        return self._interest(torch.cat([shown @ user for shown, user in pairs]))

    def _trusted(self, readers: EncodedReaders) -> Tensor:
        if not self.popularity:
            return readers.vectors
        clicks = readers.clicks[:, None, None]
        return self.popularity.trusted(readers.vectors, readers.newcomer, clicks)

    def _interest(self, products: Tensor) -> Tensor:
        if isinstance(self.user, MinerUserEncoder):
            return self.user.interest(products)
        return products.squeeze(-1)

    def _scores(self, products: Tensor, appeal: Tensor | None, clicks: Tensor) -> Tensor:
        interest = self._interest(products)
        return self.popularity(interest, appeal, clicks) if self.popularity else interest


def _sampled_dot_products(users: Tensor, vectors: Tensor, shown: Ragged) -> Tensor:
    """Of each user's [n, size] with the vectors that their row of `shown` names: [shown, n]."""
    if not users.is_cpu:
        owners, rows = (torch.from_numpy(a).to(users.device) for a in (shown.rows, shown.values))
        candidates = F.embedding(rows, vectors)
        products = [F.embedding(owners, each).mul_(candidates).sum(1) for each in users.unbind(1)]
        return torch.stack(products, 1)
    # A CPU is bound by its memory, and a sampled product reads each vector where it lies.
    pairs, which = np.unique(shown.rows * len(vectors) + shown.values, return_inverse=True)
    starts = np.searchsorted(pairs, np.arange(len(users) + 1) * len(vectors))
    with warnings.catch_warnings(action="ignore"):  # torch calls its sparse tensors beta.
        wanted = torch.sparse_csr_tensor(
            torch.from_numpy(starts),
            torch.from_numpy(pairs % len(vectors)),
            torch.zeros(len(pairs)),
            (len(users), len(vectors)),
        )
    products = [
        torch.sparse.sampled_addmm(wanted, each.contiguous(), vectors.T, beta=0).values()
        for each in users.unbind(1)
    ]
    return torch.stack(products, 1)[torch.from_numpy(which)]
