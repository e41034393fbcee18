import csv
import json
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from support import bigfair

NAMES = ["=1+1", "<script>document.title='$x^$'<\\script><img src=x onerror=alert(1)>"]
FIGURES = ("cold", "heavy", "runs", "differences", "history", "what-if")


@pytest.fixture(scope="module")
def report(tmp_path_factory, runs):
    folder = tmp_path_factory.mktemp("report")
    copies = [shutil.copytree(run, folder / name) for run, name in zip(runs, NAMES, strict=True)]
    flags = ["--by", "day", "--min-cold-auc", 0.99, "--out", folder / "out", "--json"]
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


@pytest.mark.parametrize("width", [1280, 390])
def test_the_page_stands_alone_in_a_browser_and_names_stay_text(report, width):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium or Chrome on the PATH")
    address, requests, complaints = (report[0] / "report.html").as_uri(), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.goto(address)
        assert (requests, complaints) == ([address], [])
        assert page.locator("script, img").count() == 0
        assert page.locator("h1").inner_text() == f"Hold {NAMES[1]}"
        assert all(name in page.locator("main").inner_text() for name in NAMES)
        assert page.locator("figure svg").count() == len(FIGURES)
        fitting = "tables => tables.every(t => t.offsetWidth <= t.parentElement.clientWidth)"
        assert page.locator("table.narrow").evaluate_all(fitting)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
