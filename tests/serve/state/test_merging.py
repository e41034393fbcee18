"""A visitor logs in: in the state, in an experiment, at night, and when the account is erased."""

import random
import shutil
import time

import pytest

from bigfair import api
from bigfair.serve import routes
from bigfair.serve.state.histories import History
from bigfair.store import Dataset
from local_service import LocalService
from support import ROOT, bigfair, impressions_of, real_data
from traces import files_that_name, forget

pytestmark = pytest.mark.usefixtures("without_background_tasks")

MODEL = ROOT / "tests/stored/3/model"
COOKIE, ACCOUNT = "cookie-one", "account-one"
START, HOUR, DAY = 1_709_251_200, 3_600, 86_400


def serving(folder, model=MODEL, **settings):
    return LocalService(model, folder, **{"remember": True} | settings)


def read(service, user_id, clicks=1, **when):
    """A front page, of which the first stories are clicked and the rest passed over."""
    answer = service.ask(user_id, top=4, **when)
    ids = [each["news_id"] for each in answer["recommendations"]]
    own = {"user_id": user_id, "impression_id": answer["request_id"], **when}
    service.tell(*(own | {"news_id": e, "clicked": n < clicks} for n, e in enumerate(ids)))
    return ids[:clicks]


def merge(service, visitor=COOKIE, account=ACCOUNT):
    return service.call("POST", f"/users/{account}/merge", {"from": visitor})["history"]


def lists_of(service, user_id, at):
    """A front page reads their skips, and the ranker's scores of candidates read their visit."""
    shown = [each["news_id"] for each in service.ask(top=30, time=at)["recommendations"]]
    return [service.ask(user_id, candidates=c, time=at)["recommendations"] for c in (None, shown)]


@pytest.mark.parametrize("remember", [True, False])
def test_the_account_gets_the_visitors_lists_on_every_replica(store, tmp_path, remember):
    one, other = (serving(tmp_path, state=store, remember=remember) for _ in range(2))
    for hour in range(3):
        read(one, COOKIE, 2, time=START + hour * HOUR)
    at = START + 2 * HOUR + 60
    own, newcomers = lists_of(one, COOKIE, at), lists_of(one, ACCOUNT, at)
    assert own[0] != newcomers[0] and own[1] != newcomers[1]
    assert merge(one) == merge(one)  # A request may be sent again.
    for service in (one, other):
        assert lists_of(service, ACCOUNT, at) == own
        assert lists_of(service, COOKIE, at) == newcomers


def test_histories_are_joined_in_order_of_time_and_keep_their_length(tmp_path):
    service = serving(tmp_path)
    clicks = [
        {"user_id": ACCOUNT if n % 20 == 9 else COOKIE, "news_id": f"S{n}", "time": START + n}
        for n in range(70)
    ]
    service.tell(*(each | {"clicked": True} for each in clicks))
    assert merge(service) == [f"S{n}" for n in range(20, 70)]
    assert service.served(service.ask(ACCOUNT)).history_length == 70
    assert merge(service, ACCOUNT) == [f"S{n}" for n in range(20, 70)]


@pytest.mark.parametrize(("visitor", "account"), [("null", "A"), ("guest", "A"), ("V", "guest")])
def test_an_id_of_all_logged_out_readers_is_refused(tmp_path, visitor, account):
    service = serving(tmp_path, anonymous=["guest"])
    status, answer = service.exchange("POST", f"/users/{account}/merge", {"from": visitor})
    assert status == 422 and "logged-out" in answer["message"]


def test_deleting_the_account_erases_the_visitor_from_the_state(tmp_path):
    service = serving(tmp_path)
    read(service, COOKIE)
    merge(service)
    service.call("PUT", f"/users/{ACCOUNT}", {"history": ["N140"]})
    read(service, COOKIE)  # a page that was still open
    service.call("DELETE", f"/users/{ACCOUNT}")
    assert service.call("GET", f"/users/{COOKIE}")["history"] == service.logged() == []
    assert files_that_name(COOKIE, tmp_path) == files_that_name(ACCOUNT, tmp_path) == []


