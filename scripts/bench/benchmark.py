"""Times each feature beside its peer. The sides take turns, and Spark is one warm local[2] session with 2 GB of heap.

    python scripts/bench/benchmark.py --folder DIR [--scale 0.1] [PART ...]

Every fit has the default options and epsilon 1. The tables are written once, and stay in the folder.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from threading import Event, Thread
from typing import Any

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from sklearn import decomposition
from threadpoolctl import threadpool_limits

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "scripts" / "study")]

import dppca_spark as dp  # noqa: E402

Actions = dict[str, Callable[[], object]]
SHAPES = ((4_000_000, 20), (1_000_000, 100))
FILE_CELLS = 10**7
fit = partial(dp.fit, epsilon=1.0)


@dataclass
class Bench:
    folder: Path
    scale: float
    turns: int
    only: str

    @cached_property
    def spark(self) -> Any:
        from pyspark.sql import SparkSession

        os.environ["PYSPARK_PYTHON"] = sys.executable
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        quiet = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
        session = (
            SparkSession.builder.master("local[2]")
            .config(map=quiet | {"spark.driver.memory": "2g"})
            .getOrCreate()
        )
        session.sparkContext.setLogLevel("OFF")
        return session

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def kept(self, name: str, write: Callable[[Path], object]) -> str:
        """The folder of that name, which `write` fills if no earlier run did."""
        path = self.folder / name
        if not (path / "_SUCCESS").exists():
            path.mkdir(parents=True, exist_ok=True)
            write(path)
            (path / "_SUCCESS").touch()
        return str(path)

    def parquet(self, rows: int, width: int, ids: str = "") -> str:
        """Gaussian rows in files of 80 MB. `ids` adds a person to 20 rows: numbers or text."""

        def write(path: Path) -> None:
            files = max(2, rows * width // FILE_CELLS)
            for number in range(files):
                random = np.random.default_rng(number)
                table = gaussian(random, rows // files, width)
                if ids:
                    people = pa.array(random.integers(rows // 20, size=len(table)))
                    text = pc.binary_join_element_wise("patient-", people.cast(pa.string()), "")
                    table = table.append_column("id", text if ids == "text" else people)
                pq.write_table(table, path / f"{number}.parquet")

        return self.kept(f"{rows}x{width}{ids}", write)

    def mllib(self, path: str) -> Any:
        from pyspark.ml.feature import PCA

        return PCA(k=2, inputCol="features", outputCol="scores").fit(self.assembled(path))

    def assembled(self, path: str) -> Any:
        from pyspark.ml.feature import VectorAssembler

        frame = self.spark.read.parquet(path).drop("id")
        return VectorAssembler(inputCols=frame.columns, outputCol="features").transform(frame)

    def both_ways(self, path: str, targets: tuple[float, float | None], **options: Any) -> Actions:
        read, wanted = self.spark.read.parquet, [f" (at most {most})" if most else "" for most in targets]
        return {
            f"from a path{wanted[0]}": lambda: fit(path, engine="spark", **options),
            f"from a DataFrame{wanted[1]}": lambda: fit(read(path), **options),
        }

    def compare(self, title: str, actions: Actions, warm_up: bool = True) -> None:
        """Prints each action's median time, and its ratio to that of the first, which is the peer."""
        actions = {name: one for n, (name, one) in enumerate(actions.items()) if not n or self.only in name}
        taken: dict[str, list[tuple[float, float, float]]] = {name: [] for name in actions}
        for turn in range(-warm_up, self.turns):
            for name, action in actions.items():
                with largest_worker() as peak:
                    cpu, start = cpu_seconds(), time.perf_counter()
                    action()
                    seconds = time.perf_counter() - start
                taken[name] += [(seconds, cpu_seconds() - cpu, peak[0])] * (turn >= 0)
        print(f"\n{title}, medians of {self.turns}\n{'':<44}seconds   ratio   CPU s   ratio   worker MB")
        medians = {name: [*map(statistics.median, zip(*runs, strict=True))] for name, runs in taken.items()}
        peer = next(iter(medians.values()))
        for name, (seconds, cpu, peak) in medians.items():
            ratios = f"{seconds:7.2f}{seconds / peer[0]:8.2f}{cpu:8.2f}{cpu / max(peer[1], 0.01):8.2f}"
            print(f"  {name:<42}{ratios}{peak / 2**20:12.0f}", flush=True)


