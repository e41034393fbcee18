"""The small models against torch's own layers, one title or user at a time."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from bigfair.core.ragged import Ragged
from bigfair.model.network import Architecture, Histories
from bigfair.model.registry import build_network
from bigfair.model.titles import pack

TITLES = Ragged(np.arange(2, 14), np.array([1, 4, 7]))
CATEGORIES = np.array([2, 0, 1])
MASK = torch.tensor([[1, 0, 1, 1], [0, 1, 0, 0], [1, 1, 1, 1]]).bool()
CLICKS = torch.tensor([[2, 0, 1, 2], [0, 1, 0, 0], [0, 1, 2, 0]])


def network_of(model, **sizes):
    small = {"words": 14, "embedding_size": 6, "hidden_size": 8, "attention_heads": 2}
    torch.manual_seed(0)
    network = build_network(Architecture(model=model, **small | sizes), dropout=0.0).eval()
    for parameter in network.parameters():
        parameter.data.normal_(std=0.5)
    return network


def pooled(pooling, items):
    return (torch.tanh(pooling.hidden(items)) @ pooling.query.weight[0]).softmax(0) @ items


def attended(attention, items):
    heads = [part.chunk(2, 1) for part in attention.query_key_value(items).chunk(3, 1)]
    return torch.cat([(q @ k.T / 2).softmax(1) @ v for q, k, v in zip(*heads, strict=True)], 1)


def convolved(encoder, ids):
    kernel = encoder.filters.weight.view(8, 3, 6).transpose(1, 2)
    contexts = F.conv1d(encoder.words.table[ids].T, kernel, encoder.filters.bias, padding=1)
    return pooled(encoder.pooling, contexts.relu().T)


def assert_news(network, expected):
    packed, places = pack(TITLES, np.arange(3), categories=CATEGORIES)
    plain = [expected(n, torch.tensor(TITLES.values[TITLES.rows == n])) for n in range(3)]
    torch.testing.assert_close(network.news(packed, None).flatten(0, 1)[places], torch.stack(plain))


def users_of(network, vectors, users=(1, 0, 2), chance=(0.0, 0.0, 0.0)):
    histories = Histories(CLICKS, MASK, torch.tensor(users), torch.tensor(chance))
    return network.user(vectors, network.user.per_news(vectors), histories)


def test_naml_pools_a_cnns_view_with_the_categorys():
    news = (network := network_of("naml", categories=2)).news

    def expected(number, ids):
        views = [convolved(news.title, ids), news.category(torch.tensor(CATEGORIES[number]))]
        return pooled(news.pooling, torch.stack(views if CATEGORIES[number] else views[:1]))

    assert_news(network, expected)
    assert_news(plain := network_of("naml"), lambda _, ids: convolved(plain.news, ids))


def test_nrms_attends_to_words_and_then_to_clicks():
    network, vectors = network_of("nrms"), torch.randn(3, 8)
    news, user = network.news, network.user
    assert_news(
        network,
        lambda _, ids: pooled(news.pooling, attended(news.attention, news.words.table[ids])),
    )
    expected = [
        pooled(user.pooling, attended(user.attention, vectors[c[m]]))
        for c, m in zip(CLICKS, MASK, strict=True)
    ]
    torch.testing.assert_close(users_of(network, vectors), torch.stack(expected))


def test_lstur_is_torchs_gru_started_from_the_user():
    network, vectors, gru = network_of("lstur", users=2), torch.randn(3, 8), torch.nn.GRU(8, 8)
    user = network.user
    gru.weight_ih_l0, gru.bias_ih_l0 = user.inputs.weight, user.inputs.bias
    gru.weight_hh_l0, gru.bias_hh_l0 = user.recurrent_weight, user.recurrent_bias
    starts = [user.long_term[1], torch.zeros(8), user.long_term[2]]
    expected = [
        gru(vectors[c[m]], s[None])[1][0] for c, m, s in zip(CLICKS, MASK, starts, strict=True)
    ]
    torch.testing.assert_close(users_of(network, vectors), torch.stack(expected))

    # In training the first user is forgotten whole, and the last is kept unscaled.
    forgetful = users_of(network.train(), vectors, chance=(0.49, 0.9, 0.5))
    torch.testing.assert_close(forgetful, users_of(network.eval(), vectors, users=(0, 0, 2)))


CNN, POOLING, THREE_MAPS, VECTOR = 901 * 400, 402 * 200, 401 * 1200, 400


@pytest.mark.parametrize(
    ("model", "beside_words"),
    [
        ("naml", CNN + 19 * 100 + 101 * 400 + 3 * POOLING + VECTOR),
        ("lstur", CNN + POOLING + 2 * THREE_MAPS + 2 * VECTOR),
        ("nrms", 301 * 1200 + THREE_MAPS + 2 * POOLING + VECTOR),
    ],
)
def test_parameters_at_the_papers_sizes(model, beside_words):
    sizes = {"embedding_size": 300, "hidden_size": 400, "attention_heads": 20}
    categories = 18 if model == "naml" else 0
    network = build_network(
        Architecture(model=model, words=100, categories=categories, **sizes), 0.2
    )
    assert sum(p.numel() for p in network.parameters()) == 100 * 300 + beside_words
