"""The built-in encoders. Any news encoder goes with any user encoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bigfair.core.errors import InputError
from bigfair.model.attention import POOLING_UNITS, AdditivePooling, SelfAttention, masked_softmax
from bigfair.model.network import (
    Architecture,
    Histories,
    NewsEncoder,
    UserEncoder,
)
from bigfair.model.titles import PackedTitles

CATEGORY_SIZE = 100
FORGETS_USER = 0.5  # in training, so that LSTUR also learns to do without the id


class LanguageModelEncoder(NewsEncoder):
    """PLM-NR's: a pretrained language model reads the text, and attention pools it."""

    def __init__(self, architecture: Architecture, dropout: float) -> None:
        assert architecture.backbone
        width, heads = architecture.backbone.size, architecture.attention_heads
        super().__init__(architecture.projection_size or width)
        self.transformer = architecture.tuned(dropout)
        self.attention = SelfAttention(width, width, heads) if heads else None
        self.dropout = nn.Dropout(dropout)
        self.pooling = AdditivePooling(width)
        self.projection = nn.Linear(width, self.size) if architecture.projection_size else None
        if self.projection:
            # A rotation keeps the similarities that the backbone has learned.
            nn.init.orthogonal_(self.projection.weight)
            nn.init.zeros_(self.projection.bias)

    def forward(self, titles: PackedTitles, states: Tensor | None) -> Tensor:
        tokens = self.transformer(titles, states)
        if self.attention:
            tokens = self.attention(tokens, titles.attention_mask)
        vectors: Tensor = self.pooling(self.dropout(tokens), titles.slot_mask)
        if self.projection:
            vectors = self.projection(vectors)
        return vectors

    def give_up_projection(self) -> nn.Module:
        projection, self.projection = self.projection, None
        return projection or nn.Identity()


class WordEmbeddings(nn.Module):
    """The small models' first layer. A run fills each of these from GloVe, if it is given."""

    def __init__(self, architecture: Architecture, dropout: float) -> None:
        super().__init__()
        self.table = nn.Parameter(
            0.1 * torch.randn(architecture.words, architecture.embedding_size)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, titles: PackedTitles) -> Tensor:
        """[rows, tokens, embedding size]"""
        words: Tensor = self.dropout(F.embedding(titles.token_ids, self.table))
        return words


class AttentionTitleEncoder(NewsEncoder):
    """NRMS's (Wu et al., 2019): self-attention over an article's words."""

    def __init__(self, architecture: Architecture, dropout: float) -> None:
        super().__init__(architecture.hidden_size)
        if not architecture.attention_heads:
            raise InputError(
                "attention_heads is 0, but NRMS is made of attention. Set it in --config."
            )
        self.words = WordEmbeddings(architecture, dropout)
        self.attention = SelfAttention(
            architecture.embedding_size, self.size, architecture.attention_heads
        )
        self.dropout = nn.Dropout(dropout)
        self.pooling = AdditivePooling(self.size)

    def forward(self, titles: PackedTitles, states: Tensor | None) -> Tensor:
        contexts = self.attention(self.words(titles), titles.attention_mask)
        vectors: Tensor = self.pooling(self.dropout(contexts), titles.slot_mask)
        return vectors


class CnnTitleEncoder(NewsEncoder):
    """LSTUR's (An et al., 2019): word embeddings, a CNN of width 3, and additive pooling."""

    def __init__(self, architecture: Architecture, dropout: float) -> None:
        super().__init__(architecture.hidden_size)
        self.words = WordEmbeddings(architecture, dropout)
        self.filters = nn.Linear(3 * architecture.embedding_size, self.size)
        self.dropout = nn.Dropout(dropout)
        self.pooling = AdditivePooling(self.size)

    def forward(self, titles: PackedTitles, states: Tensor | None) -> Tensor:
        words = self.words(titles)
        # A neighbour in the row that belongs to another title counts as padding.
        joined = (titles.slots[:, 1:] == titles.slots[:, :-1])[..., None]
        before = F.pad(words[:, :-1] * joined, (0, 0, 1, 0))
        after = F.pad(words[:, 1:] * joined, (0, 0, 0, 1))
        contexts = self.filters(torch.cat([before, words, after], -1)).relu()
        vectors: Tensor = self.pooling(self.dropout(contexts), titles.slot_mask)
        return vectors


