"""Samples as the model takes them. This work is done off the training thread."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bigfair.core.ragged import Array
from bigfair.model.network import Histories
from bigfair.model.packing import PackedTitles
from bigfair.model.titles import Titles
from bigfair.train.data.samples import Samples


@dataclass(frozen=True)
class Batch:
    """One step's global batch. Histories and candidates refer to its distinct titles."""

    titles: Tensor  # [titles], where each lies among those of the window
    histories: Histories  # the teacher's, then the student's if there is one
    candidates: Tensor  # [samples, 5]
    signals: Tensor  # [samples, 5, 3]
    cold: Tensor  # [samples]

    @classmethod
    def of(cls, samples: Samples, news_of_window: Array, has_student: bool) -> "Batch":
        news = np.unique(samples.news())
        masks = [samples.seen_by_teacher, samples.seen_by_student][: 1 + has_student]

        def for_each_view(values: Array) -> Tensor:
            return torch.from_numpy(np.concatenate([values] * len(masks)))

        return cls(
            titles=torch.from_numpy(np.searchsorted(news_of_window, news)),
            histories=Histories(
                clicks=for_each_view(np.searchsorted(news, samples.history)),
                mask=torch.from_numpy(np.concatenate(masks)),
                users=for_each_view(samples.users),
                chance=for_each_view(samples.chance),
            ),
            candidates=torch.from_numpy(np.searchsorted(news, samples.candidates)),
            signals=torch.from_numpy(samples.signals),
            cold=torch.from_numpy(samples.cold),
        )

    def to(self, device: torch.device) -> "Batch":
        moved = (
            each.to(device, non_blocking=True)
            for each in (self.candidates, self.signals, self.cold)
        )
        return Batch(self.titles, self.histories.to(device), *moved)

    def __len__(self) -> int:
        return len(self.candidates)


@dataclass(frozen=True)
class Window:
    """The batches that share one pass of the news encoder. On the exact path there is one."""

    titles: PackedTitles
    places: Tensor  # [titles], where each lies among the packed slots
    batches: list[Batch]

    @classmethod
    def of(
        cls, batches: Sequence[Samples], titles: Titles, has_student: bool, ranks: int
    ) -> "Window":
        news = np.unique(np.concatenate([samples.news() for samples in batches]))
        packed, places = titles.pack(news, row_multiple=ranks)
        return cls(packed, places, [Batch.of(each, news, has_student) for each in batches])

    def share(self, rank: int, ranks: int) -> PackedTitles:
        """A rank's titles. Rows are full, so equally many rows are equally many tokens."""
        rows = len(self.titles) // ranks
        return self.titles[rank * rows : (rank + 1) * rows]
