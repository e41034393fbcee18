"""Chosen dot products of two matrices' rows."""

import warnings

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bigfair.core.ragged import Ragged


def sampled_dot_products(users: Tensor, vectors: Tensor, shown: Ragged) -> Tensor:
    """Of each user's [n, size] with the vectors that their row of `shown` names: [shown, n]."""
    if users.is_cpu:
        return _in_place(users, vectors, shown)
    owners, rows = (torch.from_numpy(a).to(users.device) for a in (shown.rows, shown.values))
    candidates = F.embedding(rows, vectors)
    products = [F.embedding(owners, each).mul_(candidates).sum(1) for each in users.unbind(1)]
    return torch.stack(products, 1)


def _in_place(users: Tensor, vectors: Tensor, shown: Ragged) -> Tensor:
    """A CPU is bound by its memory, and a sampled product reads each vector where it lies."""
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