def test_erasing_the_visitor_alone_leaves_their_id_nowhere_and_tells_what_stays(tmp_path):
    (folder := tmp_path / "site").mkdir()
    service = serving(folder)
    clicks = read(service, COOKIE)
    merge(service, COOKIE, "earlier-account")
    merge(service, "earlier-account")
    assert service.worker.histories.visitors_of(ACCOUNT) == [COOKIE, "earlier-account"]
    assert "erase the account too" in forget([COOKIE], folder).err
    assert set(files_that_name(COOKIE, folder)) <= {"erase.csv"}
    assert service.call("GET", f"/users/{ACCOUNT}")["history"] == clicks
    assert "erase the account too" not in forget([ACCOUNT], folder).err
    assert files_that_name("earlier-account", folder) == []


@pytest.mark.parametrize("merge_was", ["logged", "waiting", "waiting, and deleted"])
def test_forgetting_the_account_erases_the_visitors_rows(tmp_path, merge_was):
    (folder := tmp_path / "site").mkdir()
    service = serving(folder)
    for user_id in (COOKIE, "kept"):
        read(service, user_id)
    service.logged()
    merge(service, COOKIE, "earlier-account")
    merge(service, "earlier-account")
    if "deleted" in merge_was:
        service.call("DELETE", f"/users/{ACCOUNT}")
    if merge_was != "waiting":
        service.logged()
    forget([ACCOUNT], folder / "log" if merge_was == "logged" else folder)
    service.worker.restore()
    service.worker.follow()
    assert {row["user_id"] for row in service.logged()} == {"kept"}
    for erased in (COOKIE, "earlier-account", ACCOUNT):
        assert set(files_that_name(erased, folder)) <= {"erase.csv"}


def test_a_forgotten_account_does_not_return_to_the_log_by_a_merge(tmp_path):
    (folder := tmp_path / "site").mkdir()
    service = serving(folder)
    forget([ACCOUNT], folder / "log")
    merge(service)
    assert len(service.logged("merges")) == 1 and files_that_name(ACCOUNT, folder / "log") == []


def test_loading_a_datasets_history_keeps_the_merged_clicks(tmp_path):
    service = serving(tmp_path)
    clicks = read(service, COOKIE, 2, time=START)
    merge(service)
    service.worker.histories.load({ACCOUNT: History.imported(["old"], 1, (START + DAY) * 10**6)})
    assert service.call("GET", f"/users/{ACCOUNT}")["history"] == ["old", *sorted(clicks)]


def test_loading_a_datasets_history_gives_a_merged_visitor_nothing_back(tmp_path):
    service = serving(tmp_path)
    clicks = read(service, COOKIE, 2, time=START)
    merge(service)
    service.worker.histories.load({COOKIE: History.imported(clicks, 2, START * 10**6)})
    assert service.call("GET", f"/users/{COOKIE}")["history"] == []
    assert merge(service) == sorted(clicks)


def test_an_experiment_has_each_id_in_one_arm_and_finds_the_better_one(tmp_path):
    api.promote(MODEL, to=(production := tmp_path / "production"))
    api.promote(shutil.copytree(MODEL, tmp_path / "copy"), to=production, share=0.5)
    service, chance, events = serving(tmp_path, production), random.Random(0), []
    service.look()
    for kind in ("cookie", "account"):
        for number in range(100):
            if kind == "account":
                merge(service, f"cookie-{number}", f"account-{number}")
            answer = service.ask(user_id := f"{kind}-{number}", candidates=["N140", "N141"])
            own = {"user_id": user_id, "impression_id": answer["request_id"]}
            rate = 0.8 if answer["arm"] == "candidate" else 0.2
            events += [
                own | {"news_id": n, "clicked": chance.random() < rate} for n in ("N140", "N141")
            ]
        service.tell(*events[-200:])
    service.logged()
    result = api.experiment(events=service.log / "events", control="control").to_dict()
    assert result["problems"] == [] and result["arms"][0]["overall"]["outcome"] == "better"


