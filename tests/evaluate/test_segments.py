"""Segments, baselines and what gets shown, from one flat table, against plain loops."""

import numpy as np
import pandas as pd
import pytest

from support import bigfair, refused, scores_table

START = pd.Timestamp("2024-03-01")


@pytest.fixture(scope="module")
def table():
    """Mobile readers are served worse, a few are logged out, and low news ids score higher."""
    rows, rng = scores_table(users=400), np.random.default_rng(1)
    impression = rows.impression_id.to_numpy()
    rows["device"] = np.array(["desktop", "mobile", "tablet", None])[
        rng.integers(4, size=800)[impression]
    ]
    rows["news_id"] = np.concatenate([rng.choice(200, 5, replace=False) for _ in range(800)])
    rows["score"] -= 1.5 * rows.clicked * (rows.device == "mobile") + rows.news_id / 100
    rows["time"] = START + pd.to_timedelta(5 * impression, "min")
    rows["user_id"] = rows.user_id.astype("Int64").mask(rows.user_id % 20 == 0)
    return rows


def audit(rows, folder, *flags, status=0):
    rows.to_parquet(folder / "scores.parquet")
    return bigfair(
        "audit", "--scores", folder / "scores.parquet", *flags, "--json", status=status
    ).json()


def by_impression(rows):
    aucs = {}
    for impression, own in rows.groupby("impression_id"):
        scores, clicked = own.score.to_numpy(), own.clicked.to_numpy() == 1
        aucs[impression] = np.mean(scores[clicked, None] > scores[~clicked])
    return rows.groupby("impression_id").first().assign(auc=pd.Series(aucs))


def test_each_value_equals_a_plain_loop(table, tmp_path):
    flags = ["--by", "device", "--by", "day", "--by", "logged_out"]
    evaluation, looped = audit(table, tmp_path, *flags), by_impression(table)
    groups = {
        "device": looped.device.fillna("(unknown)"),
        "day": looped.time.dt.strftime("%F"),
        "logged_out": looped.user_id.isna().map({True: "true", False: "false"}),
    }
    for name, values in evaluation["runs"][0]["segments"].items():
        assert {value["value"] for value in values} == set(groups[name])
        for value in values:
            own, rest = (looped[(groups[name] == value["value"]) == side] for side in (True, False))
            users, cold = own.user_id.nunique(), own[own.history_length <= 5].user_id.nunique()
            assert (value["impressions"], value["users"]) == (len(own), users)
            assert value["cold_share"] == (cold / users if users else None)
            others = rest.user_id.nunique()
            cold_others = rest[rest.history_length <= 5].user_id.nunique()
            assert value["rest_cold_share"] == (cold_others / others if others else None)
            assert value["auc"] == pytest.approx(own.auc.mean())
            assert value["against_rest"]["difference"] == pytest.approx(
                own.auc.mean() - rest.auc.mean()
            )
    outcomes = {
        v["value"]: v["against_rest"]["outcome"]
        for v in evaluation["runs"][0]["segments"]["device"]
    }
    assert [value for value, outcome in outcomes.items() if outcome == "worse"] == ["mobile"]
    assert (evaluation["first_day"], evaluation["last_day"]) == ("2024-03-01", "2024-03-03")


def test_logged_out_impressions_are_counted_apart_and_never_as_users(table, tmp_path):
    [run], looped = audit(table, tmp_path)["runs"], by_impression(table)
    overall, anonymous = run["checkpoints"][0]["overall"], looped[looped.user_id.isna()]
    assert (overall["impressions"], overall["users"], overall["logged_out_impressions"]) == (
        800,
        380,
        40,
    )
    assert (run["logged_out"]["auc"], run["segments"]) == (pytest.approx(anonymous.auc.mean()), {})
    all_cold_logged_out = table.assign(user_id=table.user_id.mask(table.history_length <= 5))
    assert audit(all_cold_logged_out, tmp_path)["verdicts"][0]["outcome"] == "unknown"
    few = scores_table(12).assign(user_id=lambda rows: rows.user_id.mask(rows.user_id == 0))
    assert audit(few, tmp_path)["runs"][0]["logged_out"]["impressions"] == 2


