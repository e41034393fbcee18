"""Readable titles whose words give their topic away."""

import numpy as np

from bigfair.core.ragged import Array

# (category, subcategory): who is in the news, and what about.
TOPICS = {
    ("sports", "football"): (
        "Quarterback|Football coach|Rookie receiver|Linebacker",
        "playoff game|late touchdown|draft pick|knee injury|defensive line",
    ),
    ("sports", "baseball"): (
        "Pitcher|Baseball manager|Star shortstop|Veteran catcher",
        "home run record|ninth inning|spring training|bullpen trade|batting title",
    ),
    ("finance", "markets"): (
        "Investor|Central bank|Hedge fund|Wall Street analyst",
        "stock rally|interest rate cut|bond market|earnings report|dividend plan",
    ),
    ("finance", "housing"): (
        "Mortgage lender|Home buyer|Landlord|Real estate agent",
        "rent increase|housing shortage|property tax|down payment|condo sale",
    ),
    ("news", "politics"): (
        "Senator|Governor|Party leader|Presidential candidate",
        "election campaign|budget vote|ballot measure|primary debate|new bill",
    ),
    ("news", "crime"): (
        "Police chief|Detective|Prosecutor|Jury",
        "robbery arrest|murder trial|fraud case|prison sentence|stolen goods",
    ),
    ("weather", "storms"): (
        "Forecaster|Weather service|Meteorologist|Storm chaser",
        "hurricane warning|heavy snow|flash flood|heat wave|tornado season",
    ),
    ("health", "medicine"): (
        "Doctor|Surgeon|Hospital|Nurse",
        "cancer treatment|flu vaccine|heart disease|drug trial|blood test",
    ),
    ("health", "fitness"): (
        "Personal trainer|Yoga teacher|Gym owner|Marathon runner",
        "morning workout|weight loss|strength routine|stretching habit|protein diet",
    ),
    ("food", "recipes"): (
        "Chef|Baker|Home cook|Restaurant critic",
        "pasta recipe|chocolate cake|roast chicken|holiday dinner|vegetable soup",
    ),
    ("travel", "trips"): (
        "Airline|Tour guide|Cruise line|Backpacker",
        "beach resort|cheap flight|island vacation|hotel stay|mountain trail",
    ),
    ("autos", "cars"): (
        "Carmaker|Mechanic|Test driver|Car dealer",
        "electric sedan|pickup truck|engine recall|classic coupe|fuel economy",
    ),
    ("entertainment", "movies"): (
        "Film director|Actress|Movie studio|Screenwriter",
        "box office hit|superhero sequel|new trailer|awards night|horror remake",
    ),
    ("entertainment", "music"): (
        "Singer|Rock band|Rapper|Guitarist",
        "debut album|concert tour|hit single|music festival|country ballad",
    ),
    ("technology", "gadgets"): (
        "Phone maker|Software engineer|Chip designer|Tech startup",
        "laptop battery|smartphone camera|app update|data breach|video game console",
    ),
    ("lifestyle", "pets"): (
        "Veterinarian|Dog trainer|Animal shelter|Cat owner",
        "rescued puppy|lost kitten|pet adoption|dog park|pet food",
    ),
}
_VERBS = "explains|defends|questions|reveals|praises|doubts|looks back on|speaks out about"
_ENDINGS = (
    "|this week|after a long wait|for the first time|in a rare interview|and what comes next"
    "|as questions grow|ahead of the weekend|despite the critics|in five simple points"
)


def write_titles(topics: Array, rng: np.random.Generator) -> list[str]:
    words = [(who.split("|"), what.split("|")) for who, what in TOPICS.values()]
    verbs, endings = _VERBS.split("|"), _ENDINGS.split("|")
    titles = []
    for topic, draws in zip(topics, rng.integers(2**16, size=(len(topics), 4)), strict=True):
        who, what = words[topic]
        subject, verb, matter, ending = (
            options[draw % len(options)]
            for options, draw in zip((who, verbs, what, endings), draws, strict=True)
        )
        titles.append(f"{subject} {verb} the {matter} {ending}".strip())
    return titles