class TwoViewEncoder(NewsEncoder):
    """NAML's (Wu et al., 2019): attention over two views, the text's CNN and the category."""

    def __init__(self, architecture: Architecture, dropout: float) -> None:
        super().__init__(architecture.hidden_size)
        self.title = CnnTitleEncoder(architecture, dropout)
        embeddings = nn.Embedding(1 + architecture.categories, CATEGORY_SIZE)
        nn.init.normal_(embeddings.weight, std=0.1)
        self.category = nn.Sequential(embeddings, nn.Linear(CATEGORY_SIZE, self.size), nn.ReLU())
        self.pooling = AdditivePooling(self.size)

    def forward(self, titles: PackedTitles, states: Tensor | None) -> Tensor:
        views = torch.stack([self.title(titles, states), self.category(titles.categories)], 2)
        # An article with no known category has its title alone.
        known = titles.categories.flatten() > 0
        mask = torch.stack([torch.ones_like(known), known], 1)[:, None]
        vectors: Tensor = self.pooling(views.flatten(0, 1), mask)
        return vectors.view(*titles.categories.shape, self.size)


def naml_encoder(architecture: Architecture, dropout: float) -> NewsEncoder:
    return (TwoViewEncoder if architecture.categories else CnnTitleEncoder)(architecture, dropout)


class WithCategory(NewsEncoder):
    """Adds a learned vector for the category to the text's, before any last projection."""

    def __init__(self, text: NewsEncoder, categories: int) -> None:
        super().__init__(text.size)
        self.text = text
        self.projection = text.give_up_projection()
        width = getattr(self.projection, "in_features", text.size)
        # Of length 1, so that articles of one category are somewhat alike from the first step.
        self.categories = nn.Parameter(torch.randn(1 + categories, width) * width**-0.5)

    def forward(self, titles: PackedTitles, states: Tensor | None) -> Tensor:
        known = titles.categories[..., None] > 0
        added = F.embedding(titles.categories, self.categories) * known
        vectors: Tensor = self.projection(self.text(titles, states) + added)
        return vectors


