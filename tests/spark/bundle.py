"""Runs the Databricks bundle's wheel tasks as Databricks does: by entry point, in the session's process."""

import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
import yaml

import dppca_spark as dp

EXAMPLES = Path(__file__).parents[2] / "conf" / "databricks"


def check_bundle(spark, ledger, volume, monkeypatch):
    """The first release, one night, and the merge. Each job runs twice."""
    values = {"table": "visits", "ledger": ledger, "volume": str(volume)}
    text = (EXAMPLES / "databricks.yml").read_text().replace("{{job.parameters.date}}", "2026-02-01")
    for name, value in values.items():
        text = text.replace(f"${{var.{name}}}", value)
    jobs = yaml.safe_load(text)["resources"]["jobs"]
    assert jobs["nightly"]["parameters"] == [{"name": "date", "default": "{{job.start_time.iso_date}}"}]
    (volume / "releases").mkdir()

    def run(rows, *tasks):
        columns = [f"randn({seed}) as {name}" for seed, name in enumerate(("minutes", "pages", "basket"))]
        day = "if(id < 5000, date'2026-01-31', date'2026-02-01') as load_date"
        spark.range(0, rows, 1, 2).selectExpr(*columns, day).createOrReplaceTempView("visits")
        for task in (one["python_wheel_task"] for one in tasks):
            monkeypatch.setattr(sys, "argv", ["task", *task["parameters"]])
            # Even an exit with status 0 would fail the task.
            assert distribution(task["package_name"]).entry_points[task["entry_point"]].load()() is None

    run(5000, *jobs["start"]["tasks"] * 2)
    night, merge = jobs["nightly"]["tasks"]
    run(8000, night, merge, night, merge)
    assert dp.Release.load(volume / "merged.json").n == pytest.approx(8000, abs=500)
    assert len(dp.Ledger(ledger).summary()["releases"]) == 2 and spark.catalog.dropTempView("visits")
