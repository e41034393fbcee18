"""`serve --remember` and `--log`, and erasing a reader from the state."""

import random
import shutil
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair import api
from bigfair.recommend.arguments import as_events
from bigfair.serve.events import ServedList, position_of, read_request_id, request_id
from bigfair.serve.state import histories, log_writer
from bigfair.serve.state.entries import Entry, Placement
from bigfair.serve.state.histories import HistoryStore
from bigfair.serve.state.log_writer import LogWriter
from bigfair.serve.state.replica import Replica, ServedModel
from bigfair.serve.state.state_copy import open_log
from bigfair.signals.live.events import Event
from bigfair.store import Dataset
from bigfair.store.forgotten import Forgotten
from bigfair.store.location import Location
from bigfair.store.model import ModelFolder
from bigfair.store.run import Run
from bigfair.store.service import ServiceLog
from live_service import Service, eventually
from local_service import LocalService
from support import bigfair, impressions_of, refused

NOON = 1_709_294_400 * 10**6


def logged(folder, table="events"):
    files = sorted((folder / table).rglob("*.parquet"))
    return [row for file in files for row in pq.ParquetFile(file).read().to_pylist()]


def listed(answer):
    return [(each["news_id"], each["score"]) for each in answer["recommendations"]]


def test_it_remembers_logs_and_forgets_on_two_replicas_and_through_a_kill(model, tmp_path):
    flags, reader = ["--state", tmp_path, "--remember", "--log", tmp_path / "log"], "réader/7"
    with Service(model, *flags) as one:
        other = LocalService(model, tmp_path, remember=True)  # It dies before it writes the log.
        asked = {"user_id": reader, "context": {"device": "phone"}, "top": 3}
        first = one.ready().call("POST", "/recommend", asked)
        assert first["model"] == one.model() and first["arm"] is None
        ids = [news_id for news_id, _ in listed(first)]
        shared = {"user_id": reader, "impression_id": first["request_id"], "time": time.time()}
        views = [shared | {"news_id": each, "clicked": False} for each in ids]
        other.call("PUT", "/news", {"news": [{"news_id": "brief", "title": "Pasta"}]})
        other.call("DELETE", "/news/brief")
        click = {"user_id": reader, "news_id": ids[1], "time": time.time(), "clicked": True}
        for _ in range(2):
            other.call("POST", "/events", {"events": [*views, click]})

        asked["time"] = time.time() + 1
        remembered, given, empty = (
            one.call("POST", "/recommend", asked | more)
            for more in ({}, {"history": ids[1:2]}, {"history": []})
        )
        assert listed(remembered) == listed(given) != listed(empty)
        assert one.call("GET", "/users/r%C3%A9ader/7") == {"history": ids[1:2]}
        rows = eventually(lambda: logged(tmp_path / "log"))
        columns = ("news_id", "position", "model", "history_length", "device", "click_alone")
        assert [tuple(row[name] for name in columns) for row in rows] == [
            *(
                (each, place, first["model"], 0, "phone", False)
                for place, each in enumerate(ids, 1)
            ),
            (ids[1], None, None, None, None, True),
        ]
        assert {"brief", *ids} <= {row["news_id"] for row in logged(tmp_path / "log", "news")}

        one.call("PUT", "/users/kept", {"history": ids})
        click["time"] = time.time() + 0.5
        one.call(
            "POST",
            "/events",
            {"events": [click | {"news_id": ids[0]}, click | {"user_id": "kept"}]},
        )
        assert reader.encode() in b"".join(f.read_bytes() for f in tmp_path.glob("state.db*"))
        assert one.call("DELETE", "/users/r%C3%A9ader/7") == {"removed": 1}
        stored = b"".join(file.read_bytes() for file in tmp_path.glob("state.db*"))
        assert reader.encode() not in stored
        assert one.call("GET", "/users/r%C3%A9ader/7") == {"history": []}
        assert one.call("GET", "/users/kept") == {"history": [*ids, ids[1]]}
        later = {"time": time.time() + 1}
        answers = (one.call("POST", "/recommend", later | {"user_id": u}) for u in (reader, "new"))
        assert listed(next(answers)) == listed(next(answers))
        one.process.terminate()
        assert one.process.wait(60) == 0
    assert [row["user_id"] for row in logged(tmp_path / "log")].count("kept") == 1


@pytest.mark.slow
def test_without_the_flag_or_the_store_a_reader_is_a_newcomer(model, news, valkey):
    click = {"user_id": "V", "news_id": news["news_id"][0], "time": NOON, "clicked": True}
    with (
        Service(model, "--state", valkey.url) as plain,
        Service(model, "--state", valkey.url, "--remember") as keen,
    ):
        plain.ready().call("POST", "/events", {"events": [click]})
        assert plain.exchange("PUT", "/users/U", {"history": []})[0] == 409
        assert not valkey.command("KEYS", "bigfair:reader:*")
        # Its own write makes it count the click now, and not between two of the lists below.
        keen.ready().call("POST", "/events", {"events": [click]})
        keen.call("PUT", "/users/U", {"history": news["news_id"][:9]})
        asked = {"time": time.time()}
        newcomer = listed(keen.call("POST", "/recommend", asked))
        assert listed(keen.call("POST", "/recommend", asked | {"user_id": "U"})) != newcomer
        valkey.kill()
        assert listed(keen.call("POST", "/recommend", asked | {"user_id": "U"})) == newcomer
        assert "bigfair_histories_missed_total 1.0" in keen.call("GET", "/metrics")


