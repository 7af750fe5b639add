"""What happens when Spark, the table or the process fails."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark import TaskContext
from pyspark.sql import functions as F

import dppca_spark as dp
from dppca_spark.backends.executors import map_arrow
from tests.spark.servers import clean_environment

OWN_SESSION = """
import os, signal
import numpy as np, pyspark
import dppca_spark as dp

def dies_once(r):
    if os.getpid() != driver and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return np.ones_like(r)

driver, rows = os.getpid(), np.arange(9.0)[:, None]
print(dp.fit(rows, k=1, method="kendall", sign=dp.CustomSign(dies_once, 1.0), engine="spark").matrix.round(9))
frame = pyspark.sql.SparkSession.getActiveSession().range(9).selectExpr("id", "id % 2 as b")
pyspark.SparkContext._gateway.proc.kill()
pyspark.SparkContext._gateway.proc.wait()
for table in (frame, "table:people"):
    try:
        dp.fit(table, epsilon=1)
    except dp.RunError as error:
        print("JVM" in str(error))
"""


def failing(spark, text):
    return spark.range(5).select("id", F.raise_error(F.concat(F.lit(text), "id")).cast("double").alias("b"))


@pytest.mark.parametrize("cell", ["MARKER", "java.lang.ClassNotFoundException: MARKER [UNRESOLVED_X]"])
def test_sparks_own_errors_lose_their_cells(spark, cell):
    with pytest.raises(dp.DPPCAError) as caught:
        dp.fit(failing(spark, cell), method="covariance")
    assert "MARKER" not in str(caught.value)
    assert caught.value.__context__ is caught.value.__cause__ is None


def test_an_operator_can_ask_for_sparks_own_message(spark, monkeypatch):
    monkeypatch.setenv("DPPCA_SHOW_SPARK_ERRORS", "1")
    with pytest.raises(dp.RunError, match="MARKER"):
        dp.fit(failing(spark, "MARKER"), method="covariance")


def test_a_stream_is_refused(spark):
    with pytest.raises(dp.InputError, match="streaming"):
        dp.fit(spark.readStream.format("rate").load(), k=1, epsilon=1)


def test_a_frame_that_grows_between_passes_gives_no_release(spark, tmp_path):
    marker = str(tmp_path / "scanned")

    def grows(batches):
        again = os.path.exists(marker)
        open(marker, "w").close()
        for batch in batches:
            yield batch if again else batch.slice(1)

    frame = spark.range(0, 5000, 1, 1).selectExpr("id", "id % 3 as b")
    with pytest.raises(dp.DPPCAError, match="changed"):
        dp.fit(frame.mapInArrow(grows, frame.schema), epsilon=1)


def test_a_file_that_is_rewritten_with_as_many_rows_gives_no_release(spark, tmp_path):
    path = str(tmp_path / "rows.parquet")
    pq.write_table(pa.table({"a": np.arange(50.0)}), path)
    os.utime(path, (0, 1))

    def rewrites(r):
        """A sign that is summed after the rows were read."""
        if TaskContext.get() is not None:
            pq.write_table(pa.table({"a": -np.arange(50.0)}), path)
        return np.ones_like(r)

    sign = dp.CustomSign(rewrites, 1.0)
    with pytest.raises(dp.RunError, match="changed"):
        dp.fit(spark.read.parquet(path), k=1, method="kendall", sign=sign)


@pytest.mark.skipif(sys.platform != "linux", reason="the stall is Linux's")
def test_a_task_ends_although_its_socket_overfills_while_it_writes(spark):
    def squeezed(batches):
        """Shrinks this worker's receive buffer below what it has offered the JVM, before each long write."""
        files = [path for path in Path("/proc/self/fd").iterdir() if path.is_socket()]
        signal.alarm(90)  # A hang becomes a failure.
        with socket.socket(fileno=os.dup(int(files[0].name))) as own:
            for number, batch in enumerate(batches):
                writes = number % 4 == 3
                own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**19 if writes else 2**22)
                if writes:
                    yield batch
        signal.alarm(0)

    frame = spark.range(0, 360_000, 1, 2).select(F.array_repeat(F.col("id").cast("double"), 100).alias("x"))
    kept = np.arange(360_000)[np.arange(360_000) % 180_000 // 10_000 % 4 == 3]
    assert map_arrow(frame, squeezed, frame.schema).agg(F.sum(F.col("x")[0])).first()[0] == kept.sum()


def test_our_own_session_retries_a_killed_worker_and_a_dead_jvm_is_named(tmp_path, pytestconfig):
    environment = clean_environment(MASTER="local[2]", PYTHONPATH=str(pytestconfig.rootpath))
    command = [sys.executable, "-c", OWN_SESSION]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=280)
    assert done.stdout.split() == ["[[1.]]", "True", "True"], done.stderr[-3000:]
    assert (tmp_path / "killed").exists()
