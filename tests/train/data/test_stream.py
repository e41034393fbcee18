from collections import Counter
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigfair.core.errors import InputError
from bigfair.core.hashing import mix
from bigfair.store import Dataset, tables
from bigfair.train.data import stream as stream_module
from bigfair.train.data.petastorm_adapter import SampleGroup, read_row_groups
from bigfair.train.data.samples import draw_samples, student_view
from bigfair.train.data.stream import SampleStream
from bigfair.train.settings import TrainSettings


@pytest.fixture
def stream_of(dataset, monkeypatch):
    monkeypatch.setattr(stream_module, "POOL_GROUPS", 2)
    opened = Dataset.open(dataset)
    return lambda size=50, seed=0: SampleStream(
        opened, np.ones(600, bool), TrainSettings(batch_size=size, seed=seed)
    )


def whole(batches):
    first, *rest = batches
    return sum(rest, first)


def test_each_epoch_holds_every_stored_sample_once_in_a_new_order(stream_of, dataset):
    stream, stored = stream_of(), Dataset.open(dataset).samples().to_table().to_pylist()
    steps = stream.steps_per_epoch
    first, second = whole(stream.batches(0, steps)), whole(stream.batches(steps, 2 * steps))
    assert sorted(first.numbers) == sorted(second.numbers) == list(range(len(stored)))
    assert list(first.numbers) != list(second.numbers)
    for row, number in enumerate(first.numbers):
        click, *non_clicks = first.candidates[row]
        assert click == stored[number]["click"]
        assert set(non_clicks) <= set(stored[number]["non_clicks"])
        assert list(first.history[row, first.seen_by_teacher[row]]) == stored[number]["history"]
    redrawn = (
        first.candidates[first.numbers.argsort()] != second.candidates[second.numbers.argsort()]
    )
    assert redrawn.any(1).mean() > 0.8


@pytest.mark.parametrize("start", [1, 13, 31, 32, 33, 50])
def test_a_stream_resumes_at_any_step(stream_of, start):
    unbroken = list(stream_of().batches(0, 70))[start:]
    for resumed, expected in zip(stream_of().batches(start, 70), unbroken, strict=True):
        np.testing.assert_equal(vars(resumed), vars(expected))


def test_the_seed_and_not_the_batch_size_decides_what_is_drawn(stream_of):
    small, large = whole(stream_of(10).batches(0, 20)), whole(stream_of(100).batches(0, 2))
    np.testing.assert_equal(vars(small), vars(large))
    assert list(whole(stream_of(100, seed=1).batches(0, 2)).numbers) != list(large.numbers)


def drawn(history, non_clicks, has_article, copies, /, **drawing):
    row = {"history": history, "click": 0, "non_clicks": non_clicks}
    table = pa.Table.from_pylist([row] * copies, tables.SAMPLES)
    return draw_samples(
        table, np.arange(copies), mix(np.arange(copies)), has_article, TrainSettings(**drawing)
    )


def test_non_clicks_are_an_even_draw_without_replacement():
    samples = drawn([], [1, 2, 3, 4, 5, 6], np.ones(7, bool), 15_000)
    subsets = Counter(frozenset(row[1:]) for row in samples.candidates)
    assert {len(subset) for subset in subsets} == {4}
    assert len(subsets) == 15
    assert all(880 < count < 1120 for count in subsets.values())


def test_fewer_than_four_non_clicks_are_drawn_with_replacement():
    assert set(drawn([], [1, 2], np.ones(3, bool), 50).candidates[:, 1:].ravel()) == {1, 2}


def test_the_non_clicks_and_the_history_are_as_many_as_asked_for():
    history, non_clicks = [1, 2, 3, 4, 5, 6], list(range(10, 20))
    samples = drawn(history, non_clicks, np.ones(20, bool), 50, non_clicks=7, history_length=4)
    assert {len(set(row[1:])) for row in samples.candidates} == {7}
    assert samples.history[samples.seen_by_teacher].tolist() == [3, 4, 5, 6] * 50
    assert set(samples.seen_by_student.sum(1)) == {2}
    assert set(samples.history[samples.seen_by_student]) == {3, 4, 5, 6}


def test_clicks_on_ids_with_no_article_are_not_fed():
    samples = drawn([1, 2, 3], [1], np.array([True, True, False, True]), 1)
    assert list(samples.history[samples.seen_by_teacher]) == [1, 3]


@given(st.integers(0, 50), st.integers(0, 99))
def test_the_student_loses_the_floor_of_p_times_n_clicks(clicks, percent):
    seen = np.arange(50)[None] < clicks
    kept = student_view(seen, mix(clicks), TrainSettings(drop_ratio=percent / 100))
    assert not (kept & ~seen).any()
    assert kept.sum() == clicks - int(Fraction(percent, 100) * clicks)


def test_every_click_is_equally_likely_to_be_dropped():
    seen = np.tile(np.arange(50) < 10, (10_000, 1))
    shares = student_view(seen, mix(np.arange(10_000)), TrainSettings()).mean(0)[:10]
    assert np.abs(shares - 0.5).max() < 0.02


def test_rows_that_differ_from_the_manifest_are_noticed(dataset):
    opened = Dataset.open(dataset)
    file = opened.sample_files()[0]
    with pytest.raises(InputError, match="missing or damaged"):
        read_row_groups(opened.location, [SampleGroup(file, 0, file.rows + 1)])
    with pytest.raises(InputError, match=r"gone\.parquet is missing"):
        read_row_groups(
            opened.location, [SampleGroup(file.model_copy(update={"path": "gone.parquet"}), 0, 1)]
        )
