"""`export --news`: a model for a site that has no logs yet, if its backbone can read the titles.

It is an ordinary PLM-NR with popularity, whose weights are set by hand.
"""

import json
import math
import re
import unicodedata
from dataclasses import asdict

import torch
from safetensors.numpy import save as save_arrays
from safetensors.torch import save
from tokenizers import Tokenizer

from bigfair.core.console import warn
from bigfair.core.errors import InputError
from bigfair.core.hashing import digest_of
from bigfair.core.options import ColumnMap
from bigfair.core.tokenizer import load_tokenizer
from bigfair.model.backbones import Half
from bigfair.model.backbones.loading import load_backbone
from bigfair.model.network import Architecture, Weights
from bigfair.model.registry import build_network
from bigfair.model.stored import fixed_weights_as_stored
from bigfair.recommend.bulk import read_news
from bigfair.recommend.export import CARDS, EXPORTED, write_model
from bigfair.recommend.model import packed_titles
from bigfair.signals import facts
from bigfair.signals.definitions import MIX_INPUTS
from bigfair.signals.live.tallies import Tallies
from bigfair.store.location import Location, Place
from bigfair.store.manifest import EPOCH
from bigfair.store.model import COUNTER_FILE, MODEL, WEIGHTS_FILE, ModelFolder, ModelRecord
from bigfair.store.run import FROZEN_FILE, TOKENIZER_FILE

# A score is the log of the odds of a click, so the log of the click rate weighs 1 in all.
_CLICK_RATES = {"click rate": 0.5, "click rate, 3h": 0.5}
_LIKENESS = 8  # Of 4, 6, 8 and 12, the best for cold readers on the MIND sample's training days.
_CLICKS_FOR_HALF_TRUST = 3
_TITLES_TO_CENTRE_BY = 256

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_MOST_TITLES = 2_000
_UNKNOWN_TOKENS = ("[UNK]", "<unk>")
_WORD = re.compile(r"[^\s\x00-\x7f]+")
_MOST_UNKNOWN_SHARE = 0.25  # of a title's characters
_MOST_TOKENS_A_COLUMN = 0.7  # A tokenizer spells out a script that it has no words of.


def export_starter(table: Place, column: ColumnMap, backbone: str, out: Location) -> ModelFolder:
    with MODEL.claim(out, [table]) as held:
        news = read_news(table, column).table.select(EXPORTED)
        if not (titles := [each for each in news["title"].to_pylist() if each and each.strip()]):
            raise InputError(
                f"{table} has no article with a title. Check that it is the news table."
            )
        architecture, contents = _network_files(backbone, titles)
        contents[COUNTER_FILE] = save_arrays(Tallies().to_arrays())
        digests = {path: digest_of(content) for path, content in contents.items()}
        articles = digest_of(json.dumps(news.to_pydict(), default=str).encode())
        record = ModelRecord(
            source={
                "checkpoint": 0,
                # A digest of their inputs, since the weights' last bits depend on the machine.
                "weights": digest_of(f"{digests[FROZEN_FILE]} {articles}".encode()),
                "news": articles,
            },
            settings={"model": architecture.model, "backbone": backbone},
            architecture=asdict(architecture),
            maps={},
            popularity_day=EPOCH,  # It reads counts, and has none of its own.
            signals=list(_CLICK_RATES),
            digests=digests,
        )
        card = CARDS.get_template("starter_card.md.jinja").render(
            articles=f"{len(news):,}",
            likeness=_LIKENESS,
            half_trust=_CLICKS_FOR_HALF_TRUST,
            facts=facts,
            delay_minutes=record.popularity_delay_seconds // 60,
            settings=json.dumps(record.settings),
        )
        return write_model(held, record, contents, news, card)


def _network_files(name: str, titles: list[str]) -> tuple[Architecture, dict[str, bytes]]:
    backbone, tokenizer = load_backbone(name, tuned_layers=0), load_tokenizer(name)
    if tokenizer.get_vocab_size() > backbone.shape.vocabulary:
        raise InputError(
            f"{name}: its tokenizer has more tokens than its weights have embeddings.\n"
            "Use the tokenizer that came with these weights."
        )
    require_known_script(name, tokenizer, titles)
    architecture = Architecture(
        model="plm-nr",
        attention_heads=0,
        backbone=backbone.shape,
        projection_size=backbone.shape.size,
        popularity=True,
        popularity_mix="adaptive",
    )
    frozen = backbone.whole()
    return architecture, {
        WEIGHTS_FILE: save(_weights(architecture, frozen, tokenizer, titles)),
        FROZEN_FILE: fixed_weights_as_stored(dict(frozen.fixed())),
        TOKENIZER_FILE: tokenizer.to_str().encode(),
    }


@torch.no_grad()
def _weights(
    architecture: Architecture, frozen: Half, tokenizer: Tokenizer, titles: list[str]
) -> Weights:
    """With zeros, attention is a plain mean, and a reader with no clicks has no interests."""
    sample = titles[:: math.ceil(len(titles) / _TITLES_TO_CENTRE_BY)]
    packed, places = packed_titles(tokenizer, sample, None, None)
    mask = packed.slot_mask.float()
    vectors = (mask @ frozen(packed) / mask.sum(-1, keepdim=True)).flatten(0, 1)[places]
    weights = build_network(architecture, dropout=0.0).state_dict()
    for name, each in weights.items():
        if not name.startswith("news.transformer."):
            each.zero_()
    # All titles share a large common part. Without it, and at a typical length of 1, a dot product
    # is about a cosine, whatever the backbone. The + 1 keeps a single title from becoming 0.
    centre = vectors.sum(0) / (len(vectors) + 1)
    length = (vectors - centre).square().sum(1).mean().sqrt()
    weights["news.projection.weight"] = torch.eye(len(centre)) / length
    weights["news.projection.bias"] = -centre / length
    weights["popularity.direct"] = torch.tensor([_CLICK_RATES.get(n, 0.0) for n in MIX_INPUTS])
    weights["popularity.by_history"][0, 0] = math.log(_LIKENESS)
    weights["popularity.log_k"][0] = math.log(_CLICKS_FOR_HALF_TRUST)
    return weights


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
