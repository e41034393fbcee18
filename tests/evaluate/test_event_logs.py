"""From an event log's segments and positions, through the ETL and a run, to the report and the flat table."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from bigfair.store import Dataset
from bigfair.store.scores import row_groups
from support import bigfair, refused

START = pd.Timestamp("2024-03-01", tz="UTC")
ON_SPARK = ["--master", "local[2]"]
IMPRESSIONS, LENGTH = 3_000, 5  # of the log with positions


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Five days, in a file each. A tenth of the readers are logged out."""
    folder, rng = tmp_path_factory.mktemp("log"), np.random.default_rng(0)
    impression = np.repeat(np.arange(600), 4)
    users = rng.integers(100, size=600)
    events = pd.DataFrame(
        {
            "impression_id": impression.astype(str),
            "user_id": np.where(users < 10, None, users.astype(str))[impression],
            "news_id": np.concatenate([rng.choice(50, 4, replace=False) for _ in users]).astype(
                str
            ),
            "time": START + pd.to_timedelta(12 * impression, "min"),
            "clicked": np.tile([1, 0, 0, 0], 600),
            "device": rng.choice(np.array(["mobile", "desktop", None]), 600)[impression],
            "paying": (users % 2 == 0)[impression],
        }
    )
    (folder / "events").mkdir()
    for day, rows in events.groupby(events.time.dt.day):
        rows.sample(frac=1, random_state=0).to_csv(folder / "events" / f"{day}.csv", index=False)
    news = pd.DataFrame({"news_id": np.arange(50).astype(str)})
    news["title"] = "the best pasta " + news.news_id
    news["published"] = (START - pd.to_timedelta(news.index, "D")).where(news.index < 25)
    news.to_csv(folder / "news.csv", index=False)
    return folder, events, news


def etl(folder, backbone, out, *flags):
    tables = ["--events", folder / "events", "--news", folder / "news.csv"]
    return [
        "etl",
        "events",
        *tables,
        "--out",
        out,
        "--tokenizer",
        backbone,
        "--test-days=2",
        *flags,
    ]


def build(folder, backbone, tiny, *segments):
    """The log in this folder gets a dataset, a run and its scores. Returns what the ETL said."""
    told = bigfair(
        *etl(folder, backbone, folder / "dataset", *(f"--segment={s}" for s in segments))
    )
    flags = [*tiny, "--max-steps", 2, "--popularity"]
    bigfair("train", folder / "dataset", "--out", folder / "run", *flags)
    bigfair("score", folder / "run")
    bigfair("predict", folder / "run", "--out", folder / "scores.parquet")
    return told


@pytest.fixture(scope="module")
def run(log, backbone, tiny):
    build(log[0], backbone, tiny, "device", "paying")
    return log[0] / "run"


@pytest.fixture(scope="module")
def flat(run):
    return pd.read_parquet(run.parent / "scores.parquet")


def test_the_flat_table_is_the_log_with_scores(log, flat):
    tested = log[1][log[1].time.dt.day > 3].assign(
        paying=lambda rows: rows.paying.map(str).str.lower()
    )
    assert list(flat) == [
        *("impression_id", "user_id", "news_id", "time", "score", "clicked", "history_length"),
        *("device", "paying"),
    ]
    ours, theirs = (
        rows[list(tested)].sort_values(["impression_id", "news_id"]) for rows in (flat, tested)
    )
    assert ours.values.tolist() == theirs.values.tolist()


def test_evaluate_gives_the_segments_that_audit_and_a_loop_give(run, flat):
    flags = ["--by", "device", "--by", "paying", "--by", "day", "--json"]
    [ours] = bigfair("evaluate", run, *flags).json()["runs"]
    [audited] = bigfair("audit", "--scores", run.parent / "scores.parquet", *flags).json()["runs"]
    assert (ours["segments"], ours["logged_out"]) == (audited["segments"], audited["logged_out"])
    assert ours["variety"]["concentration"] == audited["variety"]["concentration"]
    mobile = flat[flat.device == "mobile"].groupby("impression_id")
    looped = np.mean([roc_auc_score(rows.clicked, rows.score) for _, rows in mobile])
    assert {v["value"]: v["auc"] for v in ours["segments"]["device"]}["mobile"] == pytest.approx(
        looped
    )


def test_age_runs_from_published_or_else_from_the_first_view_in_any_split(log, run, flat):
    _, events, news = log
    first_seen = news.set_index("news_id").published.fillna(events.groupby("news_id").time.min())
    top = flat.sort_values("score").groupby("impression_id").tail(3)
    hours = (top.time - top.news_id.map(first_seen)) / pd.Timedelta("1h")
    [measured] = bigfair("evaluate", run, "--json").json()["runs"]
    assert measured["variety"]["median_age_hours"] == pytest.approx(hours.median(), rel=0.02)


@pytest.mark.slow
def test_an_outside_baseline_gives_the_same_on_spark_and_through_audit(run, flat, tmp_path):
    old = flat.assign(p=np.random.default_rng(0).normal(flat.clicked))[
        ["impression_id", "news_id", "p"]
    ]
    old.sample(frac=1, random_state=0).to_csv(tmp_path / "old.csv")
    flags = ["--baseline", tmp_path / "old.csv", "--column", "score=p", "--by", "device", "--json"]
    flags += ["--max-auc-drop", 0.01]
    evaluation = bigfair("evaluate", run, *flags, status=3).json()
    assert evaluation == bigfair("evaluate", run, *flags, *ON_SPARK, status=3).json()
    assert ([each["name"] for each in evaluation["runs"]], evaluation["decision"]) == (
        ["old.csv", "run"],
        "hold",
    )
    assert [[r["run"] for r in each["rankings"]] for each in evaluation["examples"]] == [
        ["run", "old.csv"]
    ] * 4
    scores = run.parent / "scores.parquet"
    for inputs in ([run.parent / "dataset", scores], ["--scores", scores]):
        audited = bigfair("audit", *inputs, *flags, status=3).json()
        assert audited["comparisons"] == [evaluation["comparisons"][0] | {"run": "scores.parquet"}]
        assert audited["runs"][1]["segments"] == evaluation["runs"][1]["segments"]


