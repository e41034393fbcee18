"""The DAG under a real Airflow, which lives in an environment of its own."""

import json
import os
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from support import BIN, ROOT, finish, start, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("airflow")


@pytest.fixture(scope="module")
def airflow(home):
    if not (program := shutil.which("airflow")):
        pytest.skip("Airflow is not on PATH")
    (home / "dags").mkdir()
    shutil.copy(ROOT / "deploy/airflow_dag.py", home / "dags")
    variables = {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__SCHEDULER__CATCHUP_BY_DEFAULT": "true",
        "BIGFAIR_CHECKOUT": str(ROOT),
        "PATH": os.pathsep.join([str(Path(program).parent), str(BIN), os.environ["PATH"]]),
    }
    finish(start(program, "db", "migrate", **variables))

    def started(nights, *command, spark="exit 0"):
        night = str(nights.file(spark=spark))
        return start(program, *command, **variables, BIGFAIR_NIGHT_FILE=night)

    return started


def test_a_night_that_is_held_back_is_not_retried_and_no_day_is_caught_up(airflow, home, nights):
    finish(airflow(nights, "dags", "test", "bigfair_nightly", "2024-03-09", spark="exit 3"), None)
    [step] = nights.steps()
    assert step.endswith("--until=2024-03-09 --check")
    with closing(sqlite3.connect(home / "airflow.db")) as records:
        [(dag,), *_] = records.execute("select data from serialized_dag")
        assert json.loads(dag)["dag"]["catchup"] is False
        assert ("failed", 1) in records.execute("select state, try_number from task_instance")


def test_a_signal_to_the_tasks_process_alone_stops_the_nights_steps(airflow, nights):
    pid = nights.folder / "pid"
    deaf = f"sleep 300 & echo $! >{pid}.new; mv {pid}.new {pid}; wait"
    task = airflow(
        nights, "tasks", "test", "bigfair_nightly", "from_events_to_production", spark=deaf
    )
    wait_for(lambda: pid.exists() or task.poll() is not None)
    step = psutil.Process(int(pid.read_text()))
    task.send_signal(signal.SIGTERM)
    finish(task, None, timeout=60)
    assert not step.is_running() or step.status() == psutil.STATUS_ZOMBIE
