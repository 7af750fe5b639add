"""Spark benchmarks, each a ratio against a peer in the same warm local[2] session.

mllib      our private fit against pyspark.ml.feature.PCA, on the same Parquet files
steps      a fit with every private step against the directions alone
all-pairs  all pairs on Spark against the local engine on two threads
growth     time and peak memory at ten times the rows, and a worker's memory at 784 columns
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from threading import Event, Thread

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml.feature import PCA, VectorAssembler
from pyspark.sql import SparkSession

import dppca_spark as dp

BUDGET = {"epsilon": 1.0, "delta": 1e-9}


def parquet(folder: Path, rows: int, width: int) -> str:
    """Spiked Gaussian rows, in files of 80 MB or less."""
    path = folder / f"{rows}x{width}"
    if not (path / "_SUCCESS").exists():
        path.mkdir(parents=True, exist_ok=True)
        files = max(2, -(-rows * width // 10**7))
        for number in range(files):
            values = np.random.default_rng(number).normal(size=(width, rows // files))
            values[:2] *= [[3], [2]]
            table = pa.table({f"x{index}": column for index, column in enumerate(values)})
            pq.write_table(table, path / f"{number}.parquet")
        (path / "_SUCCESS").touch()
    return str(path)


def compare(title: str, repeats: int, **actions: Callable[[], object]) -> None:
    """One warm-up of each, then turns; prints the medians and the first over the second."""
    times: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(repeats + 1):
        for name, action in actions.items():
            start = time.perf_counter()
            action()
            times[name].append(time.perf_counter() - start)
    ours, peer = (statistics.median(taken[1:]) for taken in times.values())
    shown = ", ".join(
        f"{name} {statistics.median(t[1:]):.2f} s ({min(t[1:]):.2f} to {max(t[1:]):.2f})"
        for name, t in times.items()
    )
    print(f"{title}: {shown}, ratio {ours / peer:.2f}", flush=True)


def mllib(spark: SparkSession, folder: Path, repeats: int) -> None:
    def theirs(path: str) -> object:
        frame = spark.read.parquet(path)
        vectors = VectorAssembler(inputCols=frame.columns, outputCol="features").transform(frame)
        return PCA(k=2, inputCol="features").fit(vectors)

    for rows, width in ((4_000_000, 20), (1_000_000, 100)):
        path = parquet(folder, rows, width)
        compare(
            f"{rows:,} x {width}",
            repeats,
            private=lambda path=path: dp.fit(spark.read.parquet(path), **BUDGET),
            mllib=lambda path=path: theirs(path),
        )


def steps(spark: SparkSession, folder: Path, repeats: int) -> None:
    frame = spark.read.parquet(parquet(folder, 4_000_000, 20))
    compare(
        "4,000,000 x 20",
        repeats,
        every_step=lambda: dp.fit(frame, k=3, standardize=True, histogram=True, **BUDGET),
        directions=lambda: dp.fit(frame, k=3, **BUDGET),
    )


def all_pairs(spark: SparkSession, folder: Path, repeats: int) -> None:
    path = parquet(folder, 100_000, 20)
    frame, table = spark.read.parquet(path), pq.read_table(path)
    if hasattr(os, "sched_setaffinity"):
        # The local engine starts a thread for each core that it may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    compare(
        "all pairs of 100,000 x 20",
        repeats,
        spark=lambda: dp.fit(frame, pairs="all", **BUDGET),
        local=lambda: dp.fit(table, pairs="all", **BUDGET),
    )


def growth(spark: SparkSession, folder: Path, repeats: int) -> None:
    small, large = (spark.read.parquet(parquet(folder, rows, 20)) for rows in (2_000_000, 20_000_000))
    compare(
        "20 against 2 million rows",
        repeats,
        large=lambda: dp.fit(large, **BUDGET),
        small=lambda: dp.fit(small, **BUDGET),
    )
    for rows, width in ((2_000_000, 20), (20_000_000, 20), (200_000, 784)):
        # A peak belongs to a process, so each table gets new ones.
        subprocess.run([sys.executable, __file__, "--memory-of", parquet(folder, rows, width)], check=True)


@contextlib.contextmanager
def peak_memory() -> Iterator[dict[str, int]]:
    """Peak resident bytes by kind of process, sampled every 20 ms."""
    peaks, done, driver = {"Python driver": 0, "JVM": 0, "Python worker": 0}, Event(), psutil.Process()

    def watch() -> None:
        while not done.wait(0.02):
            for process in (driver, *driver.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    is_java = Path(process.exe()).name == "java"
                    kind = "Python driver" if process == driver else "JVM" if is_java else "Python worker"
                    peaks[kind] = max(peaks[kind], process.memory_info().rss)

    watcher = Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def session() -> SparkSession:
    """Spark's default settings, apart from its user interfaces."""
    os.environ["PYSPARK_PYTHON"] = sys.executable
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    spark = builder.config("spark.ui.showConsoleProgress", "false").getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    return spark


def main() -> None:
    benchmarks = {"mllib": mllib, "steps": steps, "all-pairs": all_pairs, "growth": growth}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(benchmarks), help="default: all four")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the generated tables (6 GB) between runs")
    parser.add_argument("--memory-of", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", dp.DPPCAWarning)
    spark = session()
    if arguments.memory_of:
        with peak_memory() as peaks:
            release = dp.fit(spark.read.parquet(arguments.memory_of), **BUDGET)
        shown = ", ".join(f"{kind} {peak / 2**20:.0f} MB" for kind, peak in peaks.items())
        print(f"peak memory at {release.n:,} x {len(release.columns)}: {shown}", flush=True)
        return
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names:
            benchmarks[name](spark, arguments.folder or Path(scratch), arguments.repeats)


if __name__ == "__main__":
    main()
