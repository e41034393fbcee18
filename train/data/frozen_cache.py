"""What the frozen layers make of each title, computed once."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from uuid import uuid4

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save, save_file
from torch import Tensor

from bigfair.core.console import Meter, warn
from bigfair.core.errors import BigfairError
from bigfair.core.ragged import Array, Ragged, ranges
from bigfair.model.backbones import Half
from bigfair.model.titles import TITLES_PER_BLOCK, PackedTitles, blocks_of, pack
from bigfair.store.location import local_folder


@dataclass(frozen=True)
class Misses:
    """Titles that the cache has no room for, which go through the frozen layers in the step."""

    titles: PackedTitles
    sources: Tensor  # [their tokens], among the flattened [rows, tokens] of `titles`
    targets: Tensor  # [their tokens], among those that were looked up


@dataclass(frozen=True)
class MicroBatch:
    """The titles that go through the news encoder at a time."""

    titles: PackedTitles
    cached: Tensor | None = None  # [rows, tokens], each token's row of the cache; 0 if it has none
    misses: Misses | None = None


class FrozenCache:
    """The output of the frozen layers, kept for as many of the most used titles as fit.

    A title's states vary in the last bit with its place in a packed row. The cache is therefore
    filled once, in fixed blocks, and never by what a batch happens to hold. That keeps a resumed
    run bit-identical to an unbroken one.
    """

    def __init__(
        self,
        frozen: Half,
        tokens: Ragged,
        uses: Array,
        gigabytes: float,
        folder: str | None = None,
    ) -> None:
        """With a `folder`, a filled cache is kept there for any job that would fill the same."""
        self._frozen, self._tokens = frozen, tokens
        self._device = next(frozen.parameters()).device
        # Its output may be wider than its weights: in fp16, T5 passes its states on in fp32.
        self._like = self._compute(np.zeros(1, np.int64))
        size = frozen.size
        by_use = np.argsort(-uses, kind="stable")[: np.count_nonzero(uses)]
        room = gigabytes * 2**30 / (size * self._like.element_size())
        kept = np.sort(by_use[np.cumsum(tokens.lengths[by_use]) <= room])
        lengths = tokens.lengths[kept]
        self._starts = np.full(len(tokens), -1)
        self._starts[kept] = 1 + np.cumsum(lengths) - lengths  # Row 0 is for filler tokens.
        self._states = self._shared(kept, folder) if folder else self._filled(kept)
        # A layer norm's gradient is not finite in fp16 where all of a token's values are equal.
        self._states[0] = torch.linspace(-1, 1, size)

    def _filled(self, kept: Array) -> Tensor:
        tokens = int(self._tokens.lengths[kept].sum())
        filled = self._like.new_zeros((1 + tokens, self._frozen.size))
        with Meter("Caching frozen layers, title", len(kept)) as meter:
            for number, block in enumerate(blocks_of(kept)):
                states, start = self._compute(block), self._starts[block[0]]
                if not states.isfinite().all():
                    raise BigfairError(
                        f"the frozen layers' output is not finite in {states.dtype}.\n"
                        "Use --precision bf16, or on a GPU that has none --precision fp32."
                    )
                filled[start : start + len(states)] = states
                meter.update(number * TITLES_PER_BLOCK + len(block))
        return filled

    def _shared(self, kept: Array, place: str) -> Tensor:
        folder = local_folder(place, "cache_folder")
        titles, like = self._tokens.take(kept), self._like
        digest = hashlib.sha256(
            f"{self._frozen.description} {like.device.type} {torch.__version__}".encode()
        )
        for content in (save(dict(self._frozen.fixed())), titles.lengths.data, titles.values.data):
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

    def holds(self, news: Array) -> bool:
        return bool((self._starts[news] >= 0).all())

    def look_up(self, titles: PackedTitles) -> MicroBatch:
        """Find each token's row. This runs on the host, so that a step never waits for the device."""
        slots, positions = titles.slots.numpy(), titles.positions.numpy()
        owners = np.take_along_axis(titles.news.numpy(), slots.clip(0), axis=1)
        real = slots >= 0
        cached = real & (self._starts[owners] >= 0)
        rows = torch.from_numpy(np.where(cached, self._starts[owners] + positions, 0))
        missing = real & ~cached
        if not missing.any():
            return MicroBatch(titles, rows)
        news, which = np.unique(owners[missing], return_inverse=True)
        packed, places = pack(self._tokens, news)
        sources = torch.from_numpy(packed.first_cells(places)[which] + positions[missing])
        targets = torch.from_numpy(np.flatnonzero(missing))
        return MicroBatch(titles, rows, Misses(packed, sources, targets))

    @torch.no_grad()
    def states(self, piece: MicroBatch) -> Tensor:
        """[rows, tokens, size], for what `look_up` gave, once that is on the device."""
        assert piece.cached is not None
        states = torch.nn.functional.embedding(piece.cached, self._states)
        if misses := piece.misses:
            computed = self._frozen(misses.titles).flatten(0, 1).index_select(0, misses.sources)
            states.flatten(0, 1).index_copy_(0, misses.targets, computed)
        return states

    @torch.no_grad()
    def _compute(self, news: Array) -> Tensor:
        """The states of these titles' tokens, end to end, as [tokens, size]."""
        packed, places = pack(self._tokens, news)
        states: Tensor = self._frozen(packed.to(self._device))
        return states.flatten(0, 1)[ranges(packed.first_cells(places), self._tokens.lengths[news])]
