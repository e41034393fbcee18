"""A log with positions, and with a column that varies within impressions, through to the gates."""

import numpy as np
import pandas as pd
import pytest

from bigfair.store import Dataset
from bigfair.store.scores import row_groups
from support import bigfair

pytestmark = pytest.mark.slow

IMPRESSIONS, LENGTH = 3_000, 5


@pytest.fixture(scope="module")
def built(tmp_path_factory, backbone, tiny):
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
    pd.concat(halves).to_csv(folder / "events.csv", index=False)
    news = pd.DataFrame({"news_id": range(60), "title": [f"the best pasta {n}" for n in range(60)]})
    news.to_csv(folder / "news.csv", index=False)
    tables = ["--events", folder / "events.csv", "--news", folder / "news.csv"]
    flags = ["--tokenizer", backbone, "--test-days", 2, "--segment", "slot", "--segment", "device"]
    told = bigfair("etl", "events", *tables, "--out", folder / "dataset", *flags)
    bigfair(
        "train",
        folder / "dataset",
        "--out",
        folder / "run",
        *tiny,
        "--max-steps",
        2,
        "--popularity",
    )
    return folder, events, told


def test_a_segment_that_varies_within_an_impression_is_named_and_passes_no_gate(built):
    folder, _, told = built
    assert f"{IMPRESSIONS:,}" in next(
        line for line in (told.out + told.err).splitlines() if "several values" in line
    )
    dataset = Dataset.open(folder / "dataset")
    for group in row_groups(dataset.location, dataset.manifest.parts):
        values = group.segments(["slot", "device"]).to_pydict()
        assert (set(values["slot"]), set(values["device"])) == ({"(mixed)"}, {"mobile"})
    gated = ["evaluate", folder / "run", folder / "run", "--by", "slot", "--max-segment-drop", 0.5]
    assert "varies within most impressions" in bigfair(*gated, status=2).err


def test_a_run_gets_the_figures_of_its_flat_table_in_process_and_on_spark(built):
    folder, events, _ = built
    command = ["evaluate", folder / "run", "--by", "day", "--json"]
    evaluation = bigfair(*command).json()
    assert bigfair(*command, "--master", "local[2]").json() == evaluation
    effect, [run] = evaluation["position_effect"], evaluation["runs"]
    assert effect["clicks"] == (events.clicked & events.shuffled).sum()

    bigfair("predict", folder / "run", "--out", scores := folder / "scores.parquet")
    given = ",".join(map(str, effect["looks"]))
    selected = next(each for each in run["checkpoints"] if each["step"] == run["selected_step"])
    for inputs in (["--scores", scores, "--position-effect", given], [folder / "dataset", scores]):
        [audited] = bigfair("audit", *inputs, "--json").json()["runs"]
        assert audited["checkpoints"][0]["overall"] == selected["overall"]
    [plain] = bigfair("audit", "--scores", scores, "--json").json()["runs"]
    assert plain["checkpoints"][0]["overall"]["auc"] != selected["overall"]["auc"]
    assert run["what_if"]["curve"][-1]["auc"] == pytest.approx(selected["heavy"]["auc"])
