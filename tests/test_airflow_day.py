"""Which day the DAG asks for. tests/jobs/nightly runs it under a real Airflow, where there is one."""

import runpy
import sys
from datetime import datetime
from types import SimpleNamespace

import pytest

from support import ROOT

YESTERDAY, TONIGHT = datetime(2024, 3, 8, 2), datetime(2024, 3, 9, 2)


@pytest.mark.parametrize(
    ("logical", "end"), [(YESTERDAY, TONIGHT), (TONIGHT, TONIGHT), (None, None)]
)
def test_it_takes_in_yesterday_under_either_timetable_and_by_hand(
    logical, end, tmp_path, monkeypatch
):
    run = SimpleNamespace(logical_date=logical, data_interval_end=end, run_after=TONIGHT)
    sdk = SimpleNamespace(
        dag=lambda **_: lambda function: function,
        task=lambda **_: lambda function: lambda: function(run),
        AirflowFailException=Exception,
    )
    for name in ("airflow", "airflow.sdk", "airflow.sdk.exceptions"):
        monkeypatch.setitem(sys.modules, name, sdk)
    (program := tmp_path / ".venv/bin/bigfair").parent.mkdir(parents=True)
    program.write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n')
    program.chmod(0o755)
    monkeypatch.setenv("BIGFAIR_CHECKOUT", str(tmp_path))
    runpy.run_path(str(ROOT / "deploy/airflow_dag.py"))
    assert (tmp_path / "asked").read_text().endswith("--day 2024-03-09\n")
