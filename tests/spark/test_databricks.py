"""The Databricks examples, against a local Spark Connect server, as shared and serverless compute use one."""

import numpy as np
import pytest
from pyspark.ml import PipelineModel

import dppca_spark as dp
from tests.spark.bundle import EXAMPLES, check_bundle

pytestmark = pytest.mark.connect


def test_the_notebook_runs_twice_and_its_pipeline_is_saved_and_loaded(spark, tmp_path):
    assert "connect" in type(spark).__module__
    names, ledger = {}, str(tmp_path / "ledger.json")  # This server has no Delta.
    notebook = (EXAMPLES / "notebook.py").read_text().replace("table:main.analytics.customers_ledger", ledger)
    for _ in range(2):
        exec(notebook, names)
    assert len(dp.Ledger(ledger).summary()["releases"]) == 2
    assert np.allclose(names["release"].directions[:, 0], [0.71, 0.71, 0], atol=0.15)
    assert names["scores"].selectExpr("abs(avg(pc1))").first()[0] < 0.2
    names["model"].save(str(tmp_path / "model"))
    few = names["customers"].where("customer_id < 5")
    assert (
        PipelineModel.load(str(tmp_path / "model")).transform(few).collect()
        == names["model"].transform(few).collect()
    )


def test_the_bundles_jobs_run_twice(spark, tmp_path, monkeypatch):
    check_bundle(spark, str(tmp_path / "ledger.json"), tmp_path, monkeypatch)
