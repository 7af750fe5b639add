"""The Databricks examples, against a local Spark Connect server, as shared and serverless compute use one."""

import json
import re
import runpy
import sys
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
from pyspark.ml import PipelineModel

import dppca_spark as dp

EXAMPLES = Path(__file__).parents[2] / "conf" / "databricks"
pytestmark = pytest.mark.connect


def test_the_notebook_runs_and_its_pipeline_is_saved_and_loaded(spark, tmp_path):
    assert "connect" in type(spark).__module__
    names = runpy.run_path(str(EXAMPLES / "notebook.py"))
    assert np.allclose(names["release"].directions[:, 0], [0.71, 0.71, 0], atol=0.15)
    assert names["scores"].selectExpr("abs(avg(pc1))").first()[0] < 0.2
    names["model"].save(str(tmp_path / "model"))
    few = names["customers"].where("customer_id < 5")
    assert (
        PipelineModel.load(str(tmp_path / "model")).transform(few).collect()
        == names["model"].transform(few).collect()
    )


def test_the_jobs_wheel_task_returns_normally_and_a_retry_spends_nothing(spark, tmp_path, monkeypatch):
    import yaml

    bundle = yaml.safe_load((EXAMPLES / "databricks.yml").read_text())
    task = bundle["resources"]["jobs"]["nightly_directions"]["tasks"][0]["python_wheel_task"]
    spark.range(3000).selectExpr("id % 1000 as customer_id", "randn(1) as a", "randn(2) as b").createTempView(
        "visits"
    )
    ledger = dp.Ledger.init(tmp_path / "ledger.json", 1, 1e-8)
    values = {"table": "visits", "ledger": ledger.path, "releases": str(tmp_path)}
    parameters = [
        re.sub(r"\$\{var\.(\w+)\}", lambda found: values[found[1]], one) for one in task["parameters"]
    ]
    monkeypatch.setattr(
        sys, "argv", ["task", *(one.replace("{{job.start_time.iso_date}}", "today") for one in parameters)]
    )

    entry = distribution(task["package_name"]).entry_points[task["entry_point"]].load()
    assert entry() is None and entry() is None
    assert json.loads((tmp_path / "today.json").read_text())["n"] == 1000
    assert len(ledger.summary()["releases"]) == 1 and spark.range(3).count() == 3
