"""The fast path against the padded oracle."""

import numpy as np
import psutil
import pytest
import torch

from bigfair.core.ragged import Ragged
from bigfair.model.backbones.transformer import TransformerShape
from bigfair.model.kernels import use_kernels_for
from bigfair.model.network import Architecture
from bigfair.model.registry import build_network
from bigfair.model.titles import Titles
from bigfair.train.data.batches import Batcher, fit_shapes
from bigfair.train.data.frozen_cache import FrozenCache
from bigfair.train.data.samples import Samples, student_view
from bigfair.train.distributed.ranks import Ranks
from bigfair.train.memory import MemoryPlan, plan_memory
from bigfair.train.settings import MemorySettings, TrainSettings
from bigfair.train.start import backbone_for, from_backbone
from bigfair.train.step import Step
from padded import PaddedRecommender, padded_titles
from support import bytes_kept_by

ALONE = Ranks(0, 1, torch.device("cpu"))
ROOMY, TIGHT = MemoryPlan(10**6, 10**6), MemoryPlan(128, 256)

# Our name for a weight, and the oracle's.
RENAMES = {
    "news.attention.": "",
    "news.pooling": "title_pooling",
    "user.pooling": "user_pooling",
    "user.newcomer": "newcomer",
    "news.transformer.layers": "backbone.encoder.layer",
    "news.transformer": "backbone",
    "embeddings.words": "embeddings.word_embeddings",
    "embeddings.positions": "embeddings.position_embeddings",
    "embeddings.segment": "embeddings.token_type_embeddings.weight",
    "embeddings.norm": "embeddings.LayerNorm",
    ".output.": ".output.dense.",
    "attention_output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "output_norm": "output.LayerNorm",
    ".inner.": ".intermediate.dense.",
}


def counterpart(name, tensors):
    for ours, theirs in RENAMES.items():
        name = name.replace(ours, theirs)
    if "attention.query_key_value" in name:
        parts = (name.replace("query_key_value", f"self.{p}") for p in ("query", "key", "value"))
        return torch.cat([tensors[part] for part in parts])
    return tensors[name][0] if "token_type" in name else tensors[name]


@pytest.fixture
def case():
    """Titles of every length, and histories that are empty, short, full and repetitive."""
    rng = np.random.default_rng(0)
    lengths = rng.permutation(np.tile(np.arange(2, 31), 2))
    tokens = Ragged(rng.integers(5, 200, lengths.sum()), lengths)
    seen = np.arange(50) < np.array([0, 1, 2, 7, 50, 13])[:, None]
    kept = student_view(seen, np.arange(6), TrainSettings())
    history, candidates = rng.integers(58, size=(6, 50)) * seen, rng.integers(58, size=(6, 5))
    return tokens, Samples(
        np.arange(6),
        history,
        seen,
        kept,
        candidates,
        np.zeros(6, int),
        np.zeros(6),
        rng.normal(size=(6, 5, 3)),
        np.arange(6),
    )


def batch_of(case, memory, has_student=True, cache=None):
    """Fitted to a batch that is a little larger, so that rows and titles are both padded."""
    tokens, samples = case
    shapes = fit_shapes([samples], tokens.lengths + 2, 1, memory.micro_batch_tokens)
    batch = Batcher(Titles(tokens, None), shapes, has_student, cache=cache).batch(samples)
    assert (batch.micro_batches[-1].titles.slots[-1] < 0).all()
    return batch


def our_step(backbone, case, layers, memory, cache_gb, dropout=0.0, has_student=True):
    tokens, _ = case
    settings = TrainSettings(backbone=str(backbone), trainable_layers=layers, attention_heads=4)
    start = from_backbone(settings, backbone_for(settings), Titles(tokens, None))
    network, cache = build_network(start.architecture, dropout), None
    network.load_state_dict(start.weights)
    if frozen := start.architecture.frozen():
        frozen.load_state_dict(start.frozen)
        cache = FrozenCache(frozen, tokens, np.ones(len(tokens), int), cache_gb)
    step = Step(network, settings, ALONE, cache, memory.kept_tokens)
    return step, batch_of(case, memory, has_student, cache)


@pytest.mark.parametrize(
    ("layers", "memory", "cache_gb", "distils"),
    [
        (None, ROOMY, 0, True),
        (None, ROOMY, 0, False),
        (None, TIGHT, 0, True),
        (1, ROOMY, 1, True),
        (1, TIGHT, 5e-5, True),  # room for about half of the titles
        (0, ROOMY, 0, True),
    ],
)
def test_loss_and_every_gradient_equal_the_padded_oracles(
    backbone, case, layers, memory, cache_gb, distils
):
    tokens, samples = case
    step, batch = our_step(backbone, case, layers, memory, cache_gb, has_student=distils)
    oracle = PaddedRecommender(str(backbone), heads=4, dropout=0.0)
    ours = step.network
    theirs = dict(oracle.named_parameters())
    for name, parameter in ours.named_parameters():
        if "transformer" not in name:
            # Large weights, so that attention is far from even and its gradients far from zero.
            parameter.data *= 4
            counterpart(name, theirs).data.copy_(parameter)

    losses = step(batch, 1)
    expected = torch.stack(oracle(*padded_titles(tokens, 0), samples, distils)) / len(samples)
    losses.sum().backward()
    expected.sum().backward()

    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-5)
    assert (losses[1] > 1e-3) == distils
    gradients = {name: parameter.grad for name, parameter in theirs.items()}
    for name, parameter in ours.named_parameters():
        wanted = counterpart(name, gradients)
        assert wanted.abs().max() > 0, name
        assert (parameter.grad - wanted).abs().max() <= 1e-3 * wanted.abs().max(), name


def test_activations_beyond_the_budget_are_not_kept(backbone, case):
    def kept_bytes(memory):
        sizes = []
        step, batch = our_step(backbone, case, None, memory, 0)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            step(batch, 1)
        return sum(sizes)

    assert kept_bytes(MemoryPlan(128, 0)) < kept_bytes(ROOMY) / 3


@pytest.mark.parametrize("layers", [1, 3])
def test_the_plan_knows_what_a_token_keeps(case, layers):
    shape = TransformerShape(
        vocabulary=200, positions=32, size=256, heads=4, inner_size=1_024, layers=layers,
        activation="gelu", epsilon=1e-12,
    )  # fmt: skip
    model = Architecture(model="plm-nr", attention_heads=4, backbone=shape, trainable_layers=layers)
    encoder = build_network(model, dropout=0.2).news
    use_kernels_for(ALONE.device, encoder)
    titles = batch_of(case, ROOMY).micro_batches[0].titles
    settings = MemorySettings(activation_gb=bytes_kept_by(encoder, titles) / 2**30)
    plan = plan_memory(model, ALONE.device, torch.float32, settings)
    assert 0.9 < plan.kept_tokens / titles.token_ids.numel() <= 1


def test_a_cpu_keeps_activations_within_a_quarter_of_its_memory():
    model = Architecture(model="nrms", attention_heads=4, embedding_size=8, hidden_size=8)
    quarter = psutil.virtual_memory().total / 4 / 2**30
    asked, allowed = (
        plan_memory(model, ALONE.device, torch.float32, MemorySettings(activation_gb=gigabytes))
        for gigabytes in (10**6, quarter)
    )
    assert asked == allowed


def test_dropout_depends_on_the_step_alone(backbone, case):
    step, batch = our_step(backbone, case, None, ROOMY, 0, 0.3)
    first, second, first_again = (step(batch, number).tolist() for number in (1, 2, 1))
    assert first == first_again != second
