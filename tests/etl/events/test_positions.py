"""Positions in `etl events`, against a plain reading of the same logs."""

import random
from datetime import UTC, datetime, timedelta
from statistics import fmean

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from bigfair import api
from bigfair.core.errors import InputError
from bigfair.core.metrics import PositionEffect
from bigfair.core.spark import spark_session
from bigfair.signals.totals import view_weights
from bigfair.store.scores import row_groups
from popularity_oracle import DELAY, View, signals_at
from support import bigfair, files_below, impressions_of

START = datetime(2024, 3, 1, tzinfo=UTC)
IDS = [f"N{number}" for number in range(20)]
DAYS = 4


def generated(lists=1_200, unknown=0.02):
    """Rows in no order. Every other list is shuffled, and a few rows do not know their position."""
    chance, rows = random.Random(0), []
    for number in range(lists):
        time = START + timedelta(minutes=chance.randrange(DAYS * 1_440))
        shared = {"user_id": f"U{number % 90}", "impression_id": f"I{number}", "time": time}
        for place, news_id in enumerate(chance.sample(IDS, 5), 1):
            own = {"news_id": news_id, "clicked": chance.random() < 0.8 / place}
            position = place if chance.random() >= unknown else None
            rows.append(shared | own | {"position": position, "shuffled": number % 2 == 0})
    chance.shuffle(rows)
    return rows


def write(file, rows):
    file.parent.mkdir(exist_ok=True)
    pyarrow.csv.write_csv(pa.Table.from_pylist(rows), file)
    return file


def without(names, rows):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def logged_positions(rows):
    return {(row["impression_id"], row["news_id"]): row["position"] or 0 for row in rows}


def stored_positions(dataset):
    ids, found = dataset.read_news()["news_id"].to_pylist(), {}
    for group in row_groups(dataset.location, dataset.manifest.parts):
        rows = group.read(["impression_id", "candidates"]).to_pylist()
        for row, positions in zip(rows, group.positions(), strict=True):
            for news, position in zip(row["candidates"], positions, strict=True):
                found[row["impression_id"], ids[news]] = position
    return found


@pytest.fixture(scope="module")
def build(tmp_path_factory, backbone):
    news = tmp_path_factory.mktemp("news") / "news.csv"
    news.write_text("news_id,title\n" + "".join(f"{each},Pasta {each}\n" for each in IDS))

    def run(events, out, **options):
        return api.etl_events(events, news, out, test_days=1, tokenizer=str(backbone), **options)

    return run


def test_positions_are_kept_and_shuffled_lists_give_their_effect(build, tmp_path, capsys):
    rows = generated()
    from_zero = [row | {"position": row["position"] and row["position"] - 1} for row in rows]
    dataset = build(write(tmp_path / "log.csv", from_zero), tmp_path / "out", segment="position")
    assert "counts positions from 0" in capsys.readouterr().err
    assert stored_positions(dataset) == logged_positions(rows)
    assert dataset.manifest.segments == ["position"]

    effect = dataset.manifest.position_effect
    assert effect.clicks == sum(r["clicked"] and r["shuffled"] for r in rows if r["position"])
    assert effect.looks[:5] == pytest.approx([1 / place for place in range(1, 6)], abs=0.05)
    assert (
        f"from {effect.clicks:,} clicks in shuffled lists" in bigfair("stats", tmp_path / "out").out
    )

    # Popularity counts a view for its chance of a look, against that of the average view.
    average = fmean(effect.looks[row["position"] - 1] for row in rows if row["position"])
    views = [
        View(row["news_id"], row["time"], row["clicked"] and row["time"], weight=weight)
        for row in rows
        for weight in [effect.looks[row["position"] - 1] / average if row["position"] else 1]
    ]
    for row in list(impressions_of(dataset, "test").values())[::20]:
        expected = [signals_at(row, news, views, DELAY)[:-2] for news in row["candidates"]]
        np.testing.assert_allclose(np.array(row["signals"])[:, :-2], expected, atol=4e-3)


