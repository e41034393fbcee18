"""The one Spark session of a process, and the way its tasks are handed files."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import pyarrow as pa
from py4j.protocol import Py4JError
from pydantic import TypeAdapter
from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from bigfair.core.console import chatter_to_log, log_file, note, warn
from bigfair.core.errors import BigfairError, InputError
from bigfair.core.process import usable_cpus

Item = TypeVar("Item")
Answer = TypeVar("Answer")

# Used only when we start the JVM. Under spark-submit, the cluster's configuration rules.
_OWN_DEFAULTS = {
    "spark.driver.memory": "2g",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.session.timeZone": "UTC",
}
_MOST_CORES, _SPARKS_OWN_PARTITIONS = 100_000, 200
_LOCAL_DEFAULTS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.sql.shuffle.partitions": str(4 * usable_cpus()),
    # The only such extension is MLlib's, which takes seconds to register its few functions.
    "spark.sql.extensions.test.loadFromCp": "false",
    # With one session there is nothing to isolate, and generated code need not ask for its classes.
    "spark.sql.artifact.isolation.enabled": "false",
    # What we keep is long texts that never repeat. Trying to compress them costs time for nothing.
    "spark.sql.inMemoryColumnarStorage.compressed": "false",
    # Unasked, a kept table would have all of the shuffle's partitions, however little they hold.
    "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning": "true",
    # These describe each plan, and where each column came from, although the UI is off.
    "spark.sql.ui.explainMode": "simple",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
}
# Java's optimizing compiler waits 30 times as long as usual. It then skips the code that starts
# Spark and plans queries, which took a third of a small job's time, and still gets the inner loops.
_LOCAL_JAVA_OPTIONS = (
    "-XX:Tier4InvocationThreshold=150000 -XX:Tier4MinInvocationThreshold=18000 "
    "-XX:Tier4CompileThreshold=450000 -XX:Tier4BackEdgeThreshold=1200000"
)


def spark_session(master: str | None = None) -> SparkSession:
    """The active session, a Connect server's, the one that spark-submit set up, or a local one."""
    if active := SparkSession.getActiveSession():
        return active
    if remote := _connect_url(master):
        return _started(SparkSession.builder.remote(remote), "and that its Connect server runs")
    builder = SparkSession.builder
    if "PYSPARK_GATEWAY_PORT" not in os.environ:
        require_java()
        master = master or "local[*,3]"  # A task gets three tries, as it would on a cluster.
        builder = builder.appName("bigfair").config(map=dict(_OWN_DEFAULTS))
        python = os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        if master.startswith("local"):
            builder = builder.config(map=dict(_LOCAL_DEFAULTS))
            os.environ.setdefault("SPARK_SUBMIT_OPTS", _LOCAL_JAVA_OPTIONS)
            if python == sys.executable:
                builder = builder.config("spark.python.daemon.module", "bigfair.core.spark_daemon")
    if master:
        builder = builder.master(master)
    return _started(builder, "and that `java -version` says 17 or 21")


def _connect_url(master: str | None) -> str | None:
    url = master or os.environ.get("SPARK_REMOTE", "")
    return url if url.startswith("sc://") else None


def _started(builder: SparkSession.Builder, what_else_to_check: str) -> SparkSession:
    note(f"Starting Spark. Its log is {log_file().name}")
    try:
        with chatter_to_log():
            return builder.getOrCreate()
    except Exception as error:  # py4j and pyspark raise unrelated types here.
        cause = " ".join(line.strip(": ") for line in str(error).splitlines()[:2])
        raise InputError(
            f"Spark did not start: {cause}\n"
            f"Check --master, {what_else_to_check}. The log file has more."
        ) from error


def java_program() -> str:
    home = os.environ.get("JAVA_HOME")
    return os.path.join(home, "bin", "java") if home else "java"


def require_java(master: str | None = None) -> None:
    """Unless the JVM runs already, here or behind Connect."""
    is_running = "PYSPARK_GATEWAY_PORT" in os.environ or "SPARK_CONNECT_MODE_ENABLED" in os.environ
    if not (is_running or _connect_url(master) or shutil.which(java_program())):
        home = os.environ.get("JAVA_HOME")
        place = f"in JAVA_HOME ({home})" if home else "on the PATH"
        raise InputError(
            f"Spark needs Java 17 or 21, and there is none {place}.\nInstall it (`apt install "
            "openjdk-17-jre-headless` or `brew install openjdk@17`), or point JAVA_HOME to it."
        )


@contextmanager
def spark_work() -> Iterator[None]:
    """Keep Spark's chatter in the log, and turn a failed job into one message."""
    try:
        with chatter_to_log():
            yield
    except (Py4JError, PySparkException) as error:
        print(error, file=log_file())
        # A task's exception arrives as the text of its traceback.
        text = str(error)
        if found := re.search(r"errors\.InputError: (.*?)(?:\n\n|\n\tat |\Z)", text, re.S):
            raise InputError(found[1].strip()) from error
        causes = re.findall(r"[\w.]+(?:Error|Exception): .*", text) or text.splitlines()[:1]
        raise BigfairError(
            f"Spark failed: {causes[-1][:300]}\nThe whole message is in {log_file().name}"
        ) from error