class PoolingUserEncoder(UserEncoder):
    """PLM-NR's and NAML's: additive pooling over the history."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.pooling = AdditivePooling(size)

    def per_news(self, vectors: Tensor) -> Tensor:
        return self.pooling.logits(vectors)[:, None]

    def encode(self, vectors: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        logits = F.embedding(histories.clicks, per_news).squeeze(-1)
        weights = masked_softmax(logits, histories.mask).to(vectors.dtype)
        if not self.training:  # It copies no vector, but not every precision has its gradient.
            return F.embedding_bag(
                histories.clicks, vectors, mode="sum", per_sample_weights=weights
            )
        return (weights[:, None, :] @ F.embedding(histories.clicks, vectors)).squeeze(1)


class AttentionUserEncoder(UserEncoder):
    """NRMS's (Wu et al., 2019): self-attention over the clicks, then pooling."""

    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__(size)
        self.attention = SelfAttention(size, size, architecture.heads_for(size))
        self.pooling = AdditivePooling(size)

    def per_news(self, vectors: Tensor) -> Tensor:
        projected: Tensor = self.attention.query_key_value(vectors)
        return projected

    def encode(self, vectors: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        # An empty history attends to its padding, which keeps it finite.
        mask = (histories.mask | ~histories.mask.any(1, keepdim=True))[:, None]
        contexts = self.attention.attend(F.embedding(histories.clicks, per_news), mask[:, None])
        users: Tensor = self.pooling(contexts, mask)
        return users.squeeze(1)


class GruUserEncoder(UserEncoder):
    """A GRU, which in LSTUR (An et al., 2019) starts from an embedding of the user's id.

    Its equations are torch's, written out so that an article is projected only once.
    """

    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__(size)
        self.long_term = nn.Parameter(torch.zeros(1 + architecture.users, size))
        self.inputs = nn.Linear(size, 3 * size)
        recurrent = nn.Linear(size, 3 * size)
        self.recurrent_weight, self.recurrent_bias = recurrent.weight, recurrent.bias

    def per_news(self, vectors: Tensor) -> Tensor:
        projected: Tensor = self.inputs(vectors)
        return projected

    def encode(self, vectors: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        known = histories.users > 0
        if self.training:
            known = known & (histories.chance >= FORGETS_USER)
        start = F.embedding(histories.users, self.long_term) * known[:, None]
        read = self._read_every_place if self.training else self._read_clicks_only
        return read(start, per_news, histories)

    def _read_every_place(self, state: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        """The same calls and shapes whatever the histories hold, as a training step needs."""
        places = F.embedding(histories.clicks.T, per_news).unbind()
        for inputs, clicked in zip(places, histories.mask.T[..., None].unbind(), strict=True):
            state = torch.where(clicked, self._cell(inputs, state), state)
        return state

    def _read_clicks_only(self, start: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        """Half the work or less, but it reads the histories' lengths from the device."""
        # Longest first and with gaps closed up, each turn works on a shrinking prefix.
        lengths, order = histories.mask.sum(1).clamp(min=1).sort(descending=True, stable=True)
        clicks = histories.clicks.gather(1, (~histories.mask).byte().argsort(dim=1, stable=True))
        going = torch.arange(int(lengths[0]), device=lengths.device)[:, None] < lengths
        turns = F.embedding(clicks[order].T[: len(going)][going], per_news)
        state, ended = start[order], []
        for inputs in turns.split(going.sum(1).tolist()):
            ended.append(state[len(inputs) :])
            state = self._cell(inputs, state[: len(inputs)])
        return torch.cat([state, *reversed(ended)])[order.argsort()]

    def _cell(self, inputs: Tensor, state: Tensor) -> Tensor:
        reset, update, new = inputs.chunk(3, -1)
        recalled = F.linear(state, self.recurrent_weight, self.recurrent_bias).chunk(3, -1)
        proposal = (new + (reset + recalled[0]).sigmoid() * recalled[2]).tanh()
        return torch.lerp(proposal, state, (update + recalled[1]).sigmoid())


class FastformerUserEncoder(UserEncoder):
    """Fastformer (Wu et al., 2021): attention in time linear in the history, then pooling.

    It is one block, whose values are its queries, as in the paper. Positions are left out.
    """

    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__(size)
        heads = architecture.heads_for(size)
        self.query_key = nn.Linear(size, 2 * size)
        # They start even, so that each summary starts as a mean.
        self.query_attention = nn.Parameter(torch.zeros(heads, size // heads))
        self.key_attention = nn.Parameter(torch.zeros(heads, size // heads))
        self.output = nn.Linear(size, size)
        self.pooling = AdditivePooling(size)

    def per_news(self, vectors: Tensor) -> Tensor:
        projected: Tensor = self.query_key(vectors)
        return projected

    def encode(self, vectors: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        projected = F.embedding(histories.clicks, per_news)
        queries, keys = projected.unflatten(-1, (2, *self.query_attention.shape)).unbind(2)
        whole_query = _summary(queries, self.query_attention, histories.mask)
        whole_key = _summary(whole_query * keys, self.key_attention, histories.mask)
        contexts = self.output((whole_key * queries).flatten(2)) + queries.flatten(2)
        users: Tensor = self.pooling(contexts, histories.mask[:, None])
        return users.squeeze(1)


def _summary(items: Tensor, attention: Tensor, mask: Tensor) -> Tensor:
    """[users, clicks, heads, width] to each head's weighted mean, as [users, 1, heads, width]."""
    logits = (items * attention).sum(-1).mT * items.shape[-1] ** -0.5
    weights = masked_softmax(logits, mask[:, None]).mT.to(items.dtype)
    return (weights[..., None] * items).sum(1, keepdim=True)


class MinerUserEncoder(UserEncoder):
    """MINER (Li et al., 2022): several interests for each user, which each candidate weighs anew.

    `encode` gives [users, 2K, size]: K interests e, followed by their K keys gelu(We). The paper's
    bias by category and its disagreement loss are left out.
    """

    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__(size)
        self.hidden = nn.Linear(size, POOLING_UNITS, bias=False)
        self.codes = nn.Linear(POOLING_UNITS, architecture.interests, bias=False)
        self.keys = nn.Linear(size, size, bias=False)

    def per_news(self, vectors: Tensor) -> Tensor:
        logits: Tensor = self.codes(self.hidden(vectors).tanh())
        return logits

    def encode(self, vectors: Tensor, per_news: Tensor, histories: Histories) -> Tensor:
        logits = F.embedding(histories.clicks, per_news).mT
        weights = masked_softmax(logits, histories.mask[:, None]).to(vectors.dtype)
        interests = weights @ F.embedding(histories.clicks, vectors)
        return torch.cat([interests, F.gelu(self.keys(interests))], 1)

    def interest(self, products: Tensor) -> Tensor:
        """From a candidate's [..., 2K] dot products with a user's vectors."""
        matches, logits = products.chunk(2, -1)
        return (logits.softmax(-1) * matches).sum(-1)

    def summary(self, users: Tensor) -> Tensor:
        """One vector for each user, for where there is room for no more."""
        interests, _ = users.chunk(2, -2)
        return interests.mean(-2)
