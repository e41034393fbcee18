"""Databricks' /Volumes looks like a disk, but takes no appends and no writes in place."""

import pytest

from bigfair.core.errors import BigfairError
from bigfair.store import location
from bigfair.store.location import Location
from bigfair.store.ownership import LOCK_FILE, locked
from bigfair.train.states import MetricsLogger


@pytest.fixture
def volume(tmp_path, monkeypatch):
    monkeypatch.setattr(location, "_MOUNTED_STORES", (f"{tmp_path.resolve()}/",))
    return Location.of(tmp_path / "run")


def test_the_lock_is_replaced_whole_and_the_newer_job_takes_over(volume):
    with locked(volume, "run") as older, (volume / LOCK_FILE).local.open("rb") as first:
        with locked(volume, "run") as newer:
            newer.confirm()
        assert first.read() == older.token
        with pytest.raises(BigfairError, match="taken over"):
            older.confirm()


def test_the_metrics_log_is_replaced_whole(volume):
    logger, file = MetricsLogger(volume, 0), (volume / "metrics.jsonl").local
    logger.log(1, loss=0.5)
    logger.sync()
    with file.open() as first:
        logger.log(2, loss=0.25)
        logger.sync()
        assert len(first.readlines()) == 1
    logger.close()
    assert len(file.read_text().splitlines()) == 2
