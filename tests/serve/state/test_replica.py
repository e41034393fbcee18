"""Replicas and their log: snapshots, bounds, and a store that fails or loses data."""

import fcntl
import os
import resource
import shutil
import socket
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import redis

from bigfair.core.errors import InputError
from bigfair.events.times import time_of
from bigfair.recommend.arguments import microseconds_now
from bigfair.recommend.model import Encoders
from bigfair.serve.state import LogPosition, StateAway, entries, state_copy
from bigfair.serve.state.entries import Edits, Entry, StoryFields
from bigfair.serve.state.redis_log import KEY
from bigfair.serve.state.replica import Replica, ServedModel
from bigfair.serve.state.state_copy import open_log
from bigfair.serve.worker import first_model
from bigfair.signals.live.events import Event
from bigfair.store.model import ModelFolder
from live_service import Valkey, eventually
from support import bigfair

NOON = time_of("2024-03-01T12:00")


def replica_of(model, store):
    log = open_log(str(store))
    return Replica(log, ServedModel(ModelFolder.open(model), log))


def story_and_click(number):
    article = StoryFields(
        title=f"Pasta {number}", abstract=None, category="x", published=None, is_dated=False
    )
    return Entry(
        received=microseconds_now(),
        events=[Event(f"S{number}", NOON + number * 10**7, True, "U", str(number))],
        edits=Edits(added={f"S{number}": article}),
    )


def answer_of(replica):
    replica.apply_edits()
    asked = {"top": None, "categories": ["x"], "user_id": "U", "time": "2024-03-01T13:00"}
    return {
        e.news_id: pytest.approx(e.score, abs=1e-5)
        for e in replica.model.recommender.recommend(**asked)
    }


def test_snapshots_bound_the_log_and_a_replica_that_slept_catches_up(model, store, monkeypatch):
    monkeypatch.setattr(state_copy, "LEAST_BYTES_BETWEEN_SNAPSHOTS", 0)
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
    assert first_model(
        str(tmp_path / "production"), open_log(str(tmp_path))
    ).folder == ModelFolder.open(model)


def test_an_edit_of_an_exported_article_lasts_and_a_removal_can_be_undone(model, news, tmp_path):
    replica, news_id = replica_of(model, str(tmp_path)), news["news_id"][0]
    same = {"title": news["title"][0], "category": news["category"][0], "abstract": None}
    article = StoryFields(**same, published="2020-01-01T00:00Z", is_dated=True)
    for each in (Edits(removed={news_id: None}), Edits(added={news_id: article})):
        replica.write(Entry(received=0, edits=each))
        replica.apply_edits()
    for each in (replica, replica_of(model, str(tmp_path))):
        [listed] = each.model.recommender.list_news([news_id])
        assert listed.published.year == 2020


def test_a_removal_that_the_store_lost_is_written_again_by_a_replica_that_knew_it(
    model, news, store
):
    one, other, exported = replica_of(model, store), replica_of(model, store), news["news_id"][0]
    old_copy = open_log(store).snapshot()
    one.write(Entry(received=0, edits=Edits(removed={exported: None})))
    one.apply_edits()
    assert exported not in one.model.recommender
    roll_back(store, old_copy)
    other.write(story_and_click(0))
    one.follow()
    one.restore_from_memory()
    other.follow()
    assert answer_of(one).keys() == answer_of(other).keys() == {"S0"}
    assert exported not in other.model.recommender
    assert one.model.recommender.list_news() == other.model.recommender.list_news()


