"""What the frozen layers make of each title, computed once."""

import hashlib
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save, save_file
from torch import Tensor

from bigfair.core.console import Meter, warn
from bigfair.core.ragged import Array, Ragged
from bigfair.model.packing import PackedTitles, pack
from bigfair.model.titles import TITLES_PER_BLOCK, blocks_of
from bigfair.model.transformer import Transformer


class FrozenCache:
    """The output of the frozen layers, kept for as many of the most used titles as fit.

    A title's states vary in the last bit with its place in a packed row. The cache is therefore
    filled once, in fixed blocks, and never by what a batch happens to hold. That keeps a resumed
    run bit-identical to an unbroken one.
    """

    def __init__(
        self,
        frozen: Transformer,
        tokens: Ragged,
        uses: Array,
        gigabytes: float,
        folder: str | None = None,
    ) -> None:
        """With a `folder`, a filled cache is kept there for any job that would fill the same."""
        self._frozen, self._tokens = frozen, tokens
        self._like = next(frozen.parameters())
        size = self._like.shape[-1]
        by_use = np.argsort(-uses, kind="stable")[: np.count_nonzero(uses)]
        room = gigabytes * 2**30 / (size * self._like.element_size())
        kept = np.sort(by_use[np.cumsum(tokens.lengths[by_use]) <= room])
        lengths = tokens.lengths[kept]
        self._starts = np.full(len(tokens), -1)
        self._starts[kept] = 1 + np.cumsum(lengths) - lengths  # Row 0 is for filler tokens.
        self._states = self._shared(kept, Path(folder)) if folder else self._filled(kept)

    def _filled(self, kept: Array) -> Tensor:
        tokens = int(self._tokens.lengths[kept].sum())
        filled = self._like.new_zeros((1 + tokens, self._like.shape[-1]))
        with Meter("Caching frozen layers, title", len(kept)) as meter:
            for number, block in enumerate(blocks_of(kept)):
                states, start = self._compute(block), self._starts[block[0]]
                filled[start : start + len(states)] = states
                meter.update(number * TITLES_PER_BLOCK + len(block))
        return filled

    def _shared(self, kept: Array, folder: Path) -> Tensor:
        titles, like = self._tokens.take(kept), self._like
        digest = hashlib.sha256(
            f"{self._frozen.shape} {like.device.type} {torch.__version__}".encode()
        )
        for content in (save(self._frozen.state_dict()), titles.lengths.data, titles.values.data):
            digest.update(content)
        file = folder / f"frozen-1-{digest.hexdigest()[:20]}.safetensors"
        with suppress(OSError, SafetensorError):
            return load_file(file)["states"].to(like.device)
        filled = self._filled(kept)
        partial = file.with_suffix(f".{uuid4().hex}.partial")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            save_file({"states": filled}, partial)
            partial.replace(file)
        except (OSError, SafetensorError) as error:
            warn(f"cannot keep the cache in {folder} ({error}). The next job will fill it again.")
            with suppress(OSError):
                partial.unlink()
        return filled

    def states(self, titles: PackedTitles) -> Tensor:
        """[rows, tokens, size] on the device, for titles that are still on the host."""
        real = titles.slots.numpy() >= 0
        owners = titles.news.gather(1, titles.slots.clamp(min=0)).numpy()
        positions = titles.positions.numpy()
        cached = real & (self._starts[owners] >= 0)
        rows = np.where(cached, self._starts[owners] + positions, 0)
        states = torch.nn.functional.embedding(self._index(rows), self._states)
        if (missing := real & ~cached).any():
            news, which = np.unique(owners[missing], return_inverse=True)
            lengths = self._tokens.lengths[news]
            rows = (np.cumsum(lengths) - lengths)[which] + positions[missing]
            states[self._index(missing)] = self._compute(news)[self._index(rows)]
        return states

    @torch.no_grad()
    def _compute(self, news: Array) -> Tensor:
        """The states of these titles' tokens, end to end, as [tokens, size]."""
        packed, places = pack(self._tokens, news)
        states: Tensor = self._frozen(packed.to(self._like.device))
        tokens_of_titles = packed.slot_mask.flatten(0, 1)[places]
        title, column = tokens_of_titles.nonzero(as_tuple=True)
        return states[(places // packed.news.shape[1])[title], column]

    def _index(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._like.device, non_blocking=True)
