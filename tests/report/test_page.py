"""The report as a browser shows it. `evaluate/test_findings.py` tests more of what it says."""

import csv
import html
import json
import re
import shutil
from datetime import UTC, datetime, timedelta
from xml.etree import ElementTree

import pandas as pd
import pytest
from pydantic import create_model

from bigfair import api
from bigfair.evaluate.gates import decided
from bigfair.evaluate.options import RunGates
from bigfair.evaluate.report import result_of
from bigfair.report.findings import Answer
from bigfair.report.page import is_report, write_report
from bigfair.report.tables import Table, in_points
from bigfair.store.location import Location
from experiment_readers import event_log, simulate
from report_cases import audit, audit_of, scores, trained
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
def page(browser):
    return browser.new_page()


@pytest.fixture(scope="module")
def audits(tmp_path_factory):
    """Each case's report, with the caveat that a simulated dataset would add."""
    folders = {case: tmp_path_factory.mktemp(case) for case in ("hold", "warned")}
    for case, folder in folders.items():
        evaluation = audit_of(case, folder).evaluation
        evaluation.caveats.append(SIMULATED)
        result_of(evaluation, Location.of(folder / "report"))
    return {case: folder / "report" for case, folder in folders.items()}


def show(page, folder, width, height=800, media="screen"):
    page.emulate_media(media=media)
    page.set_viewport_size({"width": width, "height": height})
    page.goto((folder / "report.html").as_uri())


def first_screen(page):
    """The text of each paragraph that can be read whole without scrolling."""
    return " ".join(
        page.locator("h1, p, li").evaluate_all(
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
                "Ship new.parquet, but it serves all readers worse than production.parquet does",
                "no better than chance for device tv",
                "There are more warnings",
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
        *figures["warnings"][:4],
        "device ",
        "A gate is a limit",
        "AUC is how often",
        "Cold readers have at most 5 past clicks, and heavy ones more",
    ]
    assert [text for text in told + always if text not in first_screen(page)] == []
    everything = page.locator("main").inner_text()
    assert all(everything.count(warning) == 1 for warning in figures["warnings"])
    assert f"take {now:.0%} of the top-3 places, up from {before:.0%}" in everything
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
    row = ["sentence-transformers/all-MiniLM-L6-v2", *[in_points(0.6894, (-0.67, 0.7012), "")] * 11]
    table = Table("Wide", header, [row])
    answer = Answer(None, "Wide", "It is wide", [], [], {"wide": table}, "")
    figures = create_model("Figures", dataset=(dict, {"cold_threshold": 5}))()
    charts, values = {"figure1-cold": ""}, {"sections": {}, "published": False}
    write_report(Location.of(tmp_path), "jobs/study", answer, figures, {}, charts, values=values)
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


def test_an_experiments_first_screen_tells_the_decision_and_every_column_fits_a4(page, tmp_path):
    log = event_log(
        simulate(1, 10_000, lift=0.5, cold_lift=-0.5), ("control", "candidate")
    ).to_pandas()
    name = "<img src=x onerror=alert(1)>"
    log = log.assign(arm_share=0.5, experiment=name, device=name)
    with pytest.raises(api.GateError) as held:
        api.experiment(log, "control", by="device", out=tmp_path)
    found = held.value.result.to_dict()
    assert found["command"] == "bigfair promote --back --to PRODUCTION_FOLDER"
    show(page, tmp_path, 1280)
    assert page.locator("h1").inner_text() == "Hold candidate"
    assert name in page.locator("main").inner_text()
    assert page.locator("script, img").count() == 0
    for sentence in (found["reason"], found["next_step"], found["command"]):
        assert sentence in page.locator("header").inner_text()
    assert "Cold readers: worse" in page.locator(".glance").inner_text()
    for width, height in ((1280, 800), (390, 844)):
        page.set_viewport_size({"width": width, "height": height})
        for part in ("header", ".glance ul", ".terms", ".glance svg"):
            box = page.locator(part).bounding_box()
            assert box["y"] + box["height"] <= height, (part, width)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    for link in page.locator("a").evaluate_all("all => all.map(a => a.getAttribute('href'))"):
        assert page.locator(link).count() if link[0] == "#" else (tmp_path / link).is_file()
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 703, "height": 1_000})  # A4 within its margins
    right_edges = "all => all.map(table => table.getBoundingClientRect().right)"
    assert max(page.locator("table").evaluate_all(right_edges)) <= 703.5


# Each case below once misled a reader of the first screen.


def banner(page, folder):
    """Its headline and all its text, as a phone shows them without scrolling."""
    show(page, folder, *SCREENS[1])
    box = page.locator("header").bounding_box()
    assert box["y"] + box["height"] <= SCREENS[1][1]
    return page.locator("h1").inner_text(), page.locator("header").inner_text()


def told_of(page, evaluation, folder, **gates):
    result_of(decided(evaluation, RunGates(**gates)), Location.of(folder))
    return banner(page, folder)[1]


@pytest.mark.parametrize(("lift", "leading"), [(0.0, "wait on"), (0.6, "ship")])
def test_of_three_arms_the_one_that_loses_clicks_is_in_the_headline(page, tmp_path, lift, leading):
    pair = event_log(simulate(1, 3_000, lift=lift), ("control", "fresh")).to_pandas()
    third = event_log(simulate(2, 3_000, lift=-0.45), ("", "broken")).to_pandas().query("arm != ''")
    log = pd.concat([pair, third.assign(user_id=third["user_id"] + "b")])
    found = api.experiment(log, "control", out=tmp_path)
    headline, told = banner(page, tmp_path)
    rates = log.groupby("arm")["clicked"].mean()
    loss = f"broken gets {1 - rates['broken'] / rates['control']:.0%} fewer clicks per impression"
    assert headline == f"Stop broken, and {leading} fresh" and "Keep it running" not in told
    assert loss in told and loss in repr(found) and loss in found.to_dict()["warnings"][0]
    assert "broken against control" in page.locator(".glance svg").text_content()
    if leading == "wait on":
        assert "--ignore-arm broken" in told
        assert api.experiment(log, "control", ignore_arm="broken").answer.headline == "Wait"


