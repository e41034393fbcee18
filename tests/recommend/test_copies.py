from datetime import UTC, datetime, timedelta

import pytest

from bigfair.recommend.recommender import Recommender
from support import ROOT

NOON = datetime(2025, 5, 5, 12, tzinfo=UTC)
STORM = "Storm closes schools in Denver for a day"
BRIDGE = "Harbour bridge to close for six weeks of repairs"
SITE = "The Orra Valley Daily Herald"
SEARCH = "Missing climber sought on Ben Tarn"


@pytest.fixture(scope="module")
def listed():
    """It adds titles, by default all of one hour, and gives the numbers of those in a list."""
    recommender = Recommender.load(ROOT / "tests/stored/2/model")

    def listed(titles, hours_old=None, **options):
        ids = [f"s{n}" for n in range(len(titles))]
        times = [NOON - timedelta(hours=hours) for hours in hours_old or [0] * len(ids)]
        recommender.add_news(
            dict(zip(ids, titles, strict=True)),
            dict.fromkeys(ids, "copies"),
            published=dict(zip(ids, times, strict=True)),
        )
        best = recommender.recommend(categories=["copies"], **options)
        recommender.remove_news(ids)
        return sorted(int(each.news_id[1:]) for each in best)

    return listed


EXACT = [
    (STORM, STORM.upper() + "!"),
    ("Café reopens", "Cafe\u0301 reopens"),
]
NEAR = [
    (f"{BRIDGE} - Orra Herald", f"{BRIDGE} - Coast Radio"),
    (f"{BRIDGE} | Local News | Bank of Orra Times", f"{BRIDGE} \u2014 orra.com"),
    (f"Police arrest mayor | {SITE}", "Police arrest mayor"),
    (f"{SEARCH} - Search Continues | {SITE}", f"{SEARCH} - Found Safe | {SITE}"),
    (STORM, f"UPDATE: {STORM}"),
    (STORM, STORM.replace("closes", "shuts")),
    (f"{STORM} | {SITE}", f"{STORM.replace('closes', 'shuts')} | Coast Radio"),
    (f"{BRIDGE.title()} - Orra Herald", f"{BRIDGE.title()} - Coast Radio"),
    (SEARCH, "Missing climber found safe on Ben Tarn"),
    (SEARCH, f"{SEARCH} - found safe"),
    ("Search For Missing Climber On Ben Tarn", "Search For Missing Climber On Ben Tarn - Found"),
    ("The mayor was not arrested", "The mayor was arrested"),
    ("市政府宣布下月起地铁票价全面上调", "市政府宣布下月起地铁票价将全面上调"),
    ("東京都が来月から地下鉄の運賃を値上げ", "東京都が来月から地下鉄の運賃を値上げへ"),
    ("รัฐบาลประกาศขึ้นค่าโดยสารรถไฟฟ้า", "รัฐบาลประกาศจะขึ้นค่าโดยสารรถไฟฟ้า"),
]
DISTINCT = [
    (STORM, STORM.replace("Denver", "Tampa")),
    (STORM, "Storm closes the airport"),
    (f"Police arrest mayor | {SITE}", f"Police rescue dog | {SITE}"),
    (f"Police Arrest Mayor - {SITE}", f"Police Arrest Mayor's Rival Today - {SITE}"),
    (f"{SITE} | Police Arrest Mayor", f"{SITE} | Police Rescue Dog"),
    (f"{SITE}: police arrest mayor", f"{SITE}: police rescue dog"),
    ("New bus fares | news from the whole valley", "New library | news from the whole valley"),
    (f"{BRIDGE} - Part 1", f"{BRIDGE} - Part 2"),
    ("शहर में सोना चर्चा में", "शहर में सेना चर्चा में"),
    ("北京今日天气晴朗气温明显回升", "上海今日天气晴朗气温明显回升"),
    ("รัฐบาลประกาศขึ้นค่าโดยสารรถไฟฟ้า", "ทีมชาติไทยชนะการแข่งขันฟุตบอลรอบสุดท้าย"),
]


@pytest.mark.parametrize("titles", EXACT + NEAR + DISTINCT)
def test_copies_share_a_place_and_only_exact_ones_are_hidden_by_what_a_reader_had(listed, titles):
    assert len(listed(titles)) == (2 if titles in DISTINCT else 1)
    for had in ("history", "exclude"):
        assert listed(titles, **{had: ["s0"]}) == ([] if titles in EXACT else [1])


def test_todays_edition_follows_yesterdays_and_not_the_reverse(listed):
    editions, hours_old = ["Morning briefing"] * 3, [7 * 24, 23, 0]
    assert len(listed(editions, hours_old)) == 2
    assert listed(editions, hours_old, history=["s0", "s1"]) == [2]
    assert listed(editions, hours_old, history=["s0", "s2"]) == []


def test_given_candidates_are_all_ranked(listed):
    assert listed([STORM] * 3, history=["s0"], candidates=["s1", "s2"]) == [1, 2]
