"""Whether a backbone can read the script of some titles. An untrained model has nothing else."""

import re
import unicodedata

from tokenizers import Tokenizer

from bigfair.core.console import warn
from bigfair.core.errors import InputError

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_MOST_TITLES = 2_000
_UNKNOWN_TOKENS = ("[UNK]", "<unk>")
_WORD = re.compile(r"[^\s\x00-\x7f]+")
_MOST_UNKNOWN_SHARE = 0.25  # of a title's characters
_MOST_TOKENS_A_COLUMN = 0.7  # A tokenizer spells out a script that it has no words of.


def require_known_script(backbone: str, tokenizer: Tokenizer, titles: list[str]) -> None:
    titles = list(filter(None, titles))
    titles = titles[:: 1 + len(titles) // _MOST_TITLES]
    if not (unread := [title for title in titles if _is_unread(tokenizer, title)]):
        return
    finding = (
        f"{backbone} does not know the script of {len(unread) / len(titles):.0%} of the titles, "
        f"such as {unread[0]!r:.60}, so their likeness would mean nothing.\n"
        f"Give a multilingual --backbone, such as {MULTILINGUAL}."
    )
    if 2 * len(unread) >= len(titles):
        raise InputError(finding)
    warn(finding)


def _is_unread(tokenizer: Tokenizer, title: str) -> bool:
    foreign = " ".join(_WORD.findall(title))
    if 2 * _columns(foreign) <= _columns(title):
        return False
    tokens = tokenizer.encode(foreign, add_special_tokens=False)
    spans = zip(map(tokenizer.id_to_token, tokens.ids), tokens.offsets, strict=True)
    unknown = sum(end - start for token, (start, end) in spans if token in _UNKNOWN_TOKENS)
    is_spelled_out = len(tokens) > _MOST_TOKENS_A_COLUMN * _columns(foreign)
    return is_spelled_out or unknown > _MOST_UNKNOWN_SHARE * len(foreign)


def _columns(text: str) -> int:
    """A Chinese or a Korean character says about as much as two letters, and is as wide."""
    return sum(1 + (unicodedata.east_asian_width(each) == "W") for each in text if each != " ")
