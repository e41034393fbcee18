"""From titles to token ids, without torch, and telling whether two tokenizers give the same."""

import hashlib
import json

import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Encoding, Tokenizer
from tokenizers.implementations import BertWordPieceTokenizer

from bigfair.core.errors import InputError
from bigfair.core.pretrained import pretrained_file

TITLE_TOKENS = 30  # special tokens included

# Two tokenizers can share a vocabulary yet differ in case, accents, spacing or special tokens.
_PROBE = "The Café's 3,000 NAÏVE re-runs: über 中文 news?"


def load_tokenizer(model: str) -> Tokenizer:
    """The tokenizer of a model's name or folder, with no padding and no truncation."""
    try:
        tokenizer = _read(model)
    except InputError:
        raise
    except Exception as error:  # tokenizers raises plain Exception.
        raise InputError(f"{model}: its tokenizer is damaged ({error}). Copy it again.") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _read(model: str) -> Tokenizer:
    if path := pretrained_file(model, "tokenizer.json"):
        return Tokenizer.from_file(str(path))
    if path := pretrained_file(model, "vocab.txt"):
        config = pretrained_file(model, "tokenizer_config.json")
        lowercase = json.loads(config.read_bytes()).get("do_lower_case", True) if config else True
        return Tokenizer.from_str(BertWordPieceTokenizer(str(path), lowercase=lowercase).to_str())
    if (config := pretrained_file(model, "config.json")) and b"rel_pos_bins" in config.read_bytes():
        return _read("google-bert/bert-base-uncased")  # UniLMv2 is published without its tokenizer.
    raise InputError(
        f"{model} has no tokenizer.json or vocab.txt.\n"
        "Add one with transformers: AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
    )


def fingerprint(tokenizer: Tokenizer) -> str:
    """Equal for tokenizers whose token tables are interchangeable."""
    behaviour = [sorted(tokenizer.get_vocab().items()), tokenizer.encode(_PROBE).ids]
    return hashlib.sha256(json.dumps(behaviour).encode()).hexdigest()[:16]


def even_spaces(titles: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """A title as it is tokenized, in the ETL and in an exported model alike."""
    trimmed = pc.utf8_trim_whitespace(titles.fill_null(""))
    return pc.replace_substring_regex(trimmed, r"[\s\pZ]+", " ")


def title_ids(tokenizer: Tokenizer, plain: Encoding) -> list[int]:
    """Cut an encoding that has no special tokens yet to a title's length, and add them."""
    plain.truncate(TITLE_TOKENS - tokenizer.num_special_tokens_to_add(False))
    return list(tokenizer.post_process(plain).ids)
