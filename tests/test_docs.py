"""The manual builds and suits a phone, and the README and the tutorial run with real backbones.

test_guides.py runs the guides.
"""

import json
import re
import runpy
import shlex
import shutil

import pytest

from live_service import Service
from manual import commands_in
from support import ROOT, finish, start

PHONE = {"width": 390, "height": 844}
# Scrolls each table to its end, and measures each row's first and last cell there.
ROWS_AT_THE_END = """() => [...document.querySelectorAll(".table-wrapper")].flatMap(table => {
    table.scrollLeft = table.scrollWidth;
    return [...table.querySelectorAll("tr")].map(row => {
        const [name, last] = [row.firstElementChild, row.lastElementChild];
        return {
            text: name.innerText,
            scrolled: table.scrollLeft,
            name: name.getBoundingClientRect().toJSON(),
            last: last.getBoundingClientRect().toJSON(),
            spills: name.scrollWidth > name.clientWidth,
            background: getComputedStyle(name).backgroundColor,
        };
    });
})"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A broken link or anchor fails the build."""
    folder = tmp_path_factory.mktemp("manual")
    finish(start("sphinx-build", "--quiet", "--fail-on-warning", ROOT / "docs", folder))
    return folder


@pytest.fixture(scope="module")
def phone(browser):
    return browser.new_page(viewport=PHONE)


def answer_to(curl, service):
    words = [word.replace("localhost:8000", service.url) for word in curl]
    return finish(start(*words, "--fail-with-body", "--noproxy", "*")).json()


def ids_in(answer):
    return [each["news_id"] for each in answer["recommendations"]]


def test_the_generated_pages_are_those_of_the_code():
    for file, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert file.read_text() == text, "Run make docs."


def test_the_site_builds_with_no_broken_link_and_the_readme_has_none(built):
    assert "tutorial" in (built / "searchindex.js").read_text()
    links = re.findall(r"\]\(([^)#]+)#?([^)]*)\)", (ROOT / "README.md").read_text())
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("pages", ["results.html", pytest.param("*.html", marks=pytest.mark.slow)])
def test_on_a_phone_a_table_keeps_each_rows_name_beside_its_last_cell(built, phone, pages):
    rows = []
    for page in (each for each in built.rglob(pages) if "table-wrapper" in each.read_text()):
        phone.goto(page.as_uri())
        assert phone.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], page
        rows += phone.evaluate(ROWS_AT_THE_END)
    assert any(row["scrolled"] > 100 for row in rows)
    for row in rows:
        name, last = row["name"], row["last"]
        assert name["left"] >= 0 and last["right"] <= PHONE["width"], row
        assert name["right"] <= last["left"] + 1 and not row["spills"], row
        assert row["background"].startswith("rgb("), row  # or the other cells would show through


@pytest.mark.parametrize("words", ["GDPR", "right to be forgotten", "delete personal data"])
def test_a_search_finds_the_page_on_erasure_first(built, phone, words):
    phone.goto(f"{(built / 'search.html').as_uri()}?q={words}")
    assert "guides/erase-a-reader.html" in phone.locator("ul.search a").first.get_attribute("href")


def test_every_page_that_the_code_names_exists():
    files = [f for kind in ("py", "toml", "sh", "txt") for f in ROOT.glob(f"[!.]*/**/*.{kind}")]
    ours = [f for f in [*files, *ROOT.glob("*.py")] if "stored" not in f.parts]
    named = {page for file in ours for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.slow
def test_the_demo_and_then_every_command_of_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "study", "study", ignore=shutil.ignore_patterns("*.py", "__*"))
    told = finish(start("bigfair", "demo"), timeout=1_800).out
    front_page, _, ending = told.rpartition("$ bigfair recommend")[2].partition("\n\n")
    assert ending.startswith("Ship mended")
    serve, curl, site = [shlex.split(line) for line in ending.splitlines() if line[:2] == "  "][-3:]
    assert "--service" in finish(start(*site, "--help")).out
    with Service(*serve[2:]) as service:
        served = ids_in(answer_to(curl, service.ready()))
    assert served == re.findall(r"^ +\d  (N\d+)", front_page, re.M)
    assert len(served) == 5 and not set(served) & set(json.loads(curl[-1])["history"])

    commands = commands_in("README.md")
    assert len(commands) == 3
    for words in commands:
        finish(start(*words))


@pytest.mark.slow
def test_every_command_of_the_tutorial_runs_and_gives_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *steps, serve, ask, click, ask_again = commands_in("docs/tutorial.md")
    told = "".join(finish(start(*words)).out for words in steps)
    assert re.search(r"^Ship run\b.*\n(.*\n)?Why: it passes both gates", told, re.M)

    with Service(*serve[2:]) as service:
        before = ids_in(answer_to(ask, service.ready()))
        assert answer_to(click, service)["taken"] == 1
        after = ids_in(answer_to(ask_again, service))
        assert len(before) == len(after) == 3 and "N929" not in after
        assert "sports" in [service.call("GET", f"/news/{each}")["category"] for each in after]
        service.process.terminate()
        service.process.wait()
    assert list(tmp_path.glob("out/service-log/events/day=2019-11-16/*.parquet"))
