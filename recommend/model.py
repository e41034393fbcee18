"""A model in memory: `Encoders` turn texts into vectors, and a `RankingModel` has all that follows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from tokenizers import Tokenizer
from torch import Tensor

from bigfair.core.errors import unreadable
from bigfair.core.options import plain_name
from bigfair.core.ragged import HISTORY_LIMIT, Array, Ragged
from bigfair.core.tokenizer import even_spaces, ids_with_abstracts, title_ids
from bigfair.model.kernels import use_kernels_for
from bigfair.model.network import Histories
from bigfair.model.scorer import EncodedReaders, Scorer
from bigfair.model.stored import (
    File,
    fixed_weights,
    frozen_layers,
    read_weights,
    stored_architecture,
    trained_network,
)
from bigfair.model.titles import PackedTitles, Titles, blocks_of
from bigfair.recommend.arguments import Texts
from bigfair.recommend.ranker.blend import NETWORK_ALONE, Forest, Ranker
from bigfair.recommend.ranker.columns import counted_in
from bigfair.store.model import WEIGHTS_FILE, ModelFolder, vector_column
from bigfair.store.run import FROZEN_FILE, NO_SIGNALS, TOKENIZER_FILE, IdMap, StoredRanker

_MOST_KEPT_PER_NEWS = 32  # Self-attention would keep three times as much as the vectors.
_NEWS_AT_ONCE = 4_096


class RankingModel:
    """The user encoder and the rankers, on the CPU. Without a ranker, the network's scores stand."""

    def __init__(
        self, scorer: Scorer, users: IdMap | None, size: int, stored: StoredRanker | None
    ) -> None:
        self.scorer, self._users, self.size = scorer, users, size
        # The mix's weights for interest and for appeal, by the history's length.
        lengths = torch.arange(HISTORY_LIMIT + 1).clamp(max=scorer.user.history_length)
        mix = scorer.popularity
        self.weights = (mix.weights(lengths) if mix else torch.ones(len(lengths), 2)).numpy()
        self.vocabulary = vocabulary = stored.vocabulary if stored else NO_SIGNALS
        forest = Forest(stored.forest, vocabulary) if stored and stored.forest else None
        self.ranker = Ranker(forest, stored.weights if stored else NETWORK_ALONE)
        self.pool_ranker = None
        if stored and stored.pool_forest:
            self.pool_ranker = Ranker(Forest(stored.pool_forest, vocabulary), stored.pool_weights)
        self.counted = counted_in(vocabulary)
        self.context = {
            name: (plain_name(name), {value: number for number, value in enumerate(values)})
            for name, values in vocabulary.context.items()
        }

    def per_news(self, vectors: Array) -> Array:
        """The user encoder's work on each article, if it is small enough to keep. Else no columns."""
        user = self.scorer.user
        trial = user.per_news(torch.zeros(1, self.size))
        if trial.dim() != 2 or trial.shape[1] > _MOST_KEPT_PER_NEWS:
            return np.zeros((len(vectors), 0), np.float32)
        blocks = torch.from_numpy(vectors).split(_NEWS_AT_ONCE)
        return torch.cat([user.per_news(block) for block in blocks]).numpy()

    def readers(
        self, vectors: Array, per_news: Array, histories: Sequence[Array], user_ids: Texts
    ) -> EncodedReaders:
        """Each history holds rows of `vectors`."""
        lengths, rows = np.array([len(each) for each in histories]), np.concatenate(histories)
        if per_news.size:
            news, worked = torch.from_numpy(vectors), torch.from_numpy(per_news)
        else:
            used, rows = np.unique(rows, return_inverse=True)
            # Even an empty history's padding must point to something.
            news = torch.from_numpy(vectors[used]) if len(used) else torch.zeros(1, self.size)
            worked = self.scorer.user.per_news(news)
        clicks, mask = Ragged(rows, lengths).padded(HISTORY_LIMIT)
        numbers = self._users.numbers(_column(user_ids)) if self._users else 0 * lengths
        chance = np.zeros(len(mask), np.float32)
        padded = Histories(*map(torch.from_numpy, (clicks, mask, numbers, chance)))
        return self.scorer.readers(news, worked, padded)


class Encoders:
    """In fp32. Only titles are worth a GPU, so all else, and every result, is on the CPU."""

    def __init__(self, folder: ModelFolder, device: str = "cpu") -> None:
        record = folder.record
        architecture = stored_architecture(record.architecture)
        fixed = fixed_weights(architecture, folder.file(FROZEN_FILE), device)
        network = trained_network(architecture, read_weights(folder.file(WEIGHTS_FILE)), fixed)
        self._device = torch.device(device)
        self._frozen, self._news = frozen_layers(architecture, fixed), network.news.to(device)
        for encoder in filter(None, (self._frozen, self._news)):
            use_kernels_for(self._device, encoder)
        use_kernels_for(torch.device("cpu"), network.user)
        self.size = network.news.size
        # Equal for two exports that give every article the same vector.
        self.identity = f"{record.source['weights']}{record.digests.get(FROZEN_FILE, '')}"
        self.reads_abstracts = architecture.reads_abstracts
        self._tokenizer = read_tokenizer(folder.file(TOKENIZER_FILE))
        self._categories = IdMap.read(folder.location, record.maps.get("categories"))
        self.scorer = Scorer(network.user, network.popularity)

    def text_read(self, title: str, category: str | None, abstract: str | None) -> bytes:
        """All that an article's vector depends on."""
        used_category = category if self._categories else ""
        read = title, used_category, abstract if self.reads_abstracts else ""
        return "\0".join(each or "" for each in read).encode(errors="replace")

    def news(self, titles: Texts, categories: Texts, abstracts: Texts) -> Tensor:
        """[titles, size]"""
        vectors, known = torch.zeros((len(titles), self.size)), self._categories
        for block in blocks_of(np.arange(len(titles))):
            some = slice(block[0], block[-1] + 1)
            more = abstracts[some] if self.reads_abstracts else None
            numbers = known.numbers(_column(categories[some])) if known else None
            packed, places = packed_titles(self._tokenizer, titles[some], more, numbers)
            packed = packed.to(self._device)
            slots = self._news(packed, self._frozen(packed) if self._frozen else None)
            vectors[some] = slots.flatten(0, 1)[places].cpu()
        return vectors

    def vector_column(self, news: pa.Table) -> pa.Array:
        texts = (news[name].to_pylist() for name in ("title", "category", "abstract"))
        return vector_column(self.news(*texts).numpy())


def packed_titles(
    tokenizer: Tokenizer, titles: Texts, abstracts: Texts | None, categories: Array | None
) -> tuple[PackedTitles, Tensor]:
    """In rows of tokens, and each one's place among the rows' slots."""
    texts = even_spaces(_column(titles)).to_pylist()
    if abstracts is not None:
        lists = ids_with_abstracts(tokenizer, texts, even_spaces(_column(abstracts)).to_pylist())
    else:
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        lists = [title_ids(tokenizer, each) for each in encodings]
    ids = pa.array(lists, pa.list_(pa.int32()))
    tokens = pa.table({"token_ids": ids, "has_article": [True] * len(ids)})
    return Titles.of(tokens, categories).pack(np.arange(len(ids)))


def fastest_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _column(texts: Texts) -> pa.Array:
    return pa.array([text if text is None else str(text) for text in texts], pa.string())


def read_tokenizer(file: File) -> Tokenizer:
    try:
        return Tokenizer.from_buffer(file.read())
    except (FileNotFoundError, ValueError) as error:
        raise unreadable(file, error) from error