def test_weights_of_views_stay_until_the_effect_has_clearly_changed():
    views, parse = np.array([100, 100, 50]), PositionEffect.parse
    first = view_weights(parse("1,0.5,0.25"), views, None)
    assert first.looks == pytest.approx(np.array([1, 0.5, 0.25]) / 0.65, abs=1e-3)
    assert view_weights(parse("1,0.52,0.24"), 3 * views, first) == first
    assert view_weights(parse("1,0.7,0.25"), views, first) != first
    assert view_weights(parse("1,0.7,0.25"), 0 * views, first) is None


@pytest.mark.slow
def test_nights_equal_one_run_and_a_given_effect_is_remembered(build, tmp_path):
    """With no unknown position, the average view is the same on every night."""
    rows = without(["shuffled"], generated(unknown=0))
    logs, out = tmp_path / "logs", tmp_path / "nightly"
    early = [row for row in rows if row["time"].day < DAYS]
    first = build(write(logs / "1.csv", early), out)
    assert first.manifest.position_effect is None
    assert bigfair("stats", out).out.count("their effect is not known") == 1

    given = build(logs, out, position_effect="1/position")
    assert given.manifest.position_effect.looks[:2] == (1, 0.5)
    assert build(logs, out).manifest.version == given.manifest.version == 2
    last = build(write(logs / "2.csv", [row for row in rows if row["time"].day == DAYS]), out)
    whole = build(logs, tmp_path / "whole", position_effect="1/position")
    assert last.manifest.position_effect == given.manifest.position_effect
    assert stored_positions(last) == stored_positions(whole) == logged_positions(rows)
    assert last.manifest.parts == whole.manifest.parts != first.manifest.parts

    # A small change counts no day again, and a large one all.
    assert build(logs, out, position_effect="1/position^1.02").manifest.parts == last.manifest.parts
    steep = build(logs, out, position_effect="1/position^2").manifest.parts
    assert not {part.signals for part in steep} & {part.signals for part in last.manifest.parts}

    api.etl_prune(out, keep=1)
    api.forget([out], users=write(tmp_path / "users.csv", [{"user_id": "U7"}]))
    kept = [row for row in rows if row["user_id"] != "U7"]
    assert stored_positions(api.stats(out)) == logged_positions(kept)
    assert build(logs, out, position_effect="estimate").manifest.position_effect is None


@pytest.mark.slow
@pytest.mark.parametrize("meaning", ["words", "the list's own place"])
def test_a_column_that_does_not_fit_changes_nothing(build, tmp_path, capsys, meaning):
    rows = without(["position", "shuffled"], generated(300))
    odd = [
        row | {"position": "top" if meaning == "words" else len(row["user_id"]), "shuffled": "all"}
        for row in rows
    ]
    plain = build(write(tmp_path / "plain.csv", rows), tmp_path / "plain")
    other = build(write(tmp_path / "odd.csv", odd), tmp_path / "odd")
    assert capsys.readouterr().err.count("is ignored") == 2
    assert other.manifest.parts == plain.manifest.parts
    assert "position" not in (tmp_path / "odd/manifest.json").read_text().replace(tmp_path.name, "")

    with pytest.raises(InputError, match="does not hold each article's place"):
        build(tmp_path / "odd.csv", tmp_path / "named", column={"position": "position"})
    with pytest.raises(InputError, match="--position-effect is 'steep'"):
        build(tmp_path / "odd.csv", tmp_path / "named", position_effect="steep")
    assert not files_below(tmp_path / "named")


@pytest.mark.slow
def test_a_frame_with_a_click_log_of_its_own_keeps_the_positions_of_its_views(build, tmp_path):
    rows = generated(300)
    views = [row | {"slot": row["position"]} for row in rows]
    frame = spark_session().createDataFrame(without(["clicked", "position"], views))
    clicks = without(["position", "impression_id"], [row for row in rows if row["clicked"]])
    clicks = write(tmp_path / "clicks.csv", clicks)
    dataset = build(frame, tmp_path / "out", clicks=clicks, column={"position": "slot"})
    assert stored_positions(dataset) == logged_positions(rows)