def test_only_rare_values_are_pooled(tmp_path):
    rows = scores_table(users=1000)
    rows["city"] = np.where(rows.user_id < 800, rows.user_id // 20, rows.user_id)
    values = audit(rows, tmp_path, "--by", "city")["runs"][0]["segments"]["city"]
    assert [value["impressions"] for value in values] == [40] * 40 + [400]
    assert (values[-1]["value"], values[-1]["pooled_values"]) == ("(other)", 200)
    assert [value["value"] for value in values[:4]] == ["0", "1", "2", "3"]


def test_a_value_is_the_same_however_the_table_was_saved(table, tmp_path):
    rows = table.assign(
        paying=table.impression_id % 2 == 0,
        tier=(table.impression_id % 3).mask(table.impression_id % 7 == 0),
        region=np.where(table.impression_id % 2, "NA", "EU"),
    )
    flags = ["--by", "paying", "--by", "tier", "--by", "region"]
    [clean] = audit(rows, tmp_path, *flags)["runs"]
    rows.rename(columns=str.upper).sample(frac=1, random_state=0).to_csv(
        tmp_path / "a.csv", sep=";", decimal=","
    )
    [saved] = bigfair("audit", "--scores", tmp_path / "a.csv", *flags, "--json").json()["runs"]
    assert (saved["segments"], saved["variety"]) == (clean["segments"], clean["variety"])
    assert [[value["value"] for value in values] for values in clean["segments"].values()] == [
        ["false", "true"],
        ["0", "1", "2", "(unknown)"],
        ["EU", "NA"],
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--by", "devise"], "Did you mean device?"),
        (["--by", "news_id"], "has several values of news_id"),
        (["--by", "day"], "needs a time in every row"),
        ([f"--by=c{n}" for n in range(11)], "past the limit of 10"),
    ],
)
def test_a_wrong_segment_is_named(table, tmp_path, flags, cause):
    table.drop(columns="time").to_csv(tmp_path / "a.csv")
    assert cause in refused("audit", "--scores", tmp_path / "a.csv", *flags)


@pytest.mark.parametrize("has_published", [False, True])
def test_what_gets_shown_equals_a_plain_loop(table, tmp_path, has_published):
    first_seen = table.groupby("news_id").time.transform("min")
    if has_published:
        first_seen = START - pd.to_timedelta(table.news_id, "h")
        table = table.assign(published=first_seen)
    variety = audit(table, tmp_path)["runs"][0]["variety"]
    aged = table.assign(age=(table.time - first_seen) / pd.Timedelta("1h"))
    cold = aged.history_length <= 5
    for found, rows in (
        (variety, aged),
        (variety["cold"], aged[cold]),
        (variety["heavy"], aged[~cold]),
    ):
        top = rows.sort_values("score").groupby("impression_id").tail(3)
        assert found["coverage"] == top.news_id.nunique() / rows.news_id.nunique()
        assert found["concentration"] == top.news_id.value_counts()[:10].sum() / len(top)
        assert found["median_age_hours"] == pytest.approx(top.age.median(), rel=0.01)
    assert audit(table.drop(columns="news_id"), tmp_path)["runs"][0]["variety"] is None


def test_ties_fall_the_same_way_in_any_order_of_rows(table, tmp_path):
    tied = table.assign(score=np.where(table.news_id % 2, 0.5, -np.inf))
    one, other = (audit(rows, tmp_path) for rows in (tied, tied[::-1]))
    assert (one["runs"], one["examples"]) == (other["runs"], other["examples"])


