"""The jobs and the command, each in a process and a JVM of its own."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import dppca_spark as dp
from tests.spark.servers import clean_environment, spark_submit
from tests.support import spiked

JOBS = Path(__file__).parents[2] / "jobs"


def run(folder, *command, **environment):
    return subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=clean_environment(**environment),
        capture_output=True,
        text=True,
    )


def test_spark_submit_fits_and_scores_adult(shared, adult, tmp_path):
    table = shared / "data" / "adult.csv"
    options = ["--epsilon", 1, "--standardize"]
    done = run(tmp_path, spark_submit(), JOBS / "fit.py", table, *options)
    assert done.returncode == 0 and "hours_per_week" in done.stdout, done.stdout + done.stderr
    release = dp.Release.load(tmp_path / "release.json")
    assert np.abs(release.correlation() - adult.corr()).max(axis=None) < 0.1

    done = run(
        tmp_path, spark_submit(), JOBS / "transform.py", "release.json", table, "--output", "scores.csv"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    expected = (adult - release.center) / release.scale @ release.directions
    assert np.allclose(pd.read_csv(tmp_path / "scores.csv")[["pc1", "pc2"]], expected)


def test_a_cell_that_spark_chokes_on_shows_nowhere(tmp_path):
    (tmp_path / "in.csv").write_text("a,b,note\n" + "1,2,x\n" * 30 + "3,4,MARKER\n")
    where = "if(note = 'x', true, assert_true(false, note) is null)"
    options = ["--method", "kendall", "--where", where, "--output", "out.json"]
    done = run(tmp_path, sys.executable, "-m", "dppca_spark", "fit", "in.csv", *options)
    assert done.returncode != 0 and "Error: Spark failed" in done.stderr
    assert "MARKER" not in done.stdout + done.stderr and "Traceback" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_a_driver_that_yarn_restarts_starts_spark_and_pays_only_once(tmp_path):
    pd.DataFrame(spiked(3000, 2), columns=["a", "b"]).to_csv(table := tmp_path / "in.csv", index=False)
    ledger = dp.Ledger.init(tmp_path / "book.json", 3)
    first = dp.fit(table, epsilon=1, ledger=ledger.path, release_id="monday")
    (events := tmp_path / "events").mkdir()
    submit = [spark_submit(), "--conf=spark.eventLog.enabled=true", f"--conf=spark.eventLog.dir={events}"]
    job = [*submit, JOBS / "fit.py", table, "--epsilon=1", f"--ledger={ledger.path}"]
    second_attempt = {"CONTAINER_ID": "container_e17_1_0001_02_000001", "LOCAL_DIRS": str(tmp_path)}
    done = run(tmp_path, *job, "--release-id=monday", **second_attempt)
    assert done.returncode == 0 and any(events.iterdir()), done.stdout + done.stderr
    assert np.array_equal(dp.Release.load(tmp_path / "release.json").matrix, first.matrix)
    assert run(tmp_path, *job, "--overwrite", **second_attempt).returncode == 1
    assert len(ledger.summary()["releases"]) == 1
