"""What we ask of Spark, here and on clusters that differ from it."""

import sys

import pyarrow as pa
import pytest
from pyspark.errors import AnalysisException

import newsroom
from bigfair.core.spark import scatter, spark_session
from bigfair.store import Dataset
from support import without_connect

TEXTS = pa.schema({"text": pa.string()})


@without_connect
def test_a_cluster_that_has_few_cores_so_far_gets_as_many_tasks_as_a_shuffle_has():
    spark, setting = spark_session(), "spark.sql.shuffle.partitions"
    usual, wanted = spark.conf.get(setting), 4 * spark.sparkContext.defaultParallelism + 3
    spark.conf.set(setting, wanted)
    try:
        assert scatter(spark, range(10_000), lambda _: [], TEXTS).rdd.getNumPartitions() == wanted
    finally:
        spark.conf.set(setting, usual)


def test_no_items_give_no_rows_and_start_no_task():
    frame = scatter(spark_session(), [], lambda _: [pa.table([["ran"]], TEXTS)], TEXTS)
    assert frame.collect() == []


@without_connect
def test_local_workers_run_the_installed_pyspark_and_not_its_zipped_copy():
    def where(_):
        return [pa.table([[sys.modules["pyspark"].__file__]], TEXTS)]

    [[file]] = scatter(spark_session(), [0], where, TEXTS).collect()
    assert file == sys.modules["pyspark"].__file__


@pytest.mark.slow
def test_compute_that_refuses_to_persist_gives_the_same_dataset(
    site, backbone, tmp_path, monkeypatch
):
    def refuse(*_):
        raise AnalysisException(
            "[NOT_SUPPORTED_WITH_SERVERLESS] PERSIST TABLE is not supported on serverless compute."
        )

    for method in ("persist", "unpersist"):
        monkeypatch.setattr(type(spark_session().range(0)), method, refuse)
    built = newsroom.build(tmp_path / "site", newsroom.events(), backbone)
    assert Dataset.open(built).manifest.parts == Dataset.open(site).manifest.parts