def test_a_history_is_the_latest_clicks_however_they_arrive(store):
    chance, kept = random.Random(0), HistoryStore(open_log(store))
    clicks = [Event(f"N{n % 7}", NOON + n // 2, True, "U", f"I{n}") for n in range(80)]
    for first in range(0, 80, 10):
        some = chance.sample(clicks[first : first + 10], 10)
        kept.add([*some, *some[:3], *clicks[:2], Event("viewed", NOON, False, "U")])
    in_order = [each.news_id for each in sorted(clicks, key=lambda e: (e.microseconds, e.news_id))]
    assert kept.of("U").before(None) == (in_order[-50:], 80)
    assert kept.of("U").before(NOON + 39) == (in_order[30:78], 78)


def test_an_idle_history_expires(store, tmp_path):
    log = open_log(store)
    log.change_readers(["U"], lambda _: [b"kept"], seconds=1)
    eventually(lambda: log.reader("U") is None)
    log.tidy()
    log.finish()
    assert not any(b"kept" in file.read_bytes() for file in tmp_path.glob("state.db*"))


def test_a_datasets_histories_are_loaded_once_under_later_clicks(dataset, tmp_path):
    kept, latest = HistoryStore(open_log(str(tmp_path))), {}
    opened = Dataset.open(dataset)
    shown = [
        each
        for split in ("train", "valid", "test")
        for each in impressions_of(opened, split).values()
    ]
    for each in sorted(shown, key=lambda impression: impression["time"]):
        clicks = [n for n, label in zip(each["candidates"], each["labels"], strict=True) if label]
        latest[each["user_id"]] = each["history"] + clicks
    known = next(iter(latest))
    kept.add([Event("since", NOON, True, known)])
    latest[known].append("since")
    for _ in range(2):
        assert f"{len(latest):,} readers" in bigfair("remember", dataset, "--state", tmp_path).out
        assert all(kept.of(user).before(None)[0] == ids[-50:] for user, ids in latest.items())


def test_a_request_id_tells_what_was_served_and_no_other_id_does():
    served, ids = (
        ServedList("model", None, 7, "N\n1", {"device": "ü"}),
        [f"N{n}" for n in range(120)],
    )
    read, positions = read_request_id(text := request_id(served, ids, b"secret"), b"secret")
    assert read == served and text != request_id(served, ids, b"secret")
    assert [position_of(each, positions) for each in ids] == [*range(1, 101), *[None] * 20]
    others = [
        "7",
        "r1.",
        "r1.é",
        text[:-4],
        text[:9] + "A" + text[9:],
        request_id(served, ids, b""),
    ]
    assert not any(read_request_id(each, b"secret") for each in others)


def test_a_position_outlasts_the_states_log_and_an_entry_without_one_is_still_read():
    entry = Entry(received=NOON, events=[Event("N1", NOON, True, position=3)])
    assert Entry.from_bytes(entry.to_bytes()).events[0].position == 3
    older = b'{"format_version":2,"received":0,"events":[["N1",0,true,null,null]]}'
    assert Entry.from_bytes(older).events[0].position is None


def test_the_library_takes_a_position_that_is_a_whole_number_and_ignores_any_other():
    view = {"news_id": "N1", "time": "2024-03-01", "clicked": False}
    given = [1, 2.0, "3", np.int64(4), 0, -1, 1.5, "top", True, None, float("nan"), 10**30]
    read = [each.position for each in as_events([view | {"position": p} for p in given], str)]
    assert read == [1, 2, 3, 4, *[None] * 8]


@pytest.fixture
def writers(model, store, tmp_path):
    def writer():
        log = open_log(store)
        replica = Replica(log, ServedModel(ModelFolder.open(model), log))
        folder = ServiceLog(Location.of(tmp_path / "log"))
        return replica, LogWriter(folder, replica, None, lambda: [replica.model])

    return writer


def tell(replica, *users):
    events = [Event("N1", NOON, False, user, "I") for user in users]
    replica.write(Entry(received=NOON, events=events, placements=[Placement()] * len(events)))


def test_a_log_that_fails_shows_it_and_later_gets_each_event_once(writers, tmp_path, monkeypatch):
    monkeypatch.setattr(log_writer, "MOST_BYTES_WAITING", 2_000)
    replica, writer = writers()
    (tmp_path / "log/events").write_text("in the way")
    tell(replica, "A")
    writer.write()
    assert writer.is_behind and not writer.is_full
    for number in range(9):
        tell(replica, f"U{number}", "A")
    assert writer.is_full
    replica.erase_readers(["U3"])  # which also puts all that waits into a snapshot
    (tmp_path / "log/events").unlink()
    Forgotten().adding(["U5"]).write(Location.of(tmp_path / "log"))
    sealed, (_, successor) = replica.state.unlogged.sealed, writers()
    successor.write()
    writer._write_sealed(sealed)  # as one does that was only slow
    users = [row["user_id"] for row in logged(tmp_path / "log")]
    assert users == ["A", "U0", "U1", "U2", "U4", "U6", "U7", "U8"]
    assert not writer.is_behind and replica.state.unlogged.size == 0


def test_only_old_days_of_its_own_are_removed_and_no_other_folder_is_taken(model, tmp_path):
    log, days = (
        ServiceLog(Location.of(tmp_path / "log")),
        np.arange("2024-03-01", "2024-03-04", dtype="M8[D]").tolist(),
    )
    for day in days:
        log.add_events("1-a", day, pa.table({"user_id": [str(day)]}))
    (notes := tmp_path / "log/events/day=2024-03-01/notes.txt").write_text("mine")
    log.remove_days_before(days[2])
    assert logged(tmp_path / "log") == [{"user_id": "2024-03-03"}] and notes.exists()
    told = refused("serve", model, "--port", 0, "--state", tmp_path, "--log", tmp_path)
    assert "Give --log a new folder" in told


@pytest.mark.slow
def test_the_dataset_of_a_log_has_the_histories_and_signals_that_were_served(
    ranked, backbone, tmp_path
):
    """A ranker's scores depend on both, so `score` on that dataset must give the served ones."""
    model, chance, served = api.export(ranked, tmp_path / "model"), random.Random(0), {}
    flags = ["--state", tmp_path, "--remember", "--log", tmp_path / "log"]
    with Service(model.folder, *flags) as one, Service(model.folder, *flags) as other:
        stories = [
            {"news_id": f"S{n}", "title": f"the {word} {n}", "published": "2024-06-01"}
            for n, word in enumerate(["quarterback", "pasta", "senator"] * 10)
        ]
        one.ready().call("PUT", "/news", {"news": stories})
        other.ready()
        for number in range(360):
            if number == 250:
                one.kill()
                one.start().ready()
            now, user = 1_717_300_000 + 700 * number, f"U{chance.randrange(8)}"
            ids = [each["news_id"] for each in chance.sample(stories, 5)]
            asked = {"user_id": user, "time": now, "candidates": ids}
            asked |= {"context": {"device": chance.choice(["phone", "desk"])}}
            asked |= {"page": chance.choice([None, "S0"])}
            answer = chance.choice([one, other]).call("POST", "/recommend", asked)
            served[answer["request_id"]] = dict(listed(answer))
            seen = {"user_id": user, "time": now, "impression_id": answer["request_id"]}
            click = seen | {"news_id": ids[0], "clicked": True, "time": now + 30}
            if number % 3 == 0:
                del click["impression_id"]
            for events in ([seen | {"news_id": each, "clicked": False} for each in ids], [click]):
                chance.choice([one, other]).call("POST", "/events", {"events": events})
        eventually(lambda: len(logged(tmp_path / "log")) >= 360 * 6)
    assert len(logged(tmp_path / "log")) == 360 * 6
    tables = ["--events", tmp_path / "log/events", "--news", tmp_path / "log/news"]
    more = ["--segment", "device", "--test-days", 2, "--tokenizer", backbone]
    bigfair("etl", "events", *tables, *more, "--out", tmp_path / "dataset")
    dataset, run = Dataset.open(tmp_path / "dataset"), shutil.copytree(ranked, tmp_path / "run")
    bigfair("score", run, "--dataset", tmp_path / "dataset")
    rows = Run.open(run).scores(dataset.identity("test"), model.step).read().to_pylist()
    impressions = impressions_of(dataset, "test")
    lengths = {row["impression_id"]: row["history_length"] for row in logged(tmp_path / "log")}
    assert len(rows) > 100
    for row in rows:
        name, own = row["impression_id"], impressions[row["impression_id"]]
        assert own["history_length"] == lengths[name] > 5
        offline = dict(zip(own["candidates"], row["scores"], strict=True))
        assert served[name] == pytest.approx(offline, abs=2e-3)


def test_a_click_that_a_given_history_has_is_not_added_again(tmp_path):
    kept, click = HistoryStore(open_log(str(tmp_path))), Event("N1", NOON + 20, True, "U", "I")
    kept.add([click])
    kept.load({"U": histories.History.imported(["N0", "N1"], 9, until=NOON)})
    kept.add([click, click._replace(news_id="N2")])
    assert kept.of("U").before(None) == (["N0", "N1", "N2"], 10)