def test_examples_are_rankings_of_real_impressions(table, tmp_path):
    examples = audit(table, tmp_path)["examples"]
    assert [example["bucket"] for example in examples] == ["cold", "cold", "heavy", "heavy"]
    real = [
        (
            rows.history_length.iloc[0],
            [
                {"title": str(row.news_id), "rank": rank, "clicked": bool(row.clicked)}
                for rank, row in enumerate(rows.itertuples(), 1)
                if rank <= 3 or row.clicked
            ],
        )
        for _, rows in table.sort_values("score", ascending=False).groupby("impression_id")
    ]
    assert all((each["history_length"], each["rankings"][0]["news"]) in real for each in examples)


def test_articles_are_shown_by_their_titles_where_the_table_has_them(table, tmp_path):
    titles = ("Story " + table.news_id.astype(str)).mask(table.news_id % 2 == 0)
    frequent = audit(table.assign(Title=titles), tmp_path)["runs"][0]["variety"]["most_frequent"]
    ids = [int(news["news_id"]) for news in frequent]
    assert [news["title"] for news in frequent] == [f"Story {n}" if n % 2 else str(n) for n in ids]


@pytest.mark.parametrize(
    "columns",
    [["news_id"], ["user_id", "clicked", "history_length"], ["news_id", "user_id", "clicked"]],
)
def test_a_baseline_is_paired_on_the_same_impressions_and_gated(table, tmp_path, columns):
    old = table.assign(score=table.score + 1.5 * table.clicked * (table.device == "mobile"))
    old[["impression_id", "score", *columns]].sample(frac=1, random_state=0).to_csv(
        tmp_path / "old.csv"
    )
    flags = ["--baseline", tmp_path / "old.csv", "--by", "device"]
    evaluation = audit(
        table, tmp_path, *flags, "--max-auc-drop", 0.5, "--max-segment-drop", 0.01, status=3
    )
    change = by_impression(table).auc - by_impression(old).auc
    on_mobile = change[by_impression(table).device == "mobile"].mean()
    assert [run["name"] for run in evaluation["runs"]] == ["old.csv", "scores.parquet"]
    assert evaluation["comparisons"][0]["overall"]["difference"] == pytest.approx(change.mean())
    against = {
        v["value"]: v["against_baseline"] for v in evaluation["runs"][1]["segments"]["device"]
    }
    assert against["mobile"]["difference"] == pytest.approx(on_mobile)
    assert (against["mobile"]["outcome"], against["desktop"]["outcome"]) == ("worse", "none")
    assert [gate["passed"] for gate in evaluation["gates"]] == [True, True, True, False]
    assert (
        f"scores.parquet's AUC for device mobile, its worst, is {-100 * on_mobile:.2f} points lower"
        in evaluation["reason"]
    )
    assert (evaluation["runs"][0]["variety"] is None) == ("news_id" not in columns)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rows: rows[rows.impression_id != 7], "as in impression 7."),
        (lambda rows: pd.concat([rows, rows[:1]]), "as in impression 0."),
        (lambda rows: rows.assign(news_id=rows.news_id + 1), "same data"),
        (lambda rows: rows.assign(clicked=1 - rows.clicked), "same data"),
        (lambda rows: rows[["impression_id", "score"]], "cannot be paired"),
    ],
)
def test_a_baseline_on_other_data_is_refused(table, tmp_path, change, cause):
    table.to_csv(tmp_path / "new.csv")
    change(table).to_csv(tmp_path / "old.csv")
    assert cause in refused(
        "audit", "--scores", tmp_path / "new.csv", "--baseline", tmp_path / "old.csv"
    )


def test_concentration_is_gated(table, tmp_path):
    share = audit(table, tmp_path)["runs"][0]["variety"]["concentration"]
    assert audit(table, tmp_path, f"--max-concentration={share}")["decision"] == "ship"
    held = audit(table, tmp_path, f"--max-concentration={share - 1e-9}", status=3)
    assert f"ten articles take {share:.1%}" in held["reason"]
