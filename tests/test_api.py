"""`bigfair.api`, as a notebook or a scheduler calls it."""

import json

import pyarrow as pa
import pytest

from bigfair import Recommender, api
from support import bigfair, scores_table


def test_each_result_is_the_next_calls_argument(dataset, tiny, tmp_path):
    counted = api.stats(dataset)
    assert counted.to_dict() == bigfair("stats", dataset, "--json").json()
    settings = {"config": tiny[1], "backbone": tiny[3], "max_steps": 2, "clip_norm": 0.5}
    run = api.score(api.train(counted, tmp_path / "run", **settings))
    assert run.to_dict()["settings"]["clip_norm"] == 0.5
    result = api.evaluate(run, by="day", history_buckets=[0, 5], out=tmp_path / "report")
    flags = ["--by", "day", "--history-buckets", "0,5", "--json"]
    assert result.to_dict() == bigfair("evaluate", tmp_path / "run", *flags).json()
    flat = api.audit(scores=api.predict(run, tmp_path / "scores.parquet"))
    aucs = [
        each.to_dict()["runs"][0]["checkpoints"][-1]["overall"]["auc"] for each in (flat, result)
    ]
    assert aucs[0] == pytest.approx(aucs[1])
    model = api.promote(api.export(run, tmp_path / "model"), to=tmp_path / "production")
    assert api.recommend(model, top=2) == Recommender.load(model).recommend(top=2)
    for each in (counted, run, result):
        assert "<table>" in each._repr_html_()
    with pytest.raises(api.InputError, match=r"^there is no setting epoch\. Did you mean epochs"):
        api.train(dataset, tmp_path / "other", epoch=1)


def test_a_table_in_memory_is_audited_as_its_file_is(tmp_path):
    frame = scores_table(users=200).rename(columns={"score": "p"}).assign(device="<b>phone")
    frame.to_parquet(tmp_path / "scores")
    flags = ["--column", "score=p", "--by", "device", "--json"]
    expected = bigfair("audit", "--scores", tmp_path / "scores", *flags).json() | {"data": "scores"}
    for table in (frame, frame.astype({"device": "category"}), pa.Table.from_pandas(frame)):
        result = api.audit(scores=table, column={"score": "p"}, by="device")
        assert result.to_dict() == expected
    assert "&lt;b&gt;phone" in result._repr_html_()
    with pytest.raises(api.InputError, match=r"^scores\b"):
        api.audit(scores=frame)
    with pytest.raises(api.InputError, match="each column has one type"):
        api.audit(scores=frame.assign(p=[1, *["a"] * (len(frame) - 1)]))


def test_a_failed_gate_raises_with_the_figures_and_leaves_the_report(tmp_path):
    with pytest.raises(api.GateError, match="min-cold-auc") as failure:
        api.audit(scores=scores_table(users=200), min_cold_auc=0.99, out=tmp_path)
    assert failure.value.result.decision == "hold"
    assert failure.value.result.to_dict() == json.loads((tmp_path / "metrics.json").read_text())


@pytest.mark.slow
def test_a_run_and_its_evaluation_reach_mlflow(runs, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow", reason="MLflow is optional, and is not installed")
    monkeypatch.chdir(tmp_path)
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    run, result = api.score(runs[1]), api.evaluate(runs, by="day", out=tmp_path / "report")
    logged = mlflow.get_run(run_id := api.log_to_mlflow(run, result)).data
    assert logged.params["drop_ratio"] == "0.5"
    assert logged.metrics["test/cold_auc"] == result.evaluation.candidate.selected.cold.auc
    client = mlflow.MlflowClient()
    assert len(client.get_metric_history(run_id, "train/click_loss")) == 30
    assert {each.path for each in client.list_artifacts(run_id)} == {"metrics.json", "report.html"}
