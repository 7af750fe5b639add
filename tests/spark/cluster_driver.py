"""Fits on a cluster of two executor processes while tasks fail and executors die. Run by test_cluster.py."""

import importlib.util
import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
from pyspark import TaskContext
from pyspark.sql import SparkSession

sys.path.insert(0, str(Path(__file__).parents[2]))

import dppca_spark as dp
from dppca_spark.core import pairs

FOLDER = Path(sys.argv[1])


def first_time(name):
    try:
        (FOLDER / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def kill_executor():
    """The JVM that started this worker's Python, which `bare_python` noted. The other task gets time to end."""
    time.sleep(5)
    os.kill(int(os.environ["TEST_EXECUTOR_PID"]), signal.SIGKILL)
    os._exit(1)


def sign_with(**faults):
    """The spherical sign. Each fault strikes once, in a task after the shuffle."""

    def xi(r):
        task = TaskContext.get()
        for name, fault in faults.items() if task is not None and task.partitionId() == 1 else ():
            if first_time(name):
                fault()
        return np.ones_like(r)

    return dp.CustomSign(xi, 1.0)


def reordered(batches):
    """Each reading of a partition gives its rows in another order."""
    assert not [
        name for name in ("dppca_spark", "scipy", "opendp", "pandas") if importlib.util.find_spec(name)
    ]
    for batch in batches:
        yield batch.take(np.random.default_rng().permutation(batch.num_rows))


def outcome(table, **options):
    try:
        return dp.fit(table, **options).matrix.tolist()
    except dp.RunError as refusal:
        return str(refusal)


def main():
    settings = {
        "spark.ui.enabled": "false",
        "spark.scheduler.minRegisteredResourcesRatio": "1",
        "spark.locality.wait": "0",
        "spark.shuffle.io.maxRetries": "0",
        "spark.task.maxFailures": "8",
        # Recent versions of Spark notice reordered rows by themselves. Without that, it falls to our own check.
        "spark.sql.shuffle.orderIndependentChecksum.enabled": "false",
        "spark.sql.shuffle.orderIndependentChecksum.enableFullRetryOnMismatch": "false",
    }
    spark = SparkSession.builder.master("local-cluster[2,1,1024]").config(map=settings).getOrCreate()
    spark.sparkContext.setLogLevel("OFF")
    pairs._block_count = lambda *_: 3  # As in a much larger table.
    path, all_pairs = str(FOLDER / "table"), {"method": "kendall", "pairs": "all", "exclude": ["id"]}
    frame = spark.read.parquet(path)
    faults = sign_with(failed=lambda: 1 / 0, killed=kill_executor)
    results = {
        "scored": dp.fit(path, method="covariance", exclude=["id"])
        .transform(frame)
        .where("pc1 != 0")
        .count(),
        "private": outcome(path, epsilon=20, privacy_unit="id"),
        "faults": outcome(path, sign=faults, **all_pairs),
        "reordered": outcome(
            frame.mapInArrow(reordered, frame.schema), sign=sign_with(again=kill_executor), **all_pairs
        ),
    }
    (FOLDER / "results.json").write_text(json.dumps(results))
    spark.stop()


if __name__ == "__main__":
    main()
