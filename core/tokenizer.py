"""A pretrained model's files and its tokenizer: from titles to token ids, without torch."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import AddedToken, Encoding, Tokenizer
from tokenizers.implementations import BertWordPieceTokenizer

from bigfair.core.errors import InputError, utf8_path
from bigfair.core.hashing import digest_of

TITLE_TOKENS = 30  # special tokens included
TOKENS_WITH_ABSTRACT = 64  # of a title and its abstract together
BERT = "google-bert/bert-base-uncased"

_ABSTRACT_CHARACTERS = 1_000  # No more can fit, so no more are tokenized.

# These have a vocab.txt too, but split words in ways of their own.
_UNLIKE_BERTS = ("BertJapanese", "Phobert", "Bertweet", "RoFormer")
_SPECIAL_TOKENS = ("unk_token", "sep_token", "cls_token", "pad_token", "mask_token")

# Two tokenizers can share a vocabulary yet differ in case, accents, spacing or special tokens.
_PROBE = "The Café's 3,000 NAÏVE re-runs: über 中文 news?"


def pretrained_file(model: str, filename: str) -> Path | None:
    """The file's local path, or None if the model has no such file.

    A model is a folder, which needs no network, or a name, perhaps pinned as NAME@REVISION.
    """
    folder = Path(utf8_path(model)).expanduser()
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    name, _, revision = model.partition("@")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"{model}: no such folder. Name a model folder or a Hugging Face model.")
    return _from_hub(name, revision or None, filename)


def _from_hub(model: str, revision: str | None, filename: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, filename, revision=revision)
        if cached is not None:
            # Anything but a path is the cache's note that the model has no such file.
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(model, filename, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        raise InputError(
            f"{model} is gated: its owners must let you in first.\nAccept its terms on its page of "
            "the Hugging Face Hub. Then set HF_TOKEN to a token of that account, or run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{model} has no revision {revision}. Give a branch, a tag or a commit after the @."
        ) from error
    except Exception as error:  # The client raises a dozen unrelated types for "cannot get it".
        # A mirror of the Hub says that a file is absent with a bare 404.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            return None
        raise InputError(
            f"cannot fetch {model} from the Hugging Face Hub ({type(error).__name__}).\n"
            f"Check the name and the network. Without a network, run `hf download {model} "
            "--local-dir FOLDER` elsewhere, copy the folder here and give its path as the name."
        ) from error


def load_tokenizer(model: str, berts: bytes | None = None) -> Tokenizer:
    """The tokenizer of a model's name or folder, with no padding and no truncation.

    UniLMv2 is published without its tokenizer, which is BERT's. `berts` spares fetching that.
    """
    try:
        tokenizer = _read(model, berts)
    except InputError:
        raise
    except Exception as error:  # tokenizers raises plain Exception.
        raise InputError(f"{model}: its tokenizer is damaged ({error}). Copy it again.") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _read(model: str, berts: bytes | None) -> Tokenizer:
    if path := pretrained_file(model, "tokenizer.json"):
        return Tokenizer.from_file(str(path))
    if path := pretrained_file(model, "vocab.txt"):
        return _word_pieces(model, path)
    if "rel_pos_bins" not in _settings(model, "config.json"):
        raise InputError(
            f"{model} has no tokenizer.json or vocab.txt.\n"
            "Add one with transformers: AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        )
    try:
        return Tokenizer.from_buffer(berts) if berts else _read(BERT, None)
    except InputError as error:
        raise InputError(
            f"{model} has no tokenizer, and that of {BERT}, which it uses, cannot be fetched.\n"
            "Put that model's vocab.txt into the folder."
        ) from error


def _word_pieces(model: str, vocabulary: Path) -> Tokenizer:
    """As transformers builds BERT's, which the Spark side cannot import."""
    config = _settings(model, "tokenizer_config.json")
    if (kind := config.get("tokenizer_class") or "").startswith(_UNLIKE_BERTS):
        raise InputError(
            f"{model} needs {kind}, which has no tokenizer.json. Choose another backbone."
        )
    added = config.get("added_tokens_decoder", {})
    if not added:
        config |= _settings(model, "special_tokens_map.json")
        listed = _settings(model, "added_tokens.json")
        added = {number: {"content": text} for text, number in listed.items()}
    special = {name: config[name] for name in _SPECIAL_TOKENS if config.get(name)}
    built = BertWordPieceTokenizer(
        str(vocabulary),
        lowercase=config.get("do_lower_case", True),
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        **{
            name: each if isinstance(each, str) else each["content"]
            for name, each in special.items()
        },
    )
    built.add_tokens([AddedToken(**added[number]) for number in sorted(added, key=int)])
    return Tokenizer.from_str(built.to_str())


def _settings(model: str, filename: str) -> dict[str, Any]:
    path = pretrained_file(model, filename)
    return dict(json.loads(path.read_bytes())) if path else {}


def fingerprint(tokenizer: Tokenizer) -> str:
    """Equal for tokenizers whose token tables are interchangeable."""
    behaviour = [sorted(tokenizer.get_vocab().items()), tokenizer.encode(_PROBE).ids]
    return digest_of(json.dumps(behaviour).encode())


def even_spaces(titles: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """A title as it is tokenized, in the ETL and in an exported model alike."""
    trimmed = pc.utf8_trim_whitespace(titles.fill_null(""))
    return pc.replace_substring_regex(trimmed, r"[\s\pZ]+", " ")


def title_ids(tokenizer: Tokenizer, plain: Encoding) -> list[int]:
    """Cut an encoding that has no special tokens yet to a title's length, and add them."""
    plain.truncate(TITLE_TOKENS - tokenizer.num_special_tokens_to_add(False))
    return list(tokenizer.post_process(plain).ids)


def ids_with_abstracts(
    tokenizer: Tokenizer, titles: Sequence[str], abstracts: Sequence[str]
) -> list[list[int]]:
    """Each title and the start of its abstract as a pair of texts, or the title alone."""
    # A decoder's tokenizer puts no token between a pair, so a line break parts them.
    lines = [f"\n{abstract[:_ABSTRACT_CHARACTERS]}" for abstract in abstracts]
    firsts, seconds = (
        tokenizer.encode_batch_fast(texts, add_special_tokens=False) for texts in (titles, lines)
    )
    ids = []
    for title, abstract, text in zip(firsts, seconds, abstracts, strict=True):
        alone = title_ids(tokenizer, title)
        room = TOKENS_WITH_ABSTRACT - len(title) - tokenizer.num_special_tokens_to_add(True)
        abstract.truncate(room)
        ids.append(list(tokenizer.post_process(title, abstract).ids) if text else alone)
    return ids
