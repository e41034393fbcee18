"""The one Spark session of a process, and the way its tasks are handed files."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark import StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

from bigfair.core.console import chatter_to_log, log_file, note
from bigfair.core.errors import BigfairError, InputError

Item = TypeVar("Item")

# Used only when we start the JVM. Under spark-submit, the cluster's configuration rules.
_OWN_DEFAULTS = {
    "spark.driver.memory": "2g",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.session.timeZone": "UTC",
}
_LOOPBACK = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}


def spark_session(master: str | None = None) -> SparkSession:
    """The active session, the one that spark-submit configured, or a new local one."""
    if active := SparkSession.getActiveSession():
        return active
    builder = SparkSession.builder
    if "PYSPARK_GATEWAY_PORT" not in os.environ:
        require_java()
        master = master or "local[*,3]"  # A task gets three tries, as it would on a cluster.
        builder = builder.appName("bigfair").config(map=dict(_OWN_DEFAULTS))
        if master.startswith("local"):
            builder = builder.config(map=dict(_LOOPBACK))
            builder = builder.config("spark.sql.shuffle.partitions", 4 * (os.cpu_count() or 1))
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    if master:
        builder = builder.master(master)
    note(f"Starting Spark. Its log is {log_file().name}")
    try:
        with chatter_to_log():
            return builder.getOrCreate()
    except Exception as error:  # py4j and pyspark raise unrelated types here.
        cause = " ".join(line.strip(": ") for line in str(error).splitlines()[:2])
        raise InputError(
            f"Spark did not start: {cause}\n"
            "Check --master, and that `java -version` says 17 or 21. The log file has more."
        ) from error


def require_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if "PYSPARK_GATEWAY_PORT" not in os.environ and not shutil.which(
        os.path.join(home, "bin", "java") if home else "java"
    ):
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


def keeping(cleanup: ExitStack, frame: DataFrame) -> DataFrame:
    """Compute a frame once, and hold it on the executors' disks until `cleanup` ends."""
    cleanup.callback(frame.unpersist)
    return frame.persist(StorageLevel.DISK_ONLY)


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


def scatter(
    spark: SparkSession,
    items: Sequence[Item],
    work: Callable[[Iterator[Item]], Iterable[pa.Table]],
    schema: pa.Schema,
) -> DataFrame:
    """Share `items`, such as files, among tasks that turn them into the rows of a DataFrame.

    Tasks open files through pyarrow, so any URI works with no Hadoop connector.
    """
    shared = spark.sparkContext.broadcast(list(items))
    tasks = max(1, min(len(items), 4 * spark.sparkContext.defaultParallelism))

    def task(tables: Iterator[pa.Table]) -> Iterable[pa.Table]:
        return work(shared.value[index] for table in tables for index in table["id"].to_pylist())

    return map_tables(spark.range(len(items), numPartitions=tasks), task, schema)
