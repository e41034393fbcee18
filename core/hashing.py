"""Keys and digests that are the same in every process, and randomness as a function of keys.

Such randomness survives a resume or a new partitioning.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from bigfair.core.ragged import Array, as_array

KEY_BITS = 61  # so that an int64 can hold a key and the kind of an event
# pandas turns whole numbers into floats once one of them is missing, and saves the id 7 as 7.0.
WHOLE_AS_FLOAT = r"(0|-?[1-9][0-9]*)[.,]0+"


def mix(*keys: int | Array) -> Array:
    """64 well-mixed bits for each combination of keys (SplitMix64). Arrays broadcast."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = state + np.asarray(key).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return state


def uniform(*keys: int | Array) -> Array:
    """A number in [0, 1) for each combination of keys."""
    return (mix(*keys) >> np.uint64(11)) / float(1 << 53)


def hash_text(texts: pa.Array | pa.ChunkedArray) -> Array:
    """A 64-bit hash of each string, the same in every process."""
    import pandas as pd  # Here, so that the training step runs without it.

    encoded = as_array(texts).dictionary_encode()
    distinct = encoded.dictionary.to_numpy(zero_copy_only=False)
    hashes: Array = pd.util.hash_array(distinct, categorize=False)[encoded.indices.to_numpy()]
    return hashes


def key_of(text: str) -> int:
    """A number that stands for an id in every process and release. Stored counts go by it."""
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest) >> (64 - KEY_BITS)


def reader_key(user_id: str) -> str:
    """What a service keeps a reader under, and what stays of one who was erased."""
    return hashlib.blake2b(user_id.encode(), digest_size=16, person=b"bigfair reader").hexdigest()


def keys_of(ids: Iterable[str]) -> Array:
    return np.fromiter(map(key_of, ids), np.int64)


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