@pytest.mark.parametrize("part", ["snapshot", "entries"])
def test_damage_anywhere_in_the_state_is_named_at_the_start(model, store, part, monkeypatch):
    monkeypatch.setattr(state_copy, "LEAST_BYTES_BETWEEN_SNAPSHOTS", 0)
    writer = replica_of(model, store)
    for number in range(9):
        writer.write(story_and_click(number))
    writer.save_snapshot_if_due()
    writer.write(story_and_click(9))
    whole = writer.log.snapshot()[1] if part == "snapshot" else writer.log.entries_after(9, 1)[0][2]
    if "://" in store:
        field, server = "snapshot" if part == "snapshot" else 10, redis.Redis.from_url(store)
        whole = server.hget(KEY, field)
    for start in range(0, len(whole) - 32, len(whole) // 12):
        damaged = whole[:start] + b"7" * 32 + whole[start + 32 :]
        if "://" in store:
            server.hset(KEY, field, damaged)
        else:
            with closing(sqlite3.connect(store)) as database, database:
                database.execute(f"UPDATE {part} SET content = ? WHERE number >= 9", [damaged])
        with pytest.raises(InputError, match=r"state is damaged.*\nRestore it from a copy"):
            Replica(writer.log, writer.model)


@pytest.mark.parametrize("deleted", ["state.db", "state.db-wal", "state.db*"])
def test_a_state_file_that_is_deleted_is_written_anew_whole(model, tmp_path, deleted):
    one, other = (replica_of(model, tmp_path / "state.db") for _ in range(2))
    one.write(story_and_click(0))
    for file in list(tmp_path.glob(deleted)):
        file.unlink()
    other.write(story_and_click(1))
    one.write(story_and_click(2))
    assert sorted(answer_of(replica_of(model, tmp_path / "state.db"))) == ["S0", "S1", "S2"]


def assert_knows_that_it_cannot_write(replica):
    replica.follow()
    replica.try_writing()
    assert replica.trouble
    with pytest.raises(StateAway):
        replica.write(story_and_click(99))


def assert_recovers(replica, model, store):
    eventually(lambda: (replica.follow(), replica.try_writing(), not replica.trouble)[-1])
    replica.write(story_and_click(1))
    assert sorted(answer_of(replica_of(model, store))) == ["S0", "S1"]


def test_a_disk_that_takes_no_more_is_noticed_with_no_request(model, tmp_path, capsys):
    replica, limits = replica_of(model, tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    replica.write(story_and_click(0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        assert_knows_that_it_cannot_write(replica)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "writes get 503" in capsys.readouterr().err
    assert_recovers(replica, model, tmp_path)


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"), ("REPLICAOF", "REPLICAOF NO ONE")],
)
def test_a_full_or_demoted_server_is_noticed_with_no_request(
    model, valkey, tmp_path, fault, remedy
):
    replica = replica_of(model, valkey.url)
    replica.write(story_and_click(0))
    with Valkey(tmp_path / "dead") as dead:
        pass
    valkey.command(*fault.split(), *(["127.0.0.1", dead.port] if fault == "REPLICAOF" else []))
    assert_knows_that_it_cannot_write(replica)
    valkey.command(*remedy.split())
    assert_recovers(replica, model, valkey.url)


def test_after_a_failover_it_finds_the_new_primary(model, valkey, tmp_path):
    replica = replica_of(model, valkey.url)
    replica.write(story_and_click(0))
    with Valkey(tmp_path / "second") as second:
        second.follow(valkey)
        second.command("REPLICAOF", "NO", "ONE")
        valkey.follow(second)
        assert_recovers(replica, model, second.url)


def test_a_server_that_keeps_losing_its_data_is_not_filled_again_and_again(model, valkey):
    replica = replica_of(model, valkey.url)
    for _ in range(20):
        valkey.command("FLUSHALL")
        replica.follow()
    assert "noeviction" in replica.trouble and not valkey.command("EXISTS", KEY)


def test_the_hundred_millionth_entry_is_read(model, valkey):
    log = replica_of(model, valkey.url).log
    log.refill(LogPosition(10**8 - 1, "stamp"), log.snapshot()[1])
    replica_of(model, valkey.url).write(story_and_click(0))
    assert list(answer_of(replica_of(model, valkey.url))) == ["S0"]


def test_a_cluster_is_refused_at_the_start(tmp_path):
    if not Valkey.PROGRAM:
        pytest.skip("neither valkey-server nor redis-server is installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:  # Its usual one may lie beyond 65,535.
        flags = "--cluster-enabled", "yes", "--cluster-port", str(probe.getsockname()[1])
    with Valkey(tmp_path / "node", *flags) as node, pytest.raises(InputError, match="Cluster"):
        open_log(node.url)


def test_no_worker_writes_while_another_checkpoints(tmp_path):
    """SQLite may lose commits then. Its own lock does not keep the two apart, so ours must."""
    log, held = open_log(str(tmp_path)), []

    def note_the_lock(_):
        folder = os.open(tmp_path, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held.append(False)
        except BlockingIOError:
            held.append(True)
        os.close(folder)

    with log._file.connected() as connection:
        connection.set_trace_callback(note_the_lock)
    log.try_writing(1)
    log.finish()
    assert held == [True] * 4  # BEGIN, the write, COMMIT and the checkpoint


@pytest.mark.parametrize("password", ["123/abc", "123?abc", "abc#123", "[abc"])
def test_a_password_that_breaks_its_url_is_never_quoted(password):
    with pytest.raises(InputError, match="%2F") as refusal:
        open_log(f"redis://:{password}@127.0.0.1:1")
    assert "abc" not in str(refusal.value)


def test_an_added_article_is_encoded_once_for_all_workers_and_restarts(model, store, monkeypatch):
    encoded, encode = [], Encoders.news
    monkeypatch.setattr(Encoders, "news", lambda s, *t: (encoded.extend(t[0]), encode(s, *t))[1])
    writer = replica_of(model, store)
    writer.write(story_and_click(0))
    expected = answer_of(writer)["S0"]
    assert answer_of(replica_of(model, store))["S0"].expected == expected
    assert encoded.count("Pasta 0") == 1
    [stored] = writer.log.vectors(identity := writer.model.recommender.encoders.identity, ["S0"])
    writer.log.save_vectors(identity, {"S0": stored[:-4] + b"\xff" * 4})
    assert answer_of(replica_of(model, store))["S0"].expected == expected
    writer.log.remove_vectors(but_of=["another"])
    assert writer.log.vectors(identity, ["S0"]) == [None]


def test_an_edit_copies_no_vector(recommender, news):
    before = recommender.catalogue.columns.vectors
    recommender.remove_news(news["news_id"][:1])
    recommender.add_news({"new": "Pasta", news["news_id"][1]: "Senator"})
    assert np.shares_memory(before, recommender.catalogue.columns.vectors)
    assert recommender.count_news() == len(recommender.list_news()) == len(news["news_id"])


def test_views_of_an_unknown_id_count_once_a_model_knows_it(model, news, tmp_path):
    def score(unknown):
        writer = replica_of(model, tmp_path / f"{len(unknown)}.db")
        clicks = [Event(news_id, NOON, True)] * 50
        writer.write(Entry(received=microseconds_now(), events=clicks, unknown=unknown))
        before = writer.model.recommender.score([], [news_id], time="2024-03-01T13:00")[0]
        writer.swap(ServedModel(ModelFolder.open(model), writer.log))
        return before, writer.model.recommender.score([], [news_id], time="2024-03-01T13:00")[0]

    news_id = news["news_id"][0]
    (known, _), (waiting, arrived) = score([]), score([news_id])
    assert waiting != known == arrived
