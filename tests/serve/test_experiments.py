"""`promote --share` and `serve --shuffle-share`. Replicas run in this process, and look when told."""

import random
import shutil
import time
from collections import Counter

import pytest
from scipy import stats

from bigfair import Recommender, api
from bigfair.jobs.forget.job import found_in
from bigfair.serve import routes, worker
from bigfair.store.location import Location
from bigfair.store.model import ModelFolder
from bigfair.store.production import Experiment, Production
from live_service import Service, asked_all_along, eventually
from local_service import LocalService
from support import ROOT, bigfair, refused

pytestmark = pytest.mark.usefixtures("without_background_tasks")

# Two real models that differ in their networks and in their articles.
CONTROL, CANDIDATE = ROOT / "tests/stored/2/model", ROOT / "tests/stored/3/model"
USERS = [f"U{number}" for number in range(24)]
STORIES = [{"news_id": f"S{n}", "title": f"Pasta {n}", "category": "new"} for n in range(4)]
IDS = [each["news_id"] for each in STORIES]


def identity(model):
    return ModelFolder.open(model).record.identity


def ids_in(answer):
    return [each["news_id"] for each in answer["recommendations"]]


def record_of(production):
    return Production.read(Location.of(production))


def reader_in(arm, production):
    plan = record_of(production).experiment
    return next(user for user in map(str, range(999)) if plan.assign(user).arm == arm)


@pytest.fixture
def production(tmp_path):
    api.promote(CONTROL, to=tmp_path / "production")
    return tmp_path / "production"


@pytest.fixture
def replica(production, tmp_path):
    """One that runs an experiment, and has the added stories."""
    api.promote(CANDIDATE, to=production, share=0.3)
    replica = LocalService(production, tmp_path, remember=True)
    replica.look()
    replica.call("PUT", "/news", {"news": STORIES})
    return replica


@pytest.mark.parametrize("share", [0.01, 0.1, 0.5])
def test_the_share_is_met_and_another_experiment_draws_anew(share):
    def drawn(name):
        plan = Experiment(name, Location.of(CANDIDATE), share)
        return {user for user in range(20_000) if plan.assign(str(user)).arm == "candidate"}

    first, second = drawn("first"), drawn("second")
    assert stats.binomtest(len(first), 20_000, share).pvalue > 0.001
    assert stats.binomtest(len(first & second), len(first), share).pvalue > 0.001


def test_a_reader_keeps_an_arm_on_every_replica_and_gets_none_from_one_that_lags(
    replica, production, tmp_path
):
    other, models = LocalService(production, tmp_path), {"control": CONTROL, "candidate": CANDIDATE}
    users = [*USERS, *(reader_in(arm, production) for arm in models)]
    early = other.ask(users[-1])
    assert (early["arm"], early["model"]) == (None, identity(CONTROL))
    assert other.call("GET", "/health")["experiment"] is None
    replica.tell({"user_id": users[-1], "news_id": "S0", "impression_id": early["request_id"]})
    other.tell({"user_id": users[-1], "news_id": "S1"})
    assert [(row["arm"], row["experiment"]) for row in other.logged()] == [(None, None)] * 2

    other.look()
    arms = Counter()
    for user in users:
        ours, theirs = replica.ask(user), other.ask(user, time=time.time())
        assert ours["arm"] == theirs["arm"]
        assert ours["model"] == theirs["model"] == identity(models[ours["arm"]])
        arms[ours["arm"]] += 1
    nobody, plan = replica.ask(), record_of(production).experiment
    assert (nobody["arm"], nobody["model"]) == (None, identity(CONTROL))
    running = {"id": plan.id, "candidate": identity(CANDIDATE), "share": 0.3}
    assert replica.call("GET", "/health")["experiment"] == running
    metrics = replica.call("GET", "/metrics")
    for arm, model in models.items():
        assert f'bigfair_arm_requests_total{{arm="{arm}"}} {arms[arm]}.0' in metrics
        assert f'{arm}="{identity(model)}"' in metrics


