"""Chosen dot products of two matrices' rows, without copying a row."""

import warnings

import numpy as np
import torch
from torch import Tensor

from bigfair.core.ragged import Ragged


def sampled_dot_products(users: Tensor, vectors: Tensor, shown: Ragged) -> Tensor:
    """Of each user with the vectors that their row of `shown` names, end to end.

    A CPU is bound by its memory, and a sampled product reads each vector where it lies.
    """
    pairs, which = np.unique(shown.rows * len(vectors) + shown.values, return_inverse=True)
    starts = np.searchsorted(pairs, np.arange(len(users) + 1) * len(vectors))
    with warnings.catch_warnings(action="ignore"):  # torch calls its sparse tensors beta.
        wanted = torch.sparse_csr_tensor(
            torch.from_numpy(starts),
            torch.from_numpy(pairs % len(vectors)),
            torch.zeros(len(pairs)),
            (len(users), len(vectors)),
        )
    products: Tensor = torch.sparse.sampled_addmm(wanted, users, vectors.T, beta=0).values()
    return products[torch.from_numpy(which)]
