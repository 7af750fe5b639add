"""The examples under conf/ that need no Java, run as they are written."""

import json
import re
import runpy
import shlex
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp
from dppca_spark.cli import main
from tests.support import sine, spiked

CONF = Path(__file__).parents[1] / "conf"


@pytest.mark.slow
def test_the_walkthrough_finds_what_it_says_and_ends_with_a_page(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    names = {}
    for cell in json.loads((CONF / "walkthrough.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    loadings = names["release"].loadings.abs()
    assert loadings.pc1[["minutes", "drugs", "bill"]].min() > 0.4 and loadings.pc2["age"] > 0.4
    assert names["scores"][["pc1", "pc2", "unusual"]].notna().all(axis=None)
    assert names["model"].intervals().low[["minutes", "drugs"]].min() > 0
    assert set(names["synthetic"].region.dropna()) == {"north", "south", "islands"}
    assert names["change"].changed_columns == ["minutes"]
    page = (names["folder"] / "report.html").read_text(encoding="utf-8")
    assert "Clinic visits, 2026" in page and "costs-2026" in page


def commands_of(name):
    """Copy a job here, with local paths. Gives the commands in its header, as arguments of dppca-spark."""
    job = (CONF / name).read_text().replace("s3://example-bucket/ledgers/", "")
    Path(name).write_text(job.replace("table:warehouse.visits", "visits"))
    commands = re.findall(r"^#   \S+ (?:jobs/)?(.*)", job, re.MULTILINE)
    return [line.replace("conf/", "").replace("fit.py", "fit") for line in commands]


def test_the_nightly_job_runs_by_the_commands_in_its_header(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start, first, night, merge = commands_of("nightly.toml")

    def arrive(day, count):
        Path(f"visits/day={day}").mkdir(parents=True)
        rows = spiked(count, 3, seed=count) @ [[1, 1, 0], [0, 0, 1], [0, 1, 0]]
        pd.DataFrame(rows, columns=["minutes", "pages", "basket"]).to_parquet(f"visits/day={day}/0.parquet")

    Path("releases").mkdir()
    arrive("2026-01-31", 8000)
    main(shlex.split(start)), main(shlex.split(first))
    arrive("2026-02-01", 3000), arrive("2026-02-02", 2000)
    for day in ("2026-02-01", "2026-02-02", "2026-02-02"):  # The last is a retry.
        main(shlex.split(night.replace("2026-02-01", day)))
    with pytest.raises(SystemExit, match="1"):
        main(shlex.split(night.replace("2026-02-01", "2026-02-03")))
    arrive("2026-02-03", 2500)  # It came late.
    main(shlex.split(night.replace("2026-02-01", "2026-02-03")))
    main(shlex.split(merge))

    merged = dp.Release.load("merged.json")
    assert merged.n == pytest.approx(15_500, abs=600) and merged.privacy["parts"] == 4
    assert np.allclose(merged.directions[:, 0], [0.707, 0.707, 0], atol=0.1)
    assert 1.4 < merged.privacy["epsilon"] < 1.5


@pytest.mark.slow
def test_the_monthly_job_protects_a_patient_for_the_year_and_outwaits_a_late_month(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    start, plan, january, february, merge = commands_of("monthly.toml")
    random, months = np.random.default_rng(0), []

    def arrive(month):
        Path(f"visits/month={month}").mkdir(parents=True)
        rows = spiked(30_000, 3, seed=len(months)) @ [[1, 1, 0], [0, 0, 1], [0, 1, 0]] + [30, 10, 50]
        months.append(pd.DataFrame(rows, columns=["minutes", "pages", "basket"]))
        visits = months[-1].assign(patient=random.integers(12_000, size=len(rows)))
        visits.to_parquet(f"visits/month={month}/0.parquet")

    def status(command):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(command))
        return stop.value.code

    Path("releases").mkdir()
    for command in (start, start, plan):
        main(shlex.split(command))
    each = re.search(r"^epsilon = (.*)", Path("monthly.toml").read_text(), re.MULTILINE)[1]
    assert each in capsys.readouterr().out
    arrive("2026-01")
    main(shlex.split(january))
    assert status(february) == 1
    for month in (f"2026-{number:02}" for number in range(2, 13)):
        arrive(month)
        main(shlex.split(february.replace("2026-02", month)))
    assert status(february.replace("2026-02", "2027-01")) == 3
    main(shlex.split(merge))

    merged, visits = dp.Release.load("merged.json"), pd.concat(months)
    assert 0.999 < merged.privacy["epsilon"] <= 1 and merged.privacy["parts"] == 12
    assert sine(merged.directions, np.linalg.eigh(visits.corr())[1][:, -2:]) < 0.1
    assert np.allclose(merged.scale, visits.std(), rtol=0.15)  # Of the visits, not of the patients' means.


def test_the_example_job_finds_what_its_table_was_made_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example_table.py", "build/example/visits.csv"])
    runpy.run_path(str(CONF.parent / "scripts" / "example_table.py"), run_name="__main__")
    main(["fit", "--config", str(CONF / "example.toml")])
    visits = pd.read_csv("build/example/visits.csv").drop(columns=["patient", "month"])
    release = dp.Release.load("build/example/release.json")
    assert release.columns == list(visits)
    assert sine(release.directions, np.linalg.eigh(visits.corr())[1][:, -2:]) < 0.1