def gaussian(random: np.random.Generator, rows: int, width: int) -> pa.Table:
    values = random.standard_normal((width, rows))
    values[:2] *= [[3], [2]]
    return pa.table({f"x{index}": column for index, column in enumerate(values)})


def cpu_seconds() -> float:
    """Of this process, the JVM and the Python workers, including those that have ended."""
    total, driver = 0.0, psutil.Process()
    for process in (driver, *driver.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


@contextlib.contextmanager
def largest_worker() -> Iterator[list[int]]:
    """Its one entry becomes the peak resident size of any Python process below this one."""
    peak, done = [0], Event()

    def watch() -> None:
        while not done.wait(0.25):
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    peak[0] = max(peak[0], process.memory_info().rss * (process.name() != "java"))

    watcher = Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def against_mllib(
    bench: Bench, title: str, targets: tuple[float, float | None], options: Callable[[str], Any]
) -> None:
    for rows, width in SHAPES:
        path = bench.parquet(bench.scaled(rows), width)
        actions = {"MLlib": partial(bench.mllib, path), **bench.both_ways(path, targets, **options(path))}
        bench.compare(f"{title}, {bench.scaled(rows):,} x {width}", actions)


def classical(bench: Bench) -> None:
    """Ordinary PCA, against VectorAssembler and MLlib's PCA."""
    against_mllib(bench, "Ordinary PCA", (0.2, 0.5), lambda _: {})


def start_from(bench: Bench) -> None:
    """The same in one pass, from an earlier release."""
    against_mllib(bench, "With start_from", (0.1, 0.35), lambda path: {"start_from": fit(path)})


def g_dppca(bench: Bench) -> None:
    """g-DPPCA, against MLlib's PCA."""
    against_mllib(bench, "g-DPPCA", (0.5, None), lambda _: {"estimator": "kendall"})


def all_pairs(bench: Bench) -> None:
    """Kendall's kernel on one thread against a numpy loop, and all pairs on Spark against the local engine."""
    from dppca_spark.core.kernel import sum_within
    from dppca_spark.core.signs import Sign

    def loop(rows: np.ndarray) -> None:
        for i in range(len(rows) - 1):
            d = rows[i + 1 :] - rows[i]
            d /= np.sqrt(np.einsum("ij,ij->i", d, d))[:, None]
            _ = d.T @ d

    for width in (20, 100):
        rows = np.random.default_rng(0).normal(size=(round(8000 * bench.scale**0.5), width))
        with threadpool_limits(1):
            actions = {"a numpy loop": partial(loop, rows), "the kernel": partial(sum_within, rows, Sign())}
            bench.compare(f"{len(rows) * (len(rows) - 1) // 2:,} pairs of {width} columns", actions)
    path, options = (
        bench.parquet(round(100_000 * bench.scale**0.5), 20),
        {"estimator": "kendall", "pairs": "all"},
    )
    local = partial(fit, path, engine="local", **options)
    bench.compare(
        f"All pairs of {Path(path).name}", {"local": local, **bench.both_ways(path, (0, 0), **options)}
    )


def people(bench: Bench) -> None:
    """By person, against MLlib's PCA of the rows."""
    rows = bench.scaled(10_000_000)
    path, text = bench.parquet(rows, 20, "numbers"), bench.parquet(rows, 20, "text")
    actions = {"MLlib": partial(bench.mllib, path), **bench.both_ways(path, (0.7, 1.2), privacy_unit="id")}
    actions["from a path, text IDs (at most 1.0)"] = partial(fit, text, engine="spark", privacy_unit="id")
    bench.compare(f"By person, {rows:,} x 20 of {rows // 20:,} people", actions)


def growth(bench: Bench) -> None:
    """By person: a table against a tenth of it."""
    _ = bench.spark
    sizes = {"a tenth": bench.scaled(1_000_000), "the whole (at most 12)": bench.scaled(10_000_000)}
    paths = {name: bench.parquet(rows, 20, "numbers") for name, rows in sizes.items()}
    actions: Actions = {
        name: partial(fit, path, engine="spark", privacy_unit="id") for name, path in paths.items()
    }
    bench.compare(f"By person, {max(sizes.values()):,} x 20", actions)


def long_form(bench: Bench) -> None:
    """A million people's purchases of 100,000 items, against scikit-learn's sparse PCA."""
    import wide_tables

    _, table = bench.spark, wide_tables.purchases(bench.scaled(1_000_000))
    path = bench.kept(
        f"purchases{table.shape[0]}",
        lambda to: pq.write_table(wide_tables.long_form(table), to / "0.parquet"),
    )
    long = partial(fit, path, 10, engine="spark", privacy_unit="customer", item_column="product")
    actions: Actions = {
        "scikit-learn": lambda: decomposition.PCA(10).fit(table),
        "a scipy matrix": partial(fit, table, 10),
        "long form on Spark (at most 3)": long,
        "long form on Spark, items listed (at most 3)": partial(long, items=range(table.shape[1])),
    }
    bench.compare(f"Purchases, {table.shape[0]:,} x {table.shape[1]:,}", actions)


def small_files(bench: Bench) -> None:
    """3,000 small CSV files, against pandas."""
    count = bench.scaled(3000)

    def write(path: Path) -> None:
        for number in range(count):
            gaussian(np.random.default_rng(number), 50, 8).to_pandas().to_csv(
                path / f"{number}.csv", index=False
            )

    path = bench.kept(f"{count}csv", write)
    actions: Actions = {
        "pandas": lambda: decomposition.PCA(2).fit(pd.concat(map(pd.read_csv, Path(path).glob("*.csv")))),
        "fit (at most 2)": partial(fit, path, engine="local"),
    }
    bench.compare(f"{count:,} CSV files of 50 x 8", actions)


def labels(bench: Bench) -> None:
    """A category of 1,000 labels, against the fit without it."""
    random, rows, names = np.random.default_rng(0), bench.scaled(500_000), [f"shop{n}" for n in range(1000)]
    table = gaussian(random, rows, 10).append_column("shop", pa.array(random.choice(names, rows)))
    actions: Actions = {
        "without it": partial(fit, table),
        "listed": partial(fit, table, categories={"shop": names}),
        "found": partial(fit, table, categories=["shop"]),
    }
    bench.compare(f"1,000 labels in {rows:,} x 10", actions)


def wide(bench: Bench) -> None:
    """2,048 columns, several times in the one session, against scikit-learn."""
    path = bench.parquet(bench.scaled(200_000), 2048)
    peer = {
        "scikit-learn": lambda: decomposition.PCA(2, svd_solver="covariance_eigh").fit(pd.read_parquet(path))
    }
    bench.compare(Path(path).name, peer | bench.both_ways(path, (0, 0)), warm_up=False)


def interfaces(bench: Bench) -> None:
    """Each feature through each interface, on a small and a large table."""
    for rows, width in ((3000, 7), (bench.scaled(1_300_000), 33)):
        path = bench.parquet(rows, width)
        _in_python(bench, path)
        _on_spark(bench, path)
        _as_commands(bench, path)


def _in_python(bench: Bench, path: str) -> None:
    from dppca_spark.report.page import render
    from dppca_spark.sklearn import PCA

    frame, size, theirs = pd.read_parquet(path), Path(path).name, decomposition.PCA(2).fit
    text = bench.kept(f"{size}-csv", lambda to: frame.to_csv(to / "0.csv", index=False)) + "/0.csv"
    for name, source, read in (("Parquet", path, pd.read_parquet), ("CSV", text, pd.read_csv)):
        peer = partial(lambda read, source: theirs(read(source)), read, source)
        bench.compare(
            f"{name}, {size}", {"pandas and scikit-learn": peer, "fit": partial(fit, source, engine="local")}
        )
    ours = {"fit": partial(fit, frame), "sklearn.PCA": lambda: PCA(2, epsilon=1.0).fit(frame)}
    bench.compare(f"pandas, {size}", {"scikit-learn": partial(theirs, frame), **ours})
    model, parts = theirs(frame), [fit(frame) for _ in range(12)]
    scorers = {
        "scikit-learn": partial(model.transform, frame),
        "transform": partial(parts[0].transform, frame),
    }
    bench.compare(f"Scores in pandas, {size}", scorers)
    after = {"merge of 12": partial(dp.merge, parts), "the page": partial(render, parts[0])}
    bench.compare(f"After the fit, {size}", {"fit": partial(fit, frame), **after})


def _on_spark(bench: Bench, path: str) -> None:
    from dppca_spark.ml import PCA

    def written(frame: Callable[[], Any]) -> Callable[[], object]:
        return lambda: frame().write.format("noop").mode("overwrite").save()

    stage, size = PCA(k=2, inputCol="features", outputCol="scores", epsilon=1.0), Path(path).name
    ours = {**bench.both_ways(path, (0, 0)), "ml.PCA": lambda: stage.fit(bench.assembled(path))}
    bench.compare(f"Spark, {size}", {"MLlib": partial(bench.mllib, path), **ours})
    theirs, model, release = bench.mllib(path), stage.fit(bench.assembled(path)), fit(path)
    scorers = {
        "MLlib": written(lambda: theirs.transform(bench.assembled(path))),
        "transform": written(lambda: release.transform(bench.spark.read.parquet(path))),
        "ml.PCAModel": written(lambda: model.transform(bench.assembled(path))),
    }
    bench.compare(f"Scores on Spark, {size}", scorers)


def _as_commands(bench: Bench, path: str) -> None:
    """Each is a new process, so its start counts."""
    import pyspark

    def run(*command: object) -> Callable[[], object]:
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        return partial(
            subprocess.run, list(map(str, command)), check=True, capture_output=True, env=environment
        )

    release, scores, job = (
        bench.folder / name for name in ("release.json", "scores.parquet", "mllib_job.py")
    )
    python, ours, size = [sys.executable, "-c"], [sys.executable, "-m", "dppca_spark"], Path(path).name
    options = [path, "--epsilon", 1, "--output", release, "--overwrite"]
    peer = (
        f"import pandas, sklearn.decomposition as d; x = pandas.read_parquet({path!r}); m = d.PCA(2).fit(x)"
    )
    actions = {"pandas and scikit-learn": run(*python, peer), "dppca-spark fit": run(*ours, "fit", *options)}
    bench.compare(f"Commands, {size}", actions, warm_up=False)
    actions = {
        "pandas and scikit-learn": run(
            *python, f"{peer}; x[['a', 'b']] = m.transform(x); x.to_parquet({str(scores)!r})"
        ),
        "dppca-spark transform": run(
            *ours, "transform", release, path, "--output", scores, "--overwrite", "--engine", "local"
        ),
    }
    bench.compare(f"Commands that score, {size}", actions, warm_up=False)
    job.write_text(
        "from pyspark.sql import SparkSession\nfrom pyspark.ml.feature import PCA, VectorAssembler\n"
        f"x = SparkSession.builder.getOrCreate().read.parquet({path!r})\n"
        "PCA(k=2, inputCol='v').fit(VectorAssembler(inputCols=x.columns, outputCol='v').transform(x))\n"
    )
    submit = [
        Path(pyspark.__file__).parent / "bin" / "spark-submit",
        "--master",
        "local[2]",
        "--driver-memory",
        "2g",
    ]
    actions = {"MLlib": run(*submit, job), "jobs/fit.py": run(*submit, ROOT / "jobs" / "fit.py", *options)}
    bench.compare(f"spark-submit, {size}", actions, warm_up=False)


ALL = (
    classical,
    start_from,
    g_dppca,
    all_pairs,
    people,
    growth,
    long_form,
    small_files,
    labels,
    wide,
    interfaces,
)
PARTS = {part.__name__.replace("_", "-"): part for part in ALL}


def main() -> None:
    listed = "\n".join(f"  {name:<13}{part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"parts:\n{listed}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--folder", type=Path, required=True, help="keeps the tables, 11 GB for all parts")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the rows, for a quick run")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", default="", help="beside the peer, only the lines that hold this text")
    given = parser.parse_args()
    for name in set(given.parts) - PARTS.keys():
        parser.error(f"There is no part {name}.")
    warnings.simplefilter("ignore")
    bench = Bench(given.folder.resolve(), given.scale, given.turns, given.only)
    for name in given.parts or PARTS:
        PARTS[name](bench)


if __name__ == "__main__":
    main()