def test_popularity_alone_gets_a_verdict(run):
    evaluation = bigfair("evaluate", run, "--json").json()
    [result], alone = evaluation["runs"], evaluation["popularity_alone"]
    own = next(each for each in result["checkpoints"] if each["step"] == result["selected_step"])
    assert (
        result["against_popularity"]["cold"]["difference"]
        == own["cold"]["auc"] - alone["cold"]["auc"]
    )
    assert any("popularity alone" in verdict["sentence"] for verdict in evaluation["verdicts"])


def test_a_segment_that_is_not_there_is_named(log, backbone, run, tmp_path):
    assert "Did you mean device?" in refused(
        *etl(log[0], backbone, tmp_path / "a", "--segment", "devise")
    )
    assert "It has: device, paying, day, logged_out" in refused("evaluate", run, "--by", "city")


@pytest.mark.slow
def test_a_segment_can_be_added_to_a_nightly_dataset_and_is_then_kept(log, backbone, run, tmp_path):
    bigfair(*etl(log[0], backbone, tmp_path, "--until", "2024-03-05", "--segment", "paying"))
    added = bigfair(*etl(log[0], backbone, tmp_path, "--segment", "device"))
    assert "days before 2024-03-03 are settled" in added.err
    nightly, whole = Dataset.open(tmp_path), Dataset.open(run.parent / "dataset")
    assert nightly.manifest.noted == whole.manifest.noted
    groups = (row_groups(each.location, each.manifest.parts) for each in (nightly, whole))
    for ours, theirs in zip(*groups, strict=True):
        assert ours.segments(["paying"]) == theirs.segments(["paying"])
        if ours.part.day.day >= 3:
            assert ours.segments(["device"]) == theirs.segments(["device"])
        else:
            assert ours.segments(["device"])["device"].null_count == ours.rows


@pytest.fixture(scope="module")
def placed(tmp_path_factory, backbone, tiny):
    """A log with positions, and with a column that varies within impressions."""
    folder, rng = tmp_path_factory.mktemp("positions"), np.random.default_rng(0)
    impression = np.repeat(np.arange(IMPRESSIONS), LENGTH)
    position = np.tile(np.arange(1, LENGTH + 1), IMPRESSIONS)
    events = pd.DataFrame(
        {
            "impression_id": impression,
            "user_id": rng.integers(300, size=IMPRESSIONS)[impression],
            "news_id": rng.random((IMPRESSIONS, 60)).argsort(1)[:, :LENGTH].ravel(),
            "time": pd.Timestamp("2024-03-01") + pd.to_timedelta(140 * impression, "s"),
            "position": position,
            "shuffled": impression % 2 == 0,
            "clicked": rng.random(len(position)) < 0.4 / position,
            "slot": np.where(position == 1, "lead", "list"),
            "device": np.where(position == 3, "mobile", ""),
        }
    )
    halves = [events[: len(events) // 2], events[len(events) // 2 :].sample(frac=1, random_state=0)]
    (folder / "events").mkdir()
    pd.concat(halves).to_csv(folder / "events" / "all.csv", index=False)
    news = pd.DataFrame({"news_id": range(60), "title": [f"the best pasta {n}" for n in range(60)]})
    news.to_csv(folder / "news.csv", index=False)
    return folder, events, build(folder, backbone, tiny, "slot", "device")


@pytest.mark.slow
def test_a_segment_that_varies_within_an_impression_is_named_and_passes_no_gate(placed):
    folder, _, told = placed
    assert f"{IMPRESSIONS:,}" in next(
        line for line in (told.out + told.err).splitlines() if "several values" in line
    )
    dataset = Dataset.open(folder / "dataset")
    for group in row_groups(dataset.location, dataset.manifest.parts):
        values = group.segments(["slot", "device"]).to_pydict()
        assert (set(values["slot"]), set(values["device"])) == ({"(mixed)"}, {"mobile"})
    gated = ["evaluate", folder / "run", folder / "run", "--by", "slot", "--max-segment-drop", 0.5]
    assert "varies within most impressions" in bigfair(*gated, status=2).err


@pytest.mark.slow
def test_a_run_gets_the_figures_of_its_flat_table_in_process_and_on_spark(placed):
    folder, events, _ = placed
    command = ["evaluate", folder / "run", "--by", "day", "--json"]
    evaluation = bigfair(*command).json()
    assert bigfair(*command, *ON_SPARK).json() == evaluation
    effect, [run] = evaluation["position_effect"], evaluation["runs"]
    assert effect["clicks"] == (events.clicked & events.shuffled).sum()

    scores = folder / "scores.parquet"
    given = ",".join(map(str, effect["looks"]))
    selected = next(each for each in run["checkpoints"] if each["step"] == run["selected_step"])
    for inputs in (["--scores", scores, "--position-effect", given], [folder / "dataset", scores]):
        [audited] = bigfair("audit", *inputs, "--json").json()["runs"]
        assert audited["checkpoints"][0]["overall"] == selected["overall"]
    [plain] = bigfair("audit", "--scores", scores, "--json").json()["runs"]
    assert plain["checkpoints"][0]["overall"]["auc"] != selected["overall"]["auc"]
    assert run["what_if"]["curve"][-1]["auc"] == pytest.approx(selected["heavy"]["auc"])
