"""Nothing from before an erasure comes back, and one command erases a reader everywhere."""

import random
import shutil
import sqlite3
import time
from contextlib import closing, suppress

import pytest

from bigfair.serve.state.state_copy import open_log
from bigfair.store import Dataset
from live_service import eventually
from local_service import LocalService
from support import ROOT, bigfair, refused
from traces import files_that_name, forget

STORED = ROOT / "tests/stored/3"
READER = "reader-one"


def serving(folder, **settings):
    return LocalService(STORED / "model", folder, remember=True, **settings)


def click(news_id, user_id=READER, ahead=0):
    return {"user_id": user_id, "news_id": news_id, "time": time.time() + ahead, "clicked": True}


def history(service, user_id=READER):
    return service.call("GET", f"/users/{user_id}")["history"]


def assert_is_new(service):
    assert history(service) == []
    later = time.time() + 60
    theirs, newcomers = (service.ask(each, time=later) for each in (READER, "a newcomer"))
    assert theirs["recommendations"] == newcomers["recommendations"]


def copy_state(source, target):
    with closing(sqlite3.connect(source)) as one, closing(sqlite3.connect(target)) as other:
        one.backup(other)


def test_a_click_that_is_sent_again_brings_nothing_back_and_a_new_one_counts(store, tmp_path):
    one, behind = serving(tmp_path, state=store), serving(tmp_path, state=store)
    clicks = [click("N140"), click("N141", ahead=600) | {"impression_id": "I"}]
    one.tell(*clicks)
    assert one.call("DELETE", f"/users/{READER}") == {"removed": 1}
    assert one.tell(*clicks)["reasons"]["erased"] == 2
    assert behind.tell(*clicks)["taken"] == 0  # It learns of the erasure only as it writes.
    assert_is_new(one)
    assert one.logged() == []
    behind.tell(*clicks, click("N142", ahead=601))
    assert history(one) == ["N142"] == [row["news_id"] for row in behind.logged()]


@pytest.mark.parametrize("keeps", ["log", "state.erased"])
def test_a_restored_backup_brings_nothing_back(tmp_path, keeps):
    """On another machine only the log is left, and with no log only the list beside the state."""
    service, restored = serving(tmp_path), tmp_path / "restored"
    service.tell(click("N140"), click("N141", "kept"))
    restored.mkdir()
    copy_state(tmp_path / "state.db", restored / "state.db")
    service.call("DELETE", f"/users/{READER}")
    shutil.copytree(tmp_path / keeps, restored / keeps)
    service = serving(restored)
    assert_is_new(service)
    assert history(service, "kept") == ["N141"]
    assert [row["user_id"] for row in service.logged()] == ["kept"]
    assert files_that_name(READER, restored) == []


@pytest.mark.parametrize("was_running", [True, False])
def test_nor_does_a_server_that_starts_from_an_older_dump(valkey, tmp_path, was_running):
    service = serving(tmp_path, state=valkey.url, log=None)
    service.tell(click("N140"), click("N141", "kept"))
    older = shutil.copytree(valkey.folder, tmp_path / "older")
    service.call("DELETE", f"/users/{READER}")
    valkey.kill()
    valkey.folder = older
    valkey.start()
    if was_running:
        replica = service.worker.replica
        eventually(lambda: replica.follow() or replica.can_read)
    else:
        service = serving(tmp_path, state=valkey.url, log=None)
    assert_is_new(service)
    assert history(service, "kept") == ["N141"]
    assert len(valkey.command("KEYS", "bigfair:reader:*")) == 1


def test_a_server_rewrites_its_files_after_an_erasure(valkey, tmp_path):
    def has_them():
        with suppress(FileNotFoundError):  # The server has just replaced it.
            return any(READER.encode() in file.read_bytes() for file in valkey.folder.rglob("*.*"))
        return True

    valkey.command("CONFIG", "SET", "rdbcompression", "no")
    service = serving(tmp_path, state=valkey.url)
    service.tell(click("N140"))
    valkey.command("SAVE")
    assert has_them()
    service.call("DELETE", f"/users/{READER}")
    eventually(lambda: service.worker.replica.tidy() or not has_them())


@pytest.mark.parametrize("found_by", ["its folder", "its log", "--state"])
def test_one_command_erases_them_from_a_running_service(tmp_path, request, found_by):
    folder = tmp_path / "site"
    state = request.getfixturevalue("valkey").url if found_by == "--state" else str(folder)
    folder.mkdir()
    service = serving(folder, state=state)
    service.tell(first := click("N140"), click("N141", "kept"))
    service.logged()
    service.tell(click("N142"))  # which still waits for the log
    flags = ["--state", state] if found_by == "--state" else []
    told = forget([READER], folder if found_by == "its folder" else folder / "log", *flags).out
    assert ("removed histories: 1" in told) == (found_by != "its log")
    if found_by == "its log":
        service.worker.restore()  # as it does every second
    assert history(service) == []
    service.worker.follow()
    service.tell(first)
    assert_is_new(service)
    assert history(service, "kept") == ["N141"]
    assert [row["user_id"] for row in service.logged()] == ["kept"]
    assert set(files_that_name(READER, folder)) <= {"erase.csv"}


def test_a_state_that_is_named_must_be_one(tmp_path):
    (ids := tmp_path / "ids.txt").write_text("U1")
    place = shutil.copytree(STORED / "model", tmp_path / "model")
    for name in (ids, tmp_path / "typo.db"):
        assert "no service's state" in refused("forget", place, "--users", ids, "--state", name)
    assert not (tmp_path / "typo.db").exists()


def test_a_dataset_that_still_has_them_does_not_load_them_again(tmp_path):
    users = Dataset.open(STORED / "dataset").impressions("test").to_table()["user_id"]
    erased, kept = users.unique().to_pylist()[:2]
    service = serving(tmp_path)
    service.call("DELETE", f"/users/{erased}")
    bigfair("remember", STORED / "dataset", "--state", tmp_path)
    assert history(service, erased) == [] != history(service, kept)


def test_no_byte_of_a_removed_history_stays_in_the_file(tmp_path):
    """Histories that grow make SQLite move rows between pages, which leaves copies behind."""
    log, chance = open_log(str(tmp_path)), random.Random(0)
    sizes = dict.fromkeys(range(1_200), 0)

    def put(numbers, content_of):
        log.change_readers(list(map(str, numbers)), lambda _: list(map(content_of, numbers)), 999)

    for _ in range(6):
        sizes = {number: size + chance.randrange(1, 30) for number, size in sizes.items()}
        put(chance.sample(list(sizes), 900), lambda n, sizes=sizes: b"<%04d>" % n * sizes[n])
    put(erased := chance.sample(list(sizes), 900), lambda _: None)
    log.finish()
    stored = (tmp_path / "state.db").read_bytes()
    assert [number for number in erased if b"<%04d>" % number in stored] == []
    assert any(b"<%04d>" % number in stored for number in sizes)


def test_only_its_owner_can_read_a_state_also_one_that_was_restored(tmp_path):
    logs = [open_log(str(tmp_path / "new.db"))]
    shutil.copyfile(ROOT / "tests/stored/4/state.db", tmp_path / "restored.db")
    (tmp_path / "restored.db").chmod(0o644)
    logs.append(open_log(str(tmp_path / "restored.db")))
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600] * 6