def test_each_arm_answers_as_its_model_would_alone(replica, production, tmp_path):
    readers = {CONTROL: "control", CANDIDATE: "candidate"}
    readers = {model: reader_in(arm, production) for model, arm in readers.items()}
    before = {user: replica.ask(user, candidates=IDS) for user in readers.values()}
    replica.call("PATCH", "/news/S0", {"blocked": True})
    replica.call("PATCH", "/news/S1", {"pin": 1, "title": "Senator"})
    hour_ago = time.time() - 3_600
    replica.tell(*[{"news_id": "S2", "clicked": True, "time": hour_ago}] * 30)
    for model, user in readers.items():
        replica.tell({"user_id": user, "news_id": "S3", "clicked": True, "time": hour_ago})
        asked = {"candidates": IDS, "time": time.time()}
        answer = replica.ask(user, **asked)
        alone = LocalService(model, tmp_path).ask(user, history=["S3"], **asked)
        assert answer["recommendations"] == [pytest.approx(e) for e in alone["recommendations"]]
        assert ids_in(answer)[0] == "S1" and "S0" in set(ids_in(before[user])) - set(ids_in(answer))
    for each in replica.worker.models():
        assert all(replica.worker.replica.log.vectors(each.recommender.encoders.identity, IDS))


def test_editors_and_the_log_reach_an_article_that_only_the_candidate_has(replica, production):
    control, user = Recommender.load(CONTROL), reader_in("candidate", production)
    own = next(e.news_id for e in Recommender.load(CANDIDATE).list_news() if e[0] not in control)
    assert ids_in(replica.ask(user, candidates=[own])) == [own]
    assert replica.worker.unknown([own, "?"]) == ["?"]
    assert own in {row["news_id"] for row in replica.logged("news")}
    replica.call("PATCH", f"/news/{own}", {"blocked": True})
    assert ids_in(replica.ask(user, candidates=[own])) == []


@pytest.mark.parametrize(("arm", "share"), [("control", 0.7), ("candidate", 0.3)])
def test_the_log_names_the_arm_wherever_it_is_known(replica, production, arm, share):
    user, name = reader_in(arm, production), record_of(production).experiment.id
    replica.call("PUT", f"/users/{user}", {"history": IDS[2:]})
    lies = dict.fromkeys(["arm", "Arm share", "experiment", "shuffled", "history_length"], "lie")
    answer = replica.ask(user, candidates=IDS[:1], context=lies)
    replica.tell(
        {"user_id": user, "news_id": "S0", "impression_id": answer["request_id"]},
        {"user_id": user, "news_id": "S1", "impression_id": "the site's own"},
        {
            "user_id": user,
            "news_id": "S2",
            "time": replica.worker.experiment.since / 1e6 - 1,
        },
        {"news_id": "S3"},
    )
    rows = {row["news_id"]: row for row in replica.logged()}
    columns = ("arm", "arm_share", "experiment", "history_length", "model", "shuffled")
    assert [tuple(rows[each][column] for column in columns) for each in IDS] == [
        (arm, share, name, 2, answer["model"], False),
        (arm, share, name, 2, None, None),
        (None,) * 6,
        (None,) * 6,
    ]
    assert sum(value == "lie" for key, value in rows["S0"].items() if "context_" in key) == 5


@pytest.mark.parametrize("arm", ["control", "candidate"])
def test_a_cached_page_gives_no_other_reader_its_arm(replica, production, arm):
    owner = reader_in(arm, production)
    cached = replica.ask(owner, candidates=IDS[:1], context={"device": "phone"})["request_id"]
    readers = [owner, *USERS]  # of both arms
    replica.tell(*({"user_id": u, "news_id": "S0", "impression_id": cached} for u in readers))
    columns = ("arm", "history_length", "device", "position")
    assert {row["user_id"]: tuple(map(row.get, columns)) for row in replica.logged()} == {
        owner: (arm, 0, "phone", 1),
        **dict.fromkeys(USERS, (None, None, None, 1)),
    }


