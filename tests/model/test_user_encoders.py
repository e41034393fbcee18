"""Fastformer and MINER against their papers' equations, for one user and in plain loops."""

import math

import torch
from torch.nn import functional as F

from bigfair.model.encoders import FastformerUserEncoder, MinerUserEncoder
from bigfair.model.network import Architecture, Histories
from bigfair.model.scorer import Scorer

SIZE, HEADS = 6, 2


def scores_and_parts(kind):
    """The history is articles 0, 2 and 3, and the candidates are all five."""
    torch.manual_seed(0)
    user = kind(Architecture(model="", attention_heads=HEADS, interests=3), SIZE).requires_grad_(
        False
    )
    for weight in user.parameters():
        weight.normal_(std=0.5)
    vectors, seen = torch.randn(5, SIZE), torch.tensor([[True, False, True, True]])
    histories = Histories(torch.arange(4)[None], seen, torch.zeros(1), torch.zeros(1))
    scorer = Scorer(user, popularity=None)
    reader = scorer.readers(vectors, user.per_news(vectors), histories)
    return scorer.interest_of_several(reader, [vectors]), user, vectors[[0, 2, 3]], vectors


def attended(items, logits):
    weights = [math.exp(logit) for logit in logits]
    return sum(weight / sum(weights) * item for weight, item in zip(weights, items, strict=True))


def test_miner_weighs_its_interests_by_the_candidate():
    scores, user, clicks, candidates = scores_and_parts(MinerUserEncoder)
    interests = [
        attended(clicks, [code @ torch.tanh(user.hidden.weight @ click) for click in clicks])
        for code in user.codes.weight
    ]
    expected = [
        attended([e @ c for e in interests], [c @ F.gelu(user.keys.weight @ e) for e in interests])
        for c in candidates
    ]
    torch.testing.assert_close(scores, torch.stack(expected))


def test_fastformer_sums_up_queries_and_then_keys():
    scores, user, clicks, candidates = scores_and_parts(FastformerUserEncoder)
    all_queries, all_keys = user.query_key(clicks).split(SIZE, 1)
    width, by_head = SIZE // HEADS, []
    for head in range(HEADS):
        queries, keys = (
            each[:, head * width : (head + 1) * width] for each in (all_queries, all_keys)
        )
        query = attended(queries, [user.query_attention[head] @ q / width**0.5 for q in queries])
        mixed = [query * key for key in keys]
        key = attended(mixed, [user.key_attention[head] @ p / width**0.5 for p in mixed])
        by_head.append(key * queries)
    contexts = user.output(torch.cat(by_head, 1)) + all_queries
    expected = attended(
        contexts, [user.pooling.query(user.pooling.hidden(c).tanh()) for c in contexts]
    )
    torch.testing.assert_close(scores, candidates @ expected)