def persisted(cleanup: ExitStack, frame: DataFrame) -> DataFrame:
    """Compute a frame once, and hold it on the executors' disks until `cleanup` ends."""
    try:
        kept = frame.persist(StorageLevel.DISK_ONLY)
    except PySparkException as error:
        if "NOT_SUPPORTED_WITH_SERVERLESS" not in str(error):
            raise
        warn("serverless compute keeps no results between steps, so the input is read again.")
        return frame
    cleanup.callback(kept.unpersist)
    return kept


def table_of(schema: pa.Schema, **columns: object) -> pa.Table:
    """A table with these columns, and nulls in the schema's others."""
    given = pa.table(columns)
    filled = [given[f.name] if f.name in columns else pa.nulls(len(given), f.type) for f in schema]
    return pa.table(filled, schema.names).cast(schema)


def map_tables(
    frame: DataFrame, work: Callable[[Iterator[pa.Table]], Iterable[pa.Table]], schema: pa.Schema
) -> DataFrame:
    """Pass each partition through `work` as a stream of Arrow tables."""

    def task(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for table in work(pa.Table.from_batches([batch]) for batch in batches if len(batch)):
            yield from table.cast(schema).to_batches()

    return frame.mapInArrow(task, from_arrow_schema(schema))


def collect_table(frame: DataFrame) -> pa.Table:
    if hasattr(type(frame), "toArrow"):
        return frame.toArrow()

    def serialized(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Spark 3.5 can collect only rows, so each batch travels as one."""
        for batch in batches:
            parts = batch.schema.serialize().to_pybytes() + batch.serialize().to_pybytes()
            yield pa.record_batch({"stream": [parts]})

    rows = frame.mapInArrow(serialized, "stream binary").collect()
    tables = [pa.ipc.open_stream(bytes(row["stream"])).read_all() for row in rows]
    return pa.concat_tables(tables or [to_arrow_schema(frame.schema).empty_table()])


def usual_tasks(spark: SparkSession) -> int:
    """Four for each core of the cluster, and no fewer than a shuffle has.

    Under dynamic allocation the cores are only those that have come so far. More come if tasks wait.
    """
    shuffle = str(spark.conf.get("spark.sql.shuffle.partitions"))  # Databricks may say "auto".
    return max(4 * _cores(spark), int(shuffle) if shuffle.isdecimal() else _SPARKS_OWN_PARTITIONS)


def _cores(spark: SparkSession) -> int:
    try:
        return spark.sparkContext.defaultParallelism
    except (AttributeError, NotImplementedError):  # Connect does not say, but splits a range so.
        [[last]] = spark.range(_MOST_CORES).select(F.spark_partition_id()).groupBy().max().collect()
        return int(last) + 1


def scatter(
    spark: SparkSession,
    items: Sequence[Item],
    work: Callable[[Iterator[Item]], Iterable[pa.Table]],
    schema: pa.Schema,
) -> DataFrame:
    """Share `items`, such as files, among tasks that turn them into the rows of a DataFrame.

    Tasks open files through pyarrow, so any URI works with no Hadoop connector.
    """
    # They travel in the closure, since Connect has no broadcasts. Spark makes one of a large closure.
    shared, tasks = list(items), max(1, min(len(items), usual_tasks(spark)))

    def task(tables: Iterator[pa.Table]) -> Iterable[pa.Table]:
        return work(shared[index] for table in tables for index in table["id"].to_pylist())

    frame = map_tables(spark.range(len(items), numPartitions=tasks), task, schema)
    # Told that it is empty, Spark leaves out its task, and the unions and joins that it is in.
    return frame if items else frame.limit(0)


def map_and_collect(
    frame: DataFrame, work: Callable[[Iterator[pa.Table]], Iterable[Answer]], kind: type[Answer]
) -> list[Answer]:
    """As `map_tables`, for tasks that write files and answer with a few records of them."""
    return _answers(partial(map_tables, frame), work, kind)


def scatter_and_collect(
    spark: SparkSession,
    items: Sequence[Item],
    work: Callable[[Iterator[Item]], Iterable[Answer]],
    kind: type[Answer],
) -> list[Answer]:
    """As `scatter`, for such tasks."""
    return _answers(partial(scatter, spark, items), work, kind)


def _answers(
    run: Callable[..., DataFrame],
    work: Callable[[Iterator[Item]], Iterable[Answer]],
    kind: type[Answer],
) -> list[Answer]:
    def task(inputs: Iterator[Item]) -> Iterator[pa.Table]:
        yield pa.table({"json": list(map(TypeAdapter(kind).dump_json, work(inputs)))})

    rows = run(task, pa.schema({"json": pa.string()})).collect()
    return list(map(TypeAdapter(kind).validate_json, (row["json"] for row in rows)))
