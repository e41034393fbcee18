"""Replicas and their log: snapshots, bounds, and a store that loses data."""

import shutil
import sqlite3
from contextlib import closing

import pytest
import redis

from bigfair.serve.http.app import open_log
from bigfair.serve.ranking.arguments import microseconds_now, microseconds_of
from bigfair.serve.state import entries
from bigfair.serve.state import replica as replica_module
from bigfair.serve.state.entries import AddedArticle, Edits, Entry
from bigfair.serve.state.log import StateAway
from bigfair.serve.state.redis_log import KEY
from bigfair.serve.state.replica import Replica
from bigfair.serve.state.served import ServedModel
from bigfair.serve.state.watcher import first_model
from bigfair.signals.live.observations import Event
from bigfair.store.model import ModelFolder
from live_service import Valkey
from support import bigfair

NOON = microseconds_of("2024-03-01T12:00")


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "state.db")
    elif not Valkey.PROGRAM:
        pytest.skip("neither valkey-server nor redis-server is installed")
    else:
        with Valkey(tmp_path / "valkey") as valkey:
            yield valkey.url


def replica_of(model, store):
    return Replica(open_log(store), ServedModel(ModelFolder.open(model)))


def story_and_click(number):
    article = AddedArticle(
        title=f"Pasta {number}", abstract=None, category="x", published=None, is_dated=False
    )
    return Entry(
        received=microseconds_now(),
        events=[Event(f"S{number}", NOON + number * 10**7, True, "U", str(number))],
        edits=Edits(added={f"S{number}": article}),
    )


def answer_of(replica):
    asked = {"top": None, "categories": ["x"], "user_id": "U", "time": "2024-03-01T13:00"}
    return {
        e.news_id: pytest.approx(e.score, abs=1e-5)
        for e in replica.model.recommender.recommend(**asked)
    }


def test_snapshots_bound_the_log_and_a_replica_that_slept_catches_up(model, store, monkeypatch):
    monkeypatch.setattr(replica_module, "LEAST_BYTES_BETWEEN_SNAPSHOTS", 0)
    monkeypatch.setattr(entries, "MOST_ADDED", 8)
    writer, sleeper, log = replica_of(model, store), replica_of(model, store), open_log(store)
    for number in range(100):
        assert writer.write(story_and_click(number)).taken == 1
        writer.save_snapshot_if_due()
    kept = [bool(log.entries_after(number, 1)) for number in range(100)]
    assert 0 < sum(kept) < 70 and kept[-1]
    sleeper.follow()
    expected = {news_id: score.expected for news_id, score in answer_of(writer).items()}
    assert sorted(expected) == [f"S{number}" for number in range(92, 100)]
    assert answer_of(sleeper) == answer_of(replica_of(model, store)) == expected
    assert sleeper.write(story_and_click(3)).left_out["repeated"] == 1


def roll_back(store, to):
    """As a server does that comes back with an old copy of its data, or with none."""
    if "://" in store:
        with redis.Redis.from_url(store) as server:
            server.delete(KEY)
    else:
        with closing(sqlite3.connect(store)) as database, database:
            database.execute("DELETE FROM head")
    if to:
        open_log(store).refill(*to)


def test_after_a_loss_the_replica_that_has_the_most_refills_the_store(model, store):
    ahead, behind = replica_of(model, store), replica_of(model, store)
    old_copy = open_log(store).snapshot()
    behind.write(story_and_click(0))
    ahead.write(story_and_click(1))
    for copy in (None, old_copy, old_copy):
        roll_back(store, copy)
        newcomer = replica_of(model, store)
        for replica in (behind, ahead, behind, newcomer):
            replica.follow()
        assert sorted(answer_of(behind)) == sorted(answer_of(newcomer)) == ["S0", "S1"]


def test_replicas_agree_after_a_loss_that_a_write_came_upon(model, store):
    one, other = replica_of(model, store), replica_of(model, store)
    old_copy = open_log(store).snapshot()
    one.write(story_and_click(0))
    roll_back(store, old_copy)
    with pytest.raises(StateAway):
        one.write(story_and_click(1))
    assert list(answer_of(replica_of(model, store))) == ["S0"]
    roll_back(store, old_copy)
    other.write(story_and_click(2))  # It never heard of the first, whose number this one takes.
    one.follow()
    assert list(answer_of(one)) == list(answer_of(other)) == ["S2"]


def test_a_start_falls_back_to_the_model_before_a_damaged_one(model, tmp_path):
    newer = shutil.copytree(model, tmp_path / "newer")
    for each in (model, newer):
        bigfair("promote", each, "--to", tmp_path / "production")
    (newer / "model.json").unlink()
    assert first_model(str(tmp_path / "production")).folder == ModelFolder.open(model)


def test_an_edit_of_an_exported_article_lasts_and_a_removal_can_be_undone(model, news, tmp_path):
    replica, news_id = replica_of(model, str(tmp_path)), news["news_id"][0]
    same = {"title": news["title"][0], "category": news["category"][0], "abstract": None}
    article = AddedArticle(**same, published="2020-01-01T00:00Z", is_dated=True)
    for edits in (Edits(removed={news_id: None}), Edits(added={news_id: article})):
        replica.write(Entry(received=0, edits=edits))
    for each in (replica, replica_of(model, str(tmp_path))):
        [listed] = each.model.recommender.list_news([news_id])
        assert listed.published.year == 2020
