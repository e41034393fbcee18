"""The few shapes that batches come in, and their way to the device."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bigfair.model.titles import Titles
from bigfair.store import Dataset
from bigfair.train.data.batches import (
    Batcher,
    Shapes,
    TensorBundle,
    fit_shapes,
    map_tensors,
)
from bigfair.train.data.stream import SampleStream
from bigfair.train.settings import TrainSettings
from support import bigfair, real_data


def tensors_of(content):
    tensors = []
    map_tensors(tensors.append, content)
    return tensors


def opened(dataset, batch_size):
    dataset = Dataset.open(dataset)
    titles = Titles.of(dataset.tokens(dataset.manifest.token_tables[0]))
    return titles, SampleStream(dataset, titles.has_article, TrainSettings(batch_size=batch_size))


def shapes_and_padding(dataset, batch_size, ranks, micro_batch_tokens, epoch=0):
    """An epoch's distinct shapes, and its tokens over those of rows that are merely packed."""
    titles, stream = opened(dataset, batch_size)
    shapes = fit_shapes(stream.survey(), titles.tokens.lengths, ranks, micro_batch_tokens)
    seen, padded, packed = set(), 0, 0
    steps = stream.steps_per_epoch
    for samples in stream.batches(epoch * steps, (epoch + 1) * steps):
        batch = Batcher(titles, shapes, has_student=True).batch(samples)
        seen.add(tuple(tensor.shape for tensor in tensors_of(batch)))
        assert len({len(piece.titles) for piece in batch.micro_batches}) == 1
        padded += ranks * sum(len(piece.titles) for piece in batch.micro_batches)
        packed += len(titles.pack(samples.distinct_news())[0])
    return len(seen), padded / packed - 1


def test_an_epoch_comes_in_few_shapes(dataset):
    count, padding = shapes_and_padding(dataset, 32, ranks=1, micro_batch_tokens=2_048)
    assert count <= 8 and 0 < padding < 0.05


@pytest.mark.slow
def test_an_epoch_of_the_real_sample_needs_8_shapes_and_5_percent_more_tokens_at_most(tmp_path):
    sample, dataset = real_data("mind-sample"), tmp_path / "dataset"
    bigfair("etl", "mind", "--train", sample / "train", "--test", sample / "dev", "--out", dataset)
    for ranks, micro_batch_tokens in ((1, 2_048), (1, 16_384), (8, 16_384)):
        for epoch in (0, 1):
            count, padding = shapes_and_padding(dataset, 32, ranks, micro_batch_tokens, epoch)
            print(f"{ranks} ranks, {micro_batch_tokens}, epoch {epoch}: {count}, {padding:.1%}")
            assert count <= 8 and padding <= 0.05


@given(st.integers(1, 5_000), st.integers(1, 8), st.integers(1, 100))
def test_any_batch_fits_and_splits_into_equal_micro_batches(filled, ranks, most_rows):
    unfitted = Shapes(ranks, most_rows, slots_per_row=4, titles=100)
    counts = tuple(map(unfitted.in_equal_micro_batches, (200, 230, 290)))
    shapes = Shapes(ranks, most_rows, 4, 100, fewest_rows=180, row_counts=counts)
    rows, remainder = divmod(shapes.padded_rows(filled), ranks)
    assert remainder == 0 and filled <= rows * ranks < 2 * (filled + ranks)
    assert shapes.micro_batch_rows(rows) <= most_rows
    assert rows % shapes.micro_batch_rows(rows) == 0
    assert shapes.padded_titles(filled) >= filled


def test_a_bundle_moves_every_tensor_from_one_buffer(dataset):
    titles, stream = opened(dataset, 5)
    [samples, *_] = stream.survey()
    shapes = fit_shapes([samples], titles.tokens.lengths, 1, 256)
    batch, cpu = Batcher(titles, shapes, True).batch(samples), torch.device("cpu")
    moved = tensors_of(TensorBundle.of(batch, cpu).to(cpu))
    torch.testing.assert_close(moved, tensors_of(batch), rtol=0, atol=0)
    assert len(np.unique([each.untyped_storage().data_ptr() for each in moved])) == 1
