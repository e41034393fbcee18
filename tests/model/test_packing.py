import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bigfair.core.ragged import Ragged
from bigfair.model.titles import pack


def titles_of(lengths):
    return Ragged(np.arange(1, sum(lengths) + 1), np.array(lengths))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=40), st.integers(1, 8))
def test_every_title_lies_whole_at_its_place(lengths, slots):
    titles, news = titles_of(lengths), np.arange(len(lengths))[::-1].copy()
    packed, places = pack(titles, news, slots_per_row=slots, padded_rows=lambda _: 41)
    assert packed.news.shape == (41, slots)
    assert (packed.slots >= 0).sum() == sum(lengths)
    for index, place in zip(news, places.tolist(), strict=True):
        row, slot = divmod(place, packed.news.shape[1])
        own = packed.slots[row] == slot
        assert packed.token_ids[row, own].tolist() == titles.values[titles.rows == index].tolist()
        assert packed.positions[row, own].tolist() == list(range(lengths[index]))
        assert packed.news[row, slot] == index


def test_rows_of_typical_titles_are_nearly_full():
    lengths = np.random.default_rng(0).normal(15.6, 4.5, 900).round().clip(4, 30).astype(int)
    packed, _ = pack(titles_of(lengths), np.arange(900))
    assert (packed.slots >= 0).float().mean() > 0.96
