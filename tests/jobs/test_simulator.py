import numpy as np
import pytest

from bigfair.jobs.simulator.live import GENERAL, HABITS, Progress, Readers
from bigfair.jobs.simulator.world import DAY, World
from live_service import Service
from support import bigfair, refused


def test_logs_have_the_shape_of_mind():
    world = World(users=10_000, articles=8_000, days=7, seed=0)
    [shown] = world.blocks()
    histories = shown.histories.lengths[shown.users]
    assert (histories <= 5).mean() == pytest.approx(0.11, abs=0.015)
    assert histories.mean() == pytest.approx(36.7, abs=2)
    assert shown.candidates.lengths.mean() == pytest.approx(37, abs=2)
    assert shown.clicked.sum() / len(shown.users) == pytest.approx(1.5, abs=0.06)

    clicked = shown.candidates.values[shown.clicked]
    ages = shown.times[shown.candidates.rows[shown.clicked]] - world.published[clicked]
    assert ages.min() > 0
    assert np.median(ages) < DAY
    assert np.sort(np.bincount(clicked))[-400:].sum() > len(clicked) / 2


def test_the_seed_alone_decides_the_logs(tmp_path):
    def logs(name, seed):
        bigfair("simulate", "--out", tmp_path / name, "--users", 50, "--seed", seed)
        return (tmp_path / name / "train" / "behaviors.tsv").read_bytes()

    assert logs("a", 1) == logs("b", 1) != logs("c", 2)
    assert "seed: was 1, now 2" in refused(
        "simulate", "--out", tmp_path / "a", "--users", 50, "--seed", 2
    )


class NewestFirst:
    def __init__(self, readers):
        self.readers, self.clicks, self.attraction = readers, np.zeros(10), np.zeros(10)

    def publish(self, articles):
        pass

    def front_page(self, reader, time, beside):
        return np.flatnonzero(self.readers.world.published <= time)[::-1][:10].tolist()

    def hear(self, reader, time, shown, clicked):
        self.clicks += clicked
        self.attraction += self.readers.attraction(reader, np.array(shown), time)


def test_live_readers_click_by_position_never_twice_and_go_on_from_their_progress():
    readers = Readers(World(users=3_000, articles=600, days=3, seed=0), seed=0)
    readers.play_day(site := NewestFirst(readers))
    resumed = Readers(
        readers.world, 0, Progress.model_validate_json(readers.progress.model_dump_json())
    )
    assert readers.play_day(site) == resumed.play_day(NewestFirst(resumed))
    np.testing.assert_allclose(site.clicks / site.attraction, GENERAL.looks, rtol=0.25)
    assert all(len(set(own)) == len(own) for own in readers.clicks.values())
    assert 0 < len(readers.progress.gone) < len(readers.clicks) / 3


@pytest.mark.slow
def test_live_readers_visit_a_service_that_comes_to_know_them(backbone, tmp_path):
    simulate = [
        "simulate",
        "--out",
        tmp_path / "site",
        "--users",
        40,
        "--format",
        "live",
        "--days",
        2,
    ]
    bigfair(*simulate)
    news = tmp_path / "site/news.parquet"
    bigfair("export", "--news", news, "--backbone", backbone, "--out", tmp_path / "model")
    with Service(tmp_path / "model", "--remember") as service:
        for day in ("2019-11-09", "2019-11-10"):
            assert day in bigfair(*simulate, "--service", service.ready().url).err
        assert "are played" in refused(*simulate, "--service", service.url)
        clicks = Progress.model_validate_json((tmp_path / "site/readers.json").read_text()).clicks
        assert any(clicks.values())
        for reader, own in clicks.items():
            history = service.call("GET", f"/users/U{reader + 1}")["history"]
            assert sorted(history) == sorted(f"N{each + 1}" for each in own)


def test_editors_keep_their_places_and_readers_who_scroll_look_as_often_as_stated():
    habits = HABITS["edited"]
    readers = Readers(World(users=2_000, articles=300, days=1, seed=0), seed=0, habits=habits)
    site = NewestFirst(readers)
    site.front_page = lambda reader, time, beside: [
        each for each in NewestFirst.front_page(site, reader, time, beside) if each not in beside
    ][:5]
    visits = readers.play_day(site)
    assert all(len(set(visit.shown)) == 10 for visit in visits)
    assert len({each for visit in visits for each in visit.shown[::2]}) < 20
    np.testing.assert_allclose(site.clicks / site.attraction, habits.looks, rtol=0.25)