@pytest.mark.parametrize("replaced", ["control", "candidate"])
def test_another_model_in_an_arms_folder_is_not_served_under_its_experiment(tmp_path, replaced):
    folders = {arm: tmp_path / arm for arm in ("control", "candidate")}
    production, other = tmp_path / "production", ROOT / "tests/stored/1/model"
    api.promote(shutil.copytree(CONTROL, folders["control"]), to=production)
    api.promote(shutil.copytree(CANDIDATE, folders["candidate"]), to=production, share=0.5)
    first, user = record_of(production).experiment, reader_in(replaced, production)
    (replica := LocalService(production, tmp_path)).look()
    assert replica.ask(user)["arm"] == replaced

    shutil.rmtree(folders[replaced])
    shutil.copytree(other, folders[replaced])
    for each in (replica, LocalService(production, tmp_path)):
        each.look()
        answer = each.ask(user)
        assert answer["arm"] is None
        assert answer["model"] in (identity(CONTROL), identity(folders["control"]))
        assert each.call("GET", "/health")["problems"] == ["promoted_model_failed", "counts_old"]
    if replaced == "candidate":
        assert "another model" in refused("promote", folders["candidate"], "--to", production)

    api.promote(folders["candidate"], to=production, share=0.5)
    replica.look()
    served = replica.served(replica.ask(reader_in(replaced, production)))
    assert served.model == identity(other) and served.experiment not in (None, first.id)


def test_only_another_candidate_or_share_is_another_experiment(replica, production):
    first = record_of(production).experiment
    api.promote(CANDIDATE, to=production, share=0.3)
    assert record_of(production).experiment == first
    assert "drawn anew" in bigfair("promote", CANDIDATE, "--to", production, "--share", 0.6).err
    replica.look()
    served = replica.served(replica.ask(reader_in("candidate", production)))
    assert (served.arm, served.arm_share) == ("candidate", 0.6)
    assert first.id != served.experiment == record_of(production).experiment.id


@pytest.mark.parametrize("winner", [CONTROL, CANDIDATE])
def test_a_plain_promotion_ends_it(replica, production, winner):
    user = reader_in("candidate", production)
    api.promote(winner, to=production)
    replica.look()
    answer = replica.ask(user)
    assert (answer["arm"], answer["model"]) == (None, identity(winner))


def test_going_back_ends_it_at_the_control_and_forget_still_finds_the_candidate(production):
    api.promote(ROOT / "tests/stored/1/model", to=production)
    models = record_of(production).models
    api.promote(CANDIDATE, to=production, share=0.5)
    found = found_in(Location.of(production))
    assert (Location.of(CANDIDATE).resolved(), "model") in found
    assert api.promote(to=production, back=True).folder == models[-1].uri
    assert (record_of(production).models, record_of(production).experiment) == (models, None)
    assert found_in(Location.of(production)) == found


def test_a_damaged_candidate_gives_no_reader_an_arm_until_it_is_mended(
    production, tmp_path, monkeypatch
):
    monkeypatch.setattr(worker, "SECONDS_BEFORE_ANOTHER_TRY", 0)
    api.promote(copy := shutil.copytree(CANDIDATE, tmp_path / "copy"), to=production, share=0.5)
    (copy / "weights.safetensors").write_bytes(b"")
    replica, user = LocalService(production, tmp_path), reader_in("control", production)
    for arm, problems in ((None, ["promoted_model_failed"]), ("control", [])):
        replica.look()
        assert replica.ask(user)["arm"] == arm
        assert replica.call("GET", "/health")["problems"] == [*problems, "counts_old"]
        shutil.copy(CANDIDATE / "weights.safetensors", copy)