@pytest.mark.slow
def test_the_nights_histories_are_the_services_and_forget_finds_settled_days(
    tmp_path, backbone, monkeypatch
):
    service, out = serving(tmp_path), tmp_path / "dataset"
    flags = ["--events", service.log / "events", "--news", service.log / "news", "--out", out]
    clicks = {COOKIE: [], ACCOUNT: [], "kept": []}

    def play(days, users):
        for day in days:
            for number, user_id in enumerate(users):
                clicks[user_id] += read(service, user_id, time=START + day * DAY + number * HOUR)

    def night():
        service.logged()
        bigfair("etl", "events", *flags, "--tokenizer", backbone, "--test-days", 1)
        return {row["user_id"]: row for row in impressions_of(Dataset.open(out), "test").values()}

    play([0], [ACCOUNT])
    play(range(1, 6), [COOKIE, "kept"])
    night()  # The cookie's first days are settled, and its last two are open.
    with monkeypatch.context() as patch:
        patch.setattr(routes, "microseconds_now", lambda: (START + 6 * DAY - 1) * 10**6)
        theirs = merge(service)
    assert theirs == clicks[ACCOUNT] + clicks[COOKIE]
    play([6], [ACCOUNT, COOKIE, "kept"])  # Somebody else is at that browser now.
    rows = night()
    assert (rows[ACCOUNT]["history"], rows[ACCOUNT]["history_length"]) == (theirs, 6)
    assert rows[COOKIE]["history"] == [] and rows["kept"]["history_length"] == 5
    play([7, 8], ["kept"])
    play([9], [ACCOUNT, "kept"])
    assert night()[ACCOUNT]["history"] == [*theirs, clicks[ACCOUNT][1]]

    assert files_that_name(COOKIE, out)
    forget([ACCOUNT], out)
    assert files_that_name(COOKIE, out) == files_that_name(ACCOUNT, out) == []
    play([10], ["kept"])
    night()
    assert files_that_name(COOKIE, out) == files_that_name(ACCOUNT, out) == []


def test_old_days_of_merges_are_removed_with_their_events(tmp_path, monkeypatch):
    service = serving(tmp_path, log_days=3)
    for visitor, age in (("old", 5 * DAY), ("new", 0)):
        monkeypatch.setattr(routes, "microseconds_now", lambda a=age: int(time.time() - a) * 10**6)
        merge(service, visitor)
        rows = service.logged("merges")
    assert [(row["user_id"], row["merged_into"]) for row in rows] == [("new", ACCOUNT)]


@pytest.mark.slow
def test_on_mind_each_first_page_after_a_merge_is_the_one_before_it(tmp_path):
    """Each reader's history is sent as clicks, and then their impression as it was."""
    folder = real_data("mind-sample") / "dev"
    lines = (folder / "behaviors.tsv").read_text().splitlines()[:300]
    small = "google/bert_uncased_L-2_H-128_A-2"
    model = api.export(news=folder / "news.tsv", backbone=small, out=tmp_path / "model")
    service, personal = serving(tmp_path, model.folder, log=None), 0
    for number, line in enumerate(lines):
        *_, history, shown = line.split("\t")
        views = [(each, "1") for each in history.split()[-50:]]
        views += [each.split("-") for each in shown.split()]
        cookie, account, at = f"cookie-{number}", f"account-{number}", START + number * 60
        own = {"user_id": cookie, "impression_id": "I"}
        service.tell(
            *(
                own | {"news_id": news_id, "clicked": label == "1", "time": at - len(views) + n}
                for n, (news_id, label) in enumerate(views)
            )
        )
        before, strangers = (service.ask(each, time=at) for each in (cookie, account))
        merge(service, cookie, account)
        assert service.ask(account, time=at)["recommendations"] == before["recommendations"]
        personal += before["recommendations"] != strangers["recommendations"]
    assert personal == len(lines)
