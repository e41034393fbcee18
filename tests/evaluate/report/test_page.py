"""The report as a browser shows it. `decision/test_answer.py` tests what it says."""

import csv
import html
import json
import re
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from bigfair.evaluate.report.page import TEMPLATES, write_report
from bigfair.report.page import is_report
from bigfair.report.tables import Table
from bigfair.store.location import Location
from report_cases import audit_of
from support import bigfair

SCREENS = [(1280, 800), (390, 844)]
A4_WIDTH = 703  # 210 mm less the page's margins, in CSS pixels
SIMULATED = "The data is simulated. It shows the pipeline, and is no evidence on a method."
NAMES = ["=1+1", "<script>document.title='$x^$'<\\script><img src=x onerror=alert(1)>"]
FIGURES = ("cold", "heavy", "runs", "differences", "history", "what-if")


@pytest.fixture(scope="module")
def report(tmp_path_factory, runs):
    folder = tmp_path_factory.mktemp("report")
    copies = [shutil.copytree(run, folder / name) for run, name in zip(runs, NAMES, strict=True)]
    flags = ["--by", "day", "--max-concentration", 0, "--out", folder / "out", "--json"]
    printed = bigfair("evaluate", *copies, *flags, status=3).json()
    return folder / "out", printed


def test_the_files_beside_the_page_hold_the_printed_figures(report):
    folder, printed = report
    assert json.loads((folder / "metrics.json").read_text()) == printed
    with (folder / "checkpoints.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["run"] for row in rows} == {"'=1+1", NAMES[1]}
    cold = printed["runs"][1]["checkpoints"][-1]["cold"]
    assert [float(rows[-1][k]) for k in ("auc", "auc_low", "auc_high")] == [
        cold["auc"],
        *cold["auc_interval"],
    ]
    for name in FIGURES:
        assert "=1+1" in "".join(ElementTree.parse(folder / f"{name}.svg").getroot().itertext())


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def page(browser):
    return browser.new_page()


@pytest.fixture(scope="module")
def audits(tmp_path_factory):
    """Each case's report, with the caveat that a simulated dataset would add."""
    folders = {case: tmp_path_factory.mktemp(case) for case in ("hold", "warned")}
    for case, folder in folders.items():
        evaluation = audit_of(case, folder).evaluation
        evaluation.caveats.append(SIMULATED)
        write_report(evaluation, Location.of(folder / "report"))
    return {case: folder / "report" for case, folder in folders.items()}


def show(page, folder, width, height=800, media="screen"):
    page.emulate_media(media=media)
    page.set_viewport_size({"width": width, "height": height})
    page.goto((folder / "report.html").as_uri())


def first_screen(page):
    """The text of each paragraph that can be read whole without scrolling."""
    return " ".join(
        page.locator("h1, p, li, dl > div").evaluate_all(
            """all => all.filter(each => {
                const box = each.getBoundingClientRect();
                return box.height && box.bottom <= innerHeight && box.right <= innerWidth;
            }).map(each => each.innerText)"""
        )
    )


def cells_cut_off(page):
    return page.locator("th, td").evaluate_all(
        """all => all.filter(cell => cell.scrollWidth > cell.clientWidth + 1
            || cell.getBoundingClientRect().right > innerWidth + 1).map(cell => cell.innerText)"""
    )


@pytest.mark.parametrize(("width", "height"), SCREENS)
def test_the_page_stands_alone_in_a_browser_and_names_stay_text(report, browser, width, height):
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda complaint: complaints.append(complaint))
    show(page, report[0], width, height)
    assert (requests, complaints) == ([page.url], [])
    assert page.locator("script, img").count() == 0
    assert page.locator("h1").inner_text() == f"Hold {NAMES[1]}"
    assert all(name in page.locator("main").inner_text() for name in NAMES)
    assert page.locator("figure svg").count() == 5
    assert cells_cut_off(page) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize(("width", "height"), SCREENS)
