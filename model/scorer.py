"""From news vectors, a history and popularity to scores: for training, scoring and serving alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bigfair.core.ragged import Ragged
from bigfair.model.kernels.dot_products import sampled_dot_products
from bigfair.model.network import Histories, ManyVectorUserEncoder, UserEncoder
from bigfair.model.popularity import PopularityMix


@dataclass(frozen=True)
class Readers:
    """What the user encoder made of some histories."""

    vectors: Tensor  # [readers, vectors, size]; most encoders give each reader one
    newcomer: Tensor  # [size]
    clicks: Tensor  # [readers], how many the encoder saw

    def __getitem__(self, rows: slice) -> "Readers":
        return Readers(self.vectors[rows], self.newcomer, self.clicks[rows])

    def detach(self) -> "Readers":
        return Readers(self.vectors.detach(), self.newcomer.detach(), self.clicks)


@dataclass(frozen=True)
class Scorer:
    """Its ways to score differ only in how the candidates are laid out. All give fp32.

    `appeal` is laid out as the scores are, and is None without popularity.
    """

    user: UserEncoder
    popularity: PopularityMix | None

    def readers(self, vectors: Tensor, per_news: Tensor, histories: Histories) -> Readers:
        users = self.user(vectors, per_news, histories)
        each = users if isinstance(self.user, ManyVectorUserEncoder) else users[:, None]
        return Readers(each, self.user.newcomer, histories.mask.sum(1))

    def user_vectors(self, readers: Readers) -> Tensor:
        """[readers, size]. Unless it sums up several, its dot products are the interest."""
        users = self._trusted(readers)
        if isinstance(self.user, ManyVectorUserEncoder):
            return self.user.summary(users)
        return users.squeeze(1)

    def appeal(self, inputs: Tensor) -> Tensor | None:
        return self.popularity.appeal(inputs) if self.popularity else None

    def share_of_appeal(self, appeal: Tensor, clicks: Tensor) -> Tensor:
        """What it adds to the scores of readers with so many clicks. The rest is their interest."""
        assert self.popularity
        return self.popularity.weights(clicks)[..., 1] * appeal

    def of_samples(self, readers: Readers, candidates: Tensor, appeal: Tensor | None) -> Tensor:
        """[views, samples, 5], from [samples, 5, size]. Each view has a reader for each sample."""
        views = (-1, len(candidates))
        users = self._trusted(readers).float().unflatten(0, views)
        if users.shape[2] == 1:  # No matrix product, which autocast would take in half precision.
            products = (users * candidates.float()).sum(-1, keepdim=True)
        else:
            products = candidates.float() @ users.mT
        return self._scores(products, appeal, readers.clicks.view(*views, 1))

    def of_impressions(
        self, readers: Readers, vectors: Tensor, shown: Ragged, appeal: Tensor | None
    ) -> Tensor:
        """End to end, for the rows of `vectors` that each reader's row of `shown` names."""
        products = sampled_dot_products(self._trusted(readers), vectors, shown)
        owners = torch.from_numpy(shown.rows).to(vectors.device)
        return self._scores(products, appeal, readers.clicks[owners])

    def of_one(self, reader: Readers, candidates: Tensor, appeal: Tensor | None) -> Tensor:
        """[candidates], from [candidates, size]."""
        [user] = self._trusted(reader)
        return self._scores(candidates @ user.T, appeal, reader.clicks)

    def interest_of_several(self, readers: Readers, candidates: Sequence[Tensor]) -> Tensor:
        """End to end, from each reader's [candidates, size]. Popularity is not mixed in yet."""
        pairs = zip(candidates, self._trusted(readers).mT.unbind(), strict=True)
        return self._interest(torch.cat([shown @ user for shown, user in pairs]))

    def _trusted(self, readers: Readers) -> Tensor:
        if not self.popularity:
            return readers.vectors
        clicks = readers.clicks[:, None, None]
        return self.popularity.trusted(readers.vectors, readers.newcomer, clicks)

    def _interest(self, products: Tensor) -> Tensor:
        if isinstance(self.user, ManyVectorUserEncoder):
            return self.user.interest(products)
        return products.squeeze(-1)

    def _scores(self, products: Tensor, appeal: Tensor | None, clicks: Tensor) -> Tensor:
        interest = self._interest(products)
        return self.popularity(interest, appeal, clicks) if self.popularity else interest
