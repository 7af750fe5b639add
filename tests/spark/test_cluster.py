"""Each row counts once or nothing is released, on executors that are processes with only numpy and pyarrow."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.spark.servers import bare_python, clean_environment
from tests.support import brute_kendall, spiked

pytestmark = pytest.mark.slow
ROWS = spiked(2000, 3)


def test_failed_and_killed_tasks_change_nothing_and_reordered_rows_are_refused_or_right(tmp_path):
    (tmp_path / "table").mkdir()
    table = pd.DataFrame(ROWS, columns=list("abc")).assign(id=np.arange(len(ROWS)) % 1000)
    for number in range(2):
        table[number::2].to_parquet(tmp_path / "table" / f"{number}.parquet", index=False)
    command = [sys.executable, str(Path(__file__).with_name("cluster_driver.py")), str(tmp_path)]
    environment = clean_environment(PYSPARK_PYTHON=bare_python(tmp_path), SPARK_SCALA_VERSION="2.13")
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-5000:]

    results = json.loads((tmp_path / "results.json").read_text())
    assert all((tmp_path / fault).exists() for fault in ("failed", "killed", "again")), results
    assert results["scored"] == len(ROWS)
    assert np.allclose(results["private"], np.cov(ROWS.T), atol=1)
    assert np.allclose(results["faults"], brute_kendall(ROWS), rtol=0, atol=1e-12)
    if isinstance(results["reordered"], str):
        assert "shuffle" in results["reordered"]
    else:
        assert np.allclose(results["reordered"], brute_kendall(ROWS), rtol=0, atol=1e-12)
