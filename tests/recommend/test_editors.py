"""Editors' rules, on two replicas, across a restart and a change of model."""

import time

import pytest

from bigfair import Recommender
from bigfair.recommend.catalogue import Pin
from local_service import LocalService
from support import ROOT, bigfair


def listed(service, **asked):
    """With a time, a request sees all that any replica has acknowledged."""
    answer = service.call("POST", "/recommend", {"history": [], "time": time.time()} | asked)
    return [each["news_id"] for each in answer["recommendations"]]


def test_rules_and_corrections_last_and_hold_on_every_replica(earlier_model, model, tmp_path):
    production, soon = tmp_path / "production", time.time() + 3_600
    bigfair("promote", earlier_model, "--to", production)
    one, other = LocalService(production, tmp_path), LocalService(production, tmp_path)
    everything = listed(one, top=500)
    blocked, corrected, pinned = everything[0], everything[1], everything[-1]
    before = other.call("GET", f"/news/{corrected}")
    story = {"news_id": "new", "title": "Pasta", "category": "Late", "abstract": "More"}
    one.call("PUT", "/news", {"news": [story]})
    other.call("PATCH", "/news/new", {"title": "Pasta again", "pin": 1})
    one.call("PATCH", f"/news/{blocked}", {"blocked": True, "pin": 3})
    other.call("PUT", "/news", {"news": [{"news_id": blocked, "title": "Corrected"}]})
    one.call("PATCH", f"/news/{pinned}", {"pin": 2, "pin_until": soon})
    one.call("PATCH", f"/news/{corrected}", {"title": "Senator"})
    other.call("PATCH", f"/news/{corrected}", {"abstract": "Why"})
    # The worker that took a write shows it at once.
    other.call("POST", "/recommend", {"history": []})
    other.call("PATCH", f"/news/{everything[2]}", {"blocked": True})
    assert listed(other, candidates=everything[2:3], time=None) == []

    def assert_rules_hold():
        for service in (one, other):
            assert listed(service)[:2] == ["new", pinned]
            assert listed(service, candidates=[*everything[:9], pinned])[1] == pinned
            assert pinned not in listed(service, time=soon + 1)
            assert "new" not in listed(service, exclude_categories=["late"], top=500)
            for asked in ({}, {"candidates": everything}, {"similar_to": corrected}):
                assert blocked not in listed(service, top=500, **asked)
            assert service.call("POST", "/recommend", {"history": [blocked]})["unknown"] == []
            assert service.call("GET", f"/news/{blocked}")["blocked"]
            shown = service.call("GET", f"/news/{corrected}")
            assert (shown["title"], shown["abstract"]) == ("Senator", "Why")
            assert shown["category"] == before["category"] is not None
            shown = service.call("GET", "/news/new")
            assert shown.items() >= (story | {"title": "Pasta again", "pin": 1}).items()

    assert_rules_hold()
    one = LocalService(production, tmp_path)
    assert_rules_hold()
    identity = Recommender.load(model).record.identity
    bigfair("promote", model, "--to", production)
    for service in (one, other):
        service.look()
        assert service.ask(time=soon)["model"] == identity
    assert_rules_hold()

    one.call("PATCH", f"/news/{blocked}", {"blocked": False})
    one.call("PATCH", "/news/new", {"pin": None})
    assert listed(other)[1:3] == [pinned, blocked]
    assert one.exchange("PATCH", "/news/absent", {"blocked": True})[0] == 404
    for bad in ({"pin": 0}, {"title": None}, {"block": True}):
        assert one.exchange("PATCH", "/news/new", bad)[0] == 422


@pytest.mark.parametrize("has_ranker", [False, True])
def test_a_pin_takes_its_place_and_the_rest_move_down(has_ranker, model):
    recommender = Recommender.load(ROOT / "tests/stored/3/model" if has_ranker else model)
    recommender.add_news(
        {"a": "Pasta", "copy": "Pasta", "b": "Senator"},
        published=dict.fromkeys(["a", "copy", "b"], "2001-01-01"),
    )

    def ids(*pins, **asked):
        pins = [Pin(news_id, place, float("inf")) for news_id, place in pins]
        recommender.catalogue = recommender.catalogue.with_rules([], pins)
        return [each.news_id for each in recommender.recommend(**asked)]

    assert ids(("a", 2), top=3)[1] == "a" and len(ids(("a", 2), top=3)) == 3
    assert ids(("a", 1), ("b", 1), top=3)[:2] == ["b", "a"]
    assert "copy" not in ids(("a", 1), top=None)
    assert ids(("a", 4), top=3) == ids(top=3)
    assert ids(("a", 5), candidates=["a", "b"]) == ["b", "a"]
    assert "a" not in ids(("a", 1), exclude=["a"]) + ids(("a", 1), history=["a"])