@pytest.mark.parametrize("gates", [{}, {"max_auc_drop": 0.005}])
def test_a_device_at_chance_is_the_headline_though_the_model_beats_its_baseline(
    page, tmp_path, gates
):
    old = scores(800, cold=0.5, heavy=0.5, tv=0, seed=1)
    audit(tmp_path, scores(800, tv=0), old, by="device", out=tmp_path / "report", **gates)
    headline, told = banner(page, tmp_path / "report")
    assert headline.endswith("ranks no better than chance for device tv")
    assert "Next: Check that device tv is in the training data" in told


@pytest.mark.parametrize(("readers", "is_warned"), [(20, True), (1, False)])
def test_a_device_with_few_readers_is_not_passed_over_for_a_healthy_one(
    page, tmp_path, readers, is_warned
):
    rows = scores(800, cold=1.5, heavy=1.5, tv=0)
    rows = rows[(rows["device"] != "tv") | (rows["user_id"] < 5 * readers)]
    audit(tmp_path, rows, by="device", out=tmp_path / "report")
    headline, _ = banner(page, tmp_path / "report")
    assert (headline == "new.parquet seems to serve device tv far worse than the rest") == is_warned
    told = first_screen(page)
    assert re.search(rf"tv\b.* {readers} reader", told)
    assert not re.search("desktop|mobile|tablet", told)
    assert (
        page.locator("table", has_text="desktop")
        .locator("tbody th")
        .first.inner_text()
        .startswith("tv")
    )


@pytest.mark.parametrize(
    ("limit", "selected_by_option", "is_advised"),
    [(0.75, False, True), (0.9, False, False), (0.75, True, False)],
)
def test_a_hold_advises_another_checkpoint_only_if_it_would_pass_and_none_was_chosen(
    page, tmp_path, limit, selected_by_option, is_advised
):
    evaluation = trained([(1.2, 1.0), (0.5, 1.5)], judged=20, for_cold=10)
    evaluation.candidate.selected_by_option = selected_by_option
    told = told_of(page, evaluation, tmp_path, min_cold_auc=limit)
    assert ("--max-heavy-loss" in told, "--ranker" in told) == (is_advised, not is_advised)
    assert ("Step 10 would pass" in told) == is_advised


@pytest.mark.parametrize("users", [80, 200])
def test_a_model_near_chance_is_told_to_use_the_ranker_and_not_more_days(page, tmp_path, users):
    evaluation = trained([(0.08, 0.08)], judged=10, users=users)
    selected = evaluation.candidate.selected
    assert (
        0.5 < selected.overall.auc < 0.55
        and selected.cold.auc_interval[0] < 0.55 < selected.cold.auc_interval[1]
    )
    told = told_of(page, evaluation, tmp_path, min_cold_auc=0.55)
    assert "train with --ranker" in told and "more days" not in told


def test_with_no_gate_no_limit_is_made_of_the_models_own_score(page, tmp_path):
    steps = set()
    for skill in (0.5, 1.5):
        audit(tmp_path, scores(400, skill, skill), out=tmp_path / "report")
        steps.add(re.search("Next: .*", banner(page, tmp_path / "report")[1])[0])
    [step] = steps
    assert "--baseline" in step and "--min-cold-auc" not in step


def test_reversed_scores_are_worse_than_chance(page, tmp_path):
    audit(tmp_path, scores(400, -1, -1), out=tmp_path / "report")
    headline, told = banner(page, tmp_path / "report")
    assert headline == "new.parquet ranks worse than chance"
    assert re.search(r"AUC 2\d\.", told) and "Next: These scores look reversed" in told
    assert "no better than chance" not in page.locator("main").inner_text()


def test_the_chart_marks_the_step_that_is_judged_though_another_is_best_on_test(page, tmp_path):
    evaluation = trained([(0.5, 0.5), (0.8, 0.8), (1.5, 1.5)], judged=20, for_cold=10)
    assert evaluation.candidate.best_overall_step == evaluation.candidate.best_cold_step == 30
    told_of(page, evaluation, tmp_path)
    chart = page.get_by_label("AUC of cold readers at each checkpoint")

    def middle(locator):
        box = locator.bounding_box()
        return box["x"] + box["width"] / 2

    for mark, step in (
        ("the judged checkpoint", "20"),
        ("the one for cold readers", "10"),
    ):
        tick = chart.locator("[id^=xtick]").get_by_text(step, exact=True)
        assert middle(chart.locator(f"[id='{mark.replace(' ', '-')}']")) == pytest.approx(
            middle(tick), abs=2
        )
        assert mark in chart.text_content()


def test_the_first_screen_says_when_the_report_was_made(audits, page):
    made = re.search(r"Made on (\S+) at (\S+) UTC", banner(page, audits["hold"])[1])
    written = datetime.fromtimestamp((audits["hold"] / "report.html").stat().st_mtime, UTC)
    assert abs(written - datetime.fromisoformat(f"{made[1]}T{made[2]}Z")) < timedelta(minutes=2)