@pytest.mark.parametrize(
    ("case", "told"),
    [
        ("hold", ["Hold new.parquet", "all 6 checks failed", "Next: Keep production.parquet"]),
        (
            "warned",
            [
                "Ship new.parquet, with 5 warnings",
                "clearly worse than production.parquet",
                "Worst segment: device tv",
                "--max-auc-drop 0.005",
            ],
        ),
    ],
)
def test_the_first_screen_has_all_that_a_decision_takes(audits, page, case, told, width, height):
    show(page, audits[case], width, height)
    figures = json.loads((audits[case] / "metrics.json").read_text())
    before, now = (run["variety"]["concentration"] for run in figures["runs"])
    always = [
        figures["reason"][1:],
        SIMULATED,
        *figures["warnings"],
        "Worst segment: ",
        f"take {now:.0%} of the top-3 places (production.parquet: {before:.0%})",
        "A gate is a limit",
        "AUC is how often",
        "Cold readers have at most 5 past clicks, and heavy ones more",
        "Coverage, the share of articles",
    ]
    assert [text for text in told + always if text not in first_screen(page)] == []
    assert page.get_by_label("AUC of cold and of heavy readers").bounding_box()["y"] < height
    assert cells_cut_off(page) == []


def test_each_caveat_is_given_once_and_before_the_first_section(audits):
    caveats = json.loads((audits["hold"] / "metrics.json").read_text())["caveats"]
    text = html.unescape(re.sub("</?code>", "", (audits["hold"] / "report.html").read_text()))
    assert any("made the page" in caveat for caveat in caveats)
    assert all(text.count(each) == 1 and text.index(each) < text.index("<h2") for each in caveats)


def test_every_section_and_file_has_a_link_that_leads_to_it(report, page):
    folder = report[0]
    show(page, folder, 1280)
    links = set(page.locator("a").evaluate_all("all => all.map(a => a.getAttribute('href'))"))
    sections = page.locator("h2").evaluate_all("all => all.map(heading => '#' + heading.id)")
    files = {file.name for file in folder.glob("[!.]*")} - {"report.html"}
    assert links == {*sections, *files}


def test_a_report_is_known_by_its_footer_where_its_list_of_files_is_lost(audits, tmp_path):
    folder = shutil.copytree(
        audits["hold"], tmp_path / "report", ignore=lambda *_: [".bigfair-report"]
    )
    assert is_report(Location.of(folder))
    audit_of("no gate", tmp_path, out=folder)
    assert not (folder / "segments.csv").exists()
    assert "Over training" not in (folder / "report.html").read_text()
    assert not (folder / "cold.svg").exists()


def test_of_many_values_the_page_has_the_worst_and_the_sheet_all(audits, page):
    show(page, audits["hold"], 390)
    with (audits["hold"] / "segments.csv").open() as file:
        rows = [
            r
            for r in csv.DictReader(file)
            if (r["run"], r["segment"]) == ("new.parquet", "country")
        ]
    worst = min(rows, key=lambda row: float(row["against_baseline_difference"]))
    table = page.locator("table", has_text="country")
    labels = table.locator("tbody th").all_inner_texts()
    assert (len(rows), labels[0].split()[0]) == (40, worst["value"])
    assert len(labels) <= 12
    assert table.locator("thead th").all_inner_texts()[1] == "Against baseline"


@pytest.fixture
def wide_table(tmp_path):
    """As wide as a study's widest."""
    header = ["Model", *["Best for cold users"] * 11]
    row = ["sentence-transformers/all-MiniLM-L6-v2", *["+68.94 [-67.00, +70.12]"] * 11]
    template = TEMPLATES.from_string(
        '{% extends "base.html.jinja" %}{% import "parts.html.jinja" as parts %}'
        "{% block content %}{{ parts.table(table) }}{% endblock %}"
    )
    text = template.render(table=Table("Wide", header, [row]), version="0", files=[])
    (tmp_path / "report.html").write_text(text)
    return tmp_path


def test_every_column_fits_on_a4(report, audits, wide_table, page):
    for folder in (report[0], audits["hold"], wide_table):
        show(page, folder, A4_WIDTH, media="print")
        assert page.locator("td").count() and cells_cut_off(page) == []


def test_a_row_keeps_its_label_while_a_phone_scrolls_its_table(wide_table, page):
    show(page, wide_table, 390)
    label = page.locator("tbody th")
    before = label.bounding_box()
    assert page.locator(".scroll").evaluate("box => (box.scrollLeft = 9999, box.scrollLeft)") > 0
    assert label.bounding_box() == before
