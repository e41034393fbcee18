"""Whatever the service acknowledges, `etl events`, `experiment` and `forget` read as it did."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bigfair import api
from bigfair.serve.events import ServedList, request_id
from grids import slow
from local_service import LocalService
from support import ROOT, bigfair, impressions_of

pytestmark = pytest.mark.usefixtures("without_background_tasks")

START, VISITS, SECONDS_APART = 1_709_251_200, 200, 2_100  # five days
ODD = ["007", "7.5", "[1,2]", "a|b", "{x}", '"q"', "a,b", "é/ü?", " pad ", "3E12", "\t", "x" * 900]
LOGGED_OUT = [None, "", "null", "undefined", "NaN", "guest", 0, "0.0"]
FAULTS = [
    *({name: "1.23457E+11"} for name in ("user_id", "news_id", "impression_id")),
    *({"user_id": each} for each in ("a\nb", 2.0**60, ["U"], "x" * 3_000)),
    *({"news_id": "null"}, {"time": "noon"}, {"clicked": "maybe"}, {"position": 0}, {"tile": 1}),
]
ROLES = ["time", "user_id", "event", "shown", "timestamp", "item", "label", "rank", "variant", "-"]
CONTEXTS = [None, {"device": 1.0}, *(dict.fromkeys(ROLES[half::2], "S1|S2") for half in (0, 1))]


@dataclass
class Visit:
    user: str | None
    time: int
    shown: list[str]
    clicks: list[tuple[int, str]]
    arm: str | None
    events: list[dict]


def spelled(chance, plain):
    if plain is None:
        return chance.choice(LOGGED_OUT)
    is_number = plain.isdecimal() and not plain.startswith("0")
    return chance.choice([plain, int(plain), float(plain), f"{plain}.0"]) if is_number else plain


def visit_at(time, chance, service, users, stories):
    user = chance.choice([*users, None, None, None])
    answer = service.ask(spelled(chance, user), candidates=chance.sample(stories, 3))
    shown = [each["news_id"] for each in answer["recommendations"]]
    claims = {"arm": chance.choice(["control", "mine"]), "arm_share": chance.choice([0.9, 7])}
    made_up = request_id(
        ServedList("m", history_length=0, page=None, context={}, experiment="z", **claims),
        shown,
        b"",
    )
    name = chance.choice([*[answer["request_id"]] * 4, made_up, f"[{time}]", "null", None])
    is_named, context = name not in ("null", None), chance.choice(CONTEXTS)

    def event(news_id, seconds=0, **more):
        ids = {"user_id": spelled(chance, user), "news_id": spelled(chance, news_id)}
        when = chance.choice([time + seconds, str(1_000 * (time + seconds))])
        return (
            ids | {"time": when, "clicked": False, "impression_id": name, "context": context} | more
        )

    # A reader's click with no impression id may belong to any view of the last six hours.
    ways = ["none", *["again", "hours later"] * is_named, *["alone"] * bool(user)]
    ways += ["on its view"] * (is_named or not user)
    way, clicked = chance.choice(ways), chance.choice(shown)
    seconds = {"again": 30, "alone": 30, "hours later": 9 * 3_600}.get(way, 0)
    events = [event(each, clicked=way == "on its view" and each == clicked) for each in shown]
    if seconds:
        events.append(
            event(clicked, seconds, clicked=True, impression_id=None if way == "alone" else name)
        )
    clicks = [] if way == "none" else [(time + seconds, clicked)]
    return Visit(
        user, time, shown, clicks, answer["arm"] if name == answer["request_id"] else None, events
    )


def deliver(visits, chance, service):
    """Some come days late, some twice, and some with a bad row."""
    late = [each for each in visits if chance.random() < 0.15]
    in_order, told = [*(each for each in visits if each not in late), *late], Counter()
    for first in range(0, VISITS, 5):
        events = [event for visit in in_order[first : first + 5] for event in visit.events]
        for _ in range(chance.choice([1, 1, 2])):
            bad = [events[0] | each for each in chance.sample(FAULTS, chance.randrange(3))]
            answer = service.tell(*bad, *events)
            assert answer["reasons"].get("malformed", 0) == len(bad)
            told.update(answer["reasons"] | {"taken": answer["taken"]})
    return told


def by_arm(log):
    told = bigfair(
        "experiment", "--events", log / "events", "--control", "control", "--json"
    ).json()
    arms = [told["control_arm"], *told["arms"]]
    return {e["arm"]: (e["users"], e["impressions"], e["clicks"]) for e in arms}


def expected_by_arm(visits):
    arms = {arm: [each for each in visits if each.arm == arm] for arm in ("control", "candidate")}
    return {
        arm: (len({v.user for v in its}), len(its), sum(len(v.clicks) for v in its))
        for arm, its in arms.items()
    }


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 3))])
def test_every_later_step_agrees_with_the_service(seed, backbone, tmp_path):
    chance, production = random.Random(seed), tmp_path / "production"
    api.promote(ROOT / "tests/stored/2/model", to=production)
    api.promote(ROOT / "tests/stored/3/model", to=production, share=0.5)
    service = LocalService(production, tmp_path, remember=True, anonymous=["guest", 0])
    service.look()
    users, stories = ([*ODD, *map(str, range(1, count))] for count in (30, 10))
    service.call(
        "PUT",
        "/news",
        {
            "news": [
                {"news_id": spelled(chance, each), "title": f"Pasta {n}"}
                for n, each in enumerate(stories)
            ]
        },
    )
    times = range(START, START + VISITS * SECONDS_APART, SECONDS_APART)
    visits = [visit_at(time, chance, service, users, stories) for time in times]
    told = deliver(visits, chance, service)
    assert min(told[each] for each in ("too_old", "repeated", "malformed")) > 10
    assert len(service.logged()) == told["taken"] + told["too_old"]

    clicks = defaultdict(list)
    for visit in filter(lambda each: each.user, visits):
        clicks[visit.user] = sorted(clicks[visit.user] + visit.clicks)
    for user, own in clicks.items():
        remembered = service.call("GET", f"/users/{quote(user)}")["history"]
        assert remembered == [news_id for _, news_id in own]

    tables = service.log / "events", service.log / "news"
    dataset = api.etl_events(
        *tables, tmp_path / "dataset", test_days=1, tokenizer=backbone, segment="device"
    )
    found = [
        (
            row["time"].timestamp(),
            row["user_id"],
            row["history"],
            dict(zip(row["candidates"], row["labels"], strict=True)),
        )
        for split in ("train", "valid", "test")
        for row in impressions_of(dataset, split).values()
    ]
    assert sorted(found) == [
        (
            visit.time,
            visit.user,
            [news_id for time, news_id in clicks.get(visit.user, ()) if time < visit.time],
            {each: each in dict(visit.clicks).values() for each in visit.shown},
        )
        for visit in visits
    ]

    assert by_arm(service.log) == expected_by_arm(visits)

    erased = [each for each in clicks if each in ODD or chance.random() < 0.2]
    erased = [each for each in erased if each != "[1,2]"]  # In a table, that lists two readers.
    pq.write_table(
        pa.table({"user_id": [str(spelled(chance, e)) for e in erased]}), tmp_path / "users.parquet"
    )
    assert api.forget(service.log, tmp_path / "users.parquet").found == len(erased)
    assert {row["user_id"] for row in service.logged()} == {None, *clicks} - set(erased)
    assert by_arm(service.log) == expected_by_arm([v for v in visits if v.user not in erased])