def test_a_bad_share_and_a_missing_control_are_refused(production, tmp_path):
    for share in (0, 1, 10, -0.1, "nan"):
        assert "such as 0.1" in refused("promote", CANDIDATE, "--to", production, "--share", share)
    assert "Leave one out" in refused("promote", "--back", "--to", production, "--share", 0.1)
    assert "control" in refused("promote", CANDIDATE, "--to", tmp_path / "new", "--share", 0.1)
    assert "such as 0.02" in refused("serve", CONTROL, "--port", 0, "--shuffle-share", 2)
    assert not (tmp_path / "new").exists() and not record_of(production).experiment


def test_a_share_of_lists_is_in_uniform_order_and_the_log_says_which(tmp_path, monkeypatch):
    monkeypatch.setattr(routes, "_RANDOM", random.Random(0))
    replica, asked = LocalService(CONTROL, tmp_path, shuffle_share=0.6), {"candidates": IDS[:3]}
    replica.call("PUT", "/news", {"news": STORIES})
    answers = [replica.ask(**asked) for _ in range(120)]
    replica.tell(
        *({"news_id": n, "impression_id": e["request_id"]} for e in answers for n in IDS[:3])
    )
    rows = {(row["impression_id"], row["news_id"]): row for row in replica.logged()}
    orders = Counter()
    for answer in answers:
        own = [rows[answer["request_id"], each] for each in ids_in(answer)]
        assert [row["position"] for row in own] == [1, 2, 3]
        [shuffled] = {row["shuffled"] for row in own}
        scores = [each["score"] for each in answer["recommendations"]]
        assert shuffled or scores == sorted(scores, reverse=True)
        orders[tuple(ids_in(answer))] += shuffled
    assert stats.binomtest(orders.total(), 120, 0.6).pvalue > 0.001
    assert len(orders) == 6 and stats.chisquare(list(orders.values())).pvalue > 0.001

    replica.call("PATCH", "/news/S0", {"pin": 2})
    for answer in (replica.ask(**asked) for _ in range(12)):
        assert ids_in(answer)[1] == "S0" and not replica.served(answer).shuffled


@pytest.mark.slow
def test_real_replicas_begin_and_end_one_under_traffic_and_keep_it_through_a_kill(
    production, store, tmp_path
):
    def arms(service):
        return [service.call("POST", "/recommend", {"user_id": user})["arm"] for user in USERS]

    flags = ["--state", store, "--log", tmp_path / "log"]
    with Service(production, *flags) as one, Service(production, *flags) as other:
        with asked_all_along(one.ready()) as statuses:
            bigfair("promote", CANDIDATE, "--to", production, "--share", 0.5)
            eventually(lambda: one.call("GET", "/health")["experiment"])
            assert set(drawn := arms(one)) == {"control", "candidate"}
            other.kill()
            assert arms(other.start().ready()) == drawn
            other.call("PUT", "/news", {"news": STORIES})
            asked = {"user_id": reader_in("candidate", production), "candidates": IDS}
            eventually(lambda: len(ids_in(one.call("POST", "/recommend", asked))) == len(IDS))
            bigfair("promote", CANDIDATE, "--to", production)
            eventually(lambda: one.model() == other.model() == identity(CANDIDATE))
            assert set(arms(one) + arms(other)) == {None}
        assert set(statuses) == {200} and "Traceback" not in one.told + other.told


@pytest.mark.parametrize("count", [2, 40])
def test_a_put_reads_its_vectors_back_once_however_many_they_are(tmp_path, monkeypatch, count):
    replica, found = LocalService(CANDIDATE, tmp_path), []
    log = replica.worker.replica.log
    read = log.vectors
    monkeypatch.setattr(log, "vectors", lambda *a: (found.extend(got := read(*a)), got)[1])
    news = [{"news_id": f"B{n}", "title": f"Pasta {n}"} for n in range(count)]
    assert replica.call("PUT", "/news", {"news": news}) == {"added": count}
    assert sum(each is not None for each in found) == count
    assert ids_in(replica.ask(candidates=[f"B{count - 1}"])) == [f"B{count - 1}"]
