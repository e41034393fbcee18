"""Word vectors from a user's GloVe file."""

from collections.abc import Mapping

import numpy as np

from bigfair.core.errors import InputError
from bigfair.core.ragged import Array
from bigfair.inputs.archives import zipped_lines
from bigfair.inputs.files import list_files


def read_glove(path: str, vocabulary: Mapping[str, int], size: int) -> dict[int, Array]:
    """The vectors of those words that the file has. It is text: plain, gzipped or zipped."""
    file, *others = list_files(path)
    if others:
        raise InputError(f"{path} holds several files. Give --glove one of them.")
    lines = zipped_lines(file, f"{size}d") if file.suffix == ".zip" else file.lines()
    exact: dict[int, Array] = {}
    other_case: dict[int, Array] = {}
    for number, line in enumerate(lines, 1):
        word, *rest = line.split(None, 1) or [""]
        if (index := vocabulary.get(word.lower())) is None and number > 2:
            continue
        values = "".join(rest).split()
        # word2vec's files begin with two counts, and a few of GloVe's words hold a space.
        if not word or (number == 1 and len(values) == 1) or (number > 2 and len(values) > size):
            continue
        vector = _vector(values, size, f"{file.name}, line {number}")
        if index is not None:
            (exact if word in vocabulary else other_case).setdefault(index, vector)
    if not exact and not other_case:
        raise InputError(
            f"{file.name} has none of the titles' words. Use vectors for their language."
        )
    return other_case | exact


def _vector(values: list[str], size: int, place: str) -> Array:
    if len(values) != size:
        raise InputError(
            f"{place}: {len(values)} numbers follow the word, but embedding_size is {size}.\n"
            "Set embedding_size in --config to the file's, or check that the file is whole."
        )
    try:
        return np.asarray_chkfinite(values, np.float32)
    except ValueError as error:
        raise InputError(f"{place}: not a word and its numbers ({error}).") from error
