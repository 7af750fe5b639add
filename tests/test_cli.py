"""The command line, in this process and on the local engine."""

import json
import logging
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp
from dppca_spark.cli import main
from dppca_spark.options import ABOUT
from tests.support import brute_kendall, spiked

PRIVATE = "fit in.csv --epsilon 2"
CHARGED = f"{PRIVATE} --ledger book.json"
TABLE = pd.DataFrame(spiked(4000, 3) @ [[1, 1, 0], [0, 1, 0], [0, 0, 1]], columns=["age", "income", "rent"])
TABLE["site"] = np.resize(["n", "s, e", "w"], len(TABLE))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("in.csv", index=False)
    dp.Ledger.init("book.json", 9, 1e-6)

    def command(line, *more):
        try:
            status = main([*shlex.split(line), *more]) or 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return command


def charges():
    return len(dp.Ledger("book.json").summary()["releases"])


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_fit_needs_only_epsilon_and_writes_ordinary_pca_to_release_json(run, shared):
    status, out, _ = run("fit --epsilon 1", str(shared / "data" / "adult.csv"))
    release = dp.Release.load("release.json")
    assert status == 0 and "hours_per_week" in out
    assert (release.estimator, release.neighbors, release.privacy["delta"]) == (
        "classical",
        "add-remove",
        1e-9,
    )


def test_transform_adds_the_scores_of_a_fit(run):
    TABLE[:200].to_csv("in.csv", index=False)
    assert run("fit in.csv --method kendall -k 1")[0] == 0
    rows, release = TABLE.iloc[:200, :3].to_numpy(), dp.Release.load("release.json")
    assert np.allclose(release.matrix, brute_kendall(rows))
    for output, read in (("scores.csv", pd.read_csv), ("scores.parquet", pd.read_parquet)):
        assert run(f"transform release.json in.csv --output {output}")[0] == 0
        assert np.allclose(read(output)[["pc1"]], (rows - rows.mean(axis=0)) @ release.directions)
        assert list(read(output).site) == list(TABLE.site[:200])


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"{CHARGED} --columns age,incme", '"income"'),
        (f"{CHARGED} -k 4", "-k"),
        ("fit in.csv --method covariance -k 4", "-k"),
        (f"{CHARGED} --standardise", "--standardize"),
        (f"{CHARGED} --method kendall", "--epsilon"),
        (f"{CHARGED} --scale 1,x", "--scale"),
        (f"{CHARGED} --categories site=n --categories site=w", "--categories"),
        (f"{CHARGED} --pairs all --privacy-unit site", "--per-unit mean"),
        (f"{CHARGED} --output missing/out.json", "missing"),
        (f"{CHARGED} --output in.csv/out.json", "in.csv"),
        (f"{CHARGED} --output .", '"."'),
        *((f"{CHARGED} {flag} a\0b", "NUL") for flag in ("--output", "--ledger", "--config", "--start-from")),
        *((f"{CHARGED} {flag} {'9' * 5000}", flag) for flag in ("-k", "--epsilon", "--skip-rows", "--scale")),
        (f"{CHARGED} --align-to in.csv", "in.csv"),
        ("fit in.csv", "--epsilon 1"),
        ("fit --epsilon 1", "INPUT"),
        ("fit gone.csv --epsilon 1", "gone.csv"),
        ("transform in.csv in.csv --output out.csv", "in.csv"),
        ("report in.csv --output out.html", "in.csv"),
        ("plan --rows 9 --epsilon 1", "--width"),
        ("plan --rows many --width 3 --epsilon 1", "--rows"),
        ("ledger init book.json --epsilon 9", "--exist-ok"),
        (f"{CHARGED} --columns ''", "--columns is empty"),
        ("ledger", "--help"),
    ],
    ids=lambda text: repr(text[-30:]),
)
def test_bad_input_gets_status_2_and_a_short_message_and_changes_nothing(run, line, named):
    before = everything()
    status, out, err = run(line)
    assert (status, out) == (2, "") and named in err and "`" not in err and len(err) < 600
    assert everything() == before


def test_all_bad_flags_are_reported_at_once(run):
    err = run("fit in.csv --epsilon x -k 0 --standardise --engine mine --bins 9")[2]
    assert all(flag in err for flag in ("--epsilon", "-k", "--standardize", "--engine", "--histogram"))


def test_an_existing_output_is_replaced_only_on_request(run):
    Path("release.json").write_text("earlier")
    status, _, err = run(CHARGED)
    assert status == 2 and "--overwrite" in err and Path("release.json").read_text() == "earlier"
    assert charges() == 0
    assert run(CHARGED, "--overwrite")[0] == 0 and dp.Release.load("release.json").k == 2


@pytest.mark.parametrize(
    "line",
    [
        f"{PRIVATE} -o in.csv",
        f"{PRIVATE} -o link.csv",
        "fit 'i*.csv' --epsilon 2 -o in.csv",
        "fit parts --epsilon 2 -o parts/first.json",
        f"{PRIVATE} --start-from parts/first.json -o parts/first.json",
        f"{PRIVATE} --align-to parts/first.json -o ./parts/../parts/first.json",
        f"{PRIVATE} --config job.toml -o job.toml",
        f"{PRIVATE} -o book.json",
        f"{PRIVATE} -o STORED",
        f"{CHARGED} -o book.json.releases/new.json",
        "merge parts -o parts/first.json",
        "merge parts -o parts/all.json",
        "merge parts -o in.csv",
        "report parts/first.json -o in.csv",
        "sample parts/first.json --rows 9 -o in.csv",
        "transform parts/first.json other.csv -o in.csv",
        *(f"report parts/first.json -o {output}" for output in ("parts/first.json", "book.json")),
        *(
            f"sample parts/first.json --rows 9 -o {output}"
            for output in ("parts/first.json", "parts", "STORED")
        ),
        *(
            f"transform parts/first.json in.csv -o {output}"
            for output in ("in.csv", "parts", "book.json", ".")
        ),
    ],
)
def test_no_output_replaces_an_input_or_a_ledger_even_with_overwrite(run, line):
    Path("parts").mkdir(), Path("link.csv").symlink_to("in.csv"), Path("job.toml").write_text("k = 2")
    TABLE[:9].to_csv("other.csv", index=False)
    assert run(f"{CHARGED} -o parts/first.json")[0] == 0
    (stored,), before = Path("book.json.releases").glob("*.json"), everything()
    assert run(line.replace("STORED", str(stored)), "--overwrite")[0] == 2 and everything() == before


def test_a_rerun_under_a_release_id_is_free_and_needs_no_overwrite(run):
    line = f"{CHARGED} --release-id monday"
    assert run(line)[0] == 0
    before = everything()
    assert run(line)[0] == 0 and everything() == before
    Path("release.json").unlink()
    assert run(line)[0] == 0 and everything() == before
    status, _, err = run(line, "--standardize")
    assert status == 3 and "standardize" in err
    assert run(f"{CHARGED} --release-id tuesday")[0] == 2 and everything() == before
    Path("release.json").write_text("mine")
    assert run(line)[0] == 2 and Path("release.json").read_text() == "mine"


@pytest.fixture
def meanwhile():
    """Has an action run once, at a fit's first line of progress: after the output's place was checked."""
    actions, log = [], logging.getLogger("dppca_spark")

    def act(record):
        while actions:
            actions.pop()()
        return True

    log.addFilter(act)
    yield actions.append
    log.removeFilter(act)


@pytest.mark.parametrize(("more", "status"), [("", 2), ("--ledger book.json --release-id a", 1)])
def test_a_paid_release_outlives_an_output_that_vanishes(run, meanwhile, monkeypatch, tmp_path, more, status):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("gone").mkdir()
    meanwhile(Path("gone").rmdir)
    found, out, err = run(f"{PRIVATE} -o gone/out.json {more}")
    saved = dp.Release.load(re.search('saved as "(.*?)"', err)[1])
    assert found == status and dp.Release.from_json(out).to_json() == saved.to_json()
    if more:
        assert run(f"{PRIVATE} {more}")[0] == 0 and charges() == 1
        assert dp.Release.load("release.json").to_json() == saved.to_json()


def test_a_run_whose_twin_writes_their_output_first_succeeds(run, meanwhile):
    meanwhile(lambda: dp.fit("in.csv", epsilon=2, ledger="book.json", release_id="a").save("release.json"))
    assert run(f"{CHARGED} --release-id a")[0] == 0 and charges() == 1


def test_exit_statuses_tell_a_scheduler_whether_to_retry(run):
    assert run(f"{CHARGED} --min-rows 1e6")[0] == 1
    assert run(f"{CHARGED} --epsilon 50")[0] == 3
    assert not Path("release.json").exists()


def test_flags_add_to_a_job_file_and_override_it(run):
    TABLE.assign(plan=np.resize([1, 2], len(TABLE))).to_csv("in.csv", index=False, header=False)
    job = """input = "in.csv"\r\noutput = "out.json"\r\nengine = "local"\r\nmethod = "covariance"\r
        names = ["a", "b", "c", "site", "plan"]\r\nexclude = ["c"]\r\nk = 1\r\nstandardize = true\r
        categories = { plan = [2], site = ["w"] }\r\n"""
    Path("job.toml").write_text(job, encoding="utf-8-sig", newline="")
    flags = """-k 0.999 --no-standardize --categories 'site=n,"s, e"' --scale b=4,a=2"""
    assert run(f"fit --config job.toml {flags}")[0] == 0
    release, site = dp.Release.load("out.json"), TABLE.site
    expanded = np.column_stack(
        [TABLE.age / 2, TABLE.income / 4, site == "n", site == "s, e", TABLE.index % 2]
    )
    assert release.columns == ["a", "b", "site=n", "site=s, e", "plan=2"] and release.k == 5
    assert np.allclose(release.matrix, np.cov(expanded.T))


@pytest.mark.parametrize("how", ["--categories site", "--config list.toml", "--config table.toml"])
def test_labels_are_found_for_a_column_without_a_list(run, how):
    Path("list.toml").write_text('categories = ["site"]')
    Path("table.toml").write_text("categories = { site = true }")
    assert run(f"{PRIVATE} {how}")[0] == 0
    assert dp.Release.load("release.json").columns[3:] == ["site=n", "site=s, e", "site=w"]


@pytest.mark.parametrize(
    "how", ["--missing-values=-99,999", "--missing-values age=-99 --missing-values rent=999"]
)
def test_codes_for_missing_cells_are_left_out(run, how):
    TABLE.assign(
        age=TABLE.age.mask(TABLE.index < 50, -99), rent=TABLE.rent.mask(TABLE.index < 99, 999)
    ).to_csv("in.csv", index=False)
    assert run(f"fit in.csv --method covariance --on-invalid skip {how}")[0] == 0
    assert np.allclose(dp.Release.load("release.json").center, TABLE.iloc[99:, :3].mean())


@pytest.mark.parametrize(
    "job",
    [
        "k = " + "[" * 5000 + "]" * 5000,
        "[" + '"a" . ' * 100_000 + "a]",
        "k = " + "9" * 400,
        "k = " + "9" * 5000,
        "a,b\n1,MARKER\n",
        "a,b\n" + "1,MARKER\n" * 200_000,
        "categories = 3.5",
        "engine = 3",
        "group-size = 3",
    ],
    ids=lambda text: repr(text[:16]) + str(len(text)),
)
def test_a_bad_job_file_is_refused_in_a_short_line(run, job):
    Path("job.toml").write_text(job)
    status, _, err = run(PRIVATE, "--config", "job.toml")
    assert status == 2 and len(err) < 300 and "MARKER" not in err


def test_the_help_has_the_everyday_options_and_help_all_has_every_one(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status, short, _ = run("fit --help")
    assert status == 0 and len(short.splitlines()) <= 70 and "--bins" not in short
    everyday, g_dppca = short.split("\ng-DPPCA:")
    assert "--privacy-unit" in everyday and "--sign" not in everyday and "--sign" in g_dppca
    full = run("fit --help-all")[1]
    assert [name for name in ABOUT if f"--{name.replace('_', '-').removesuffix('s')}" not in full] == []
    Path("in.csv").rename("people.csv")
    assert [run(line)[0] for line in re.findall(r"^  dppca-spark (.*)", short, re.MULTILINE)] == [0, 0, 0]


def test_the_help_loads_no_engine():
    command = [sys.executable, "-X", "importtime", "-m", "dppca_spark", "fit", "--help"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not re.search(r"\| +(pyspark|pandas|opendp|matplotlib|sklearn)$", loaded, re.MULTILINE)


def test_plan_gives_pythons_figures_and_keeps_its_steps_for_verbose(run):
    line = "plan --rows 1e5 --like release.json --releases 4 --epsilon 1"
    run(PRIVATE)
    expected = dp.plan(10**5, like="release.json", releases=4, epsilon=1).to_dict()
    assert json.loads(run(line, "--json")[1]) == json.loads(json.dumps(expected))
    short, long = run(line)[1], run(line, "--verbose")[1]
    assert long.startswith(short.splitlines()[0]) and len(long.splitlines()) > len(short.splitlines())


def test_a_plan_for_peoples_rows_needs_no_id_column(run):
    assert run("plan --rows 20000 --width 5 --per-unit rows --epsilon 1")[0] == 0


def test_control_characters_reach_neither_stream(run):
    name = "a\x1b[2J\x9b\u202eb"
    pd.DataFrame({name: [1.0, 3, 1], "b": [1, 2, 4], "c\nError: x": [1, None, 2]}).to_parquet("in.parquet")
    line = "fit in.parquet --method covariance --standardize"
    refused, fitted = run(line), run(line, "--columns", f"{name},b", "--title", name)
    regressed = run("regress release.json --target b")
    assert (refused[0], fitted[0], regressed[0]) == (2, 0, 0) and "\nError: x" not in refused[2]
    assert all(text.replace("\n", "").isprintable() for text in (*refused[1:], *fitted[1:], *regressed[1:]))


def test_ledger_init_has_safe_defaults_and_takes_the_old_ones_by_name(run):
    init = "--epsilon 1 --privacy-unit id --partition-by day"
    assert run(f"ledger init new.json {init}")[0] == run(f"ledger init new.json {init} --exist-ok")[0] == 0
    assert run(f"ledger init new.json {init} --exist-ok --no-unit-spans-partitions")[0] == 3
    assert run(f"ledger init old.json {init} --delta 1e-6 --no-unit-spans-partitions")[0] == 0
    new, old = (json.loads(run(f"ledger show {name}.json --json")[1]) for name in ("new", "old"))
    assert (new["neighbors"], new["delta"], new["unit_spans_partitions"]) == ("add-remove", 1e-9, True)
    assert (old["delta"], old["unit_spans_partitions"]) == (1e-6, False)


def test_the_free_commands_answer_from_releases(run):
    TABLE.assign(rent=TABLE.rent + 3).to_csv("later.csv", index=False)
    run(f"{PRIVATE} -o a.json"), run("fit later.csv --epsilon 2 -o b.json")
    status, out, _ = run("compare a.json b.json --fail-on-change --json")
    assert status == 4 and json.loads(out)["changed"] and run("compare a.json b.json")[0] == 0
    model = json.loads(run("regress a.json --target income --predictors age --json")[1])
    assert model["coefficients"] == pytest.approx({"age": 1}, abs=0.15)
    assert run("sample a.json --rows 1e3 --seed 1 -o rows.csv")[0] == 0
    assert pd.read_csv("rows.csv").shape == (1000, 3)
    assert run("report a.json -o page.html")[0] == 0 and "income" in Path("page.html").read_text("utf-8")


def test_merge_adds_the_costs_unless_the_parts_are_declared_disjoint(run):
    (1e4 * TABLE.iloc[:, :3]).to_csv("cents.csv", index=False)
    run(f"{PRIVATE} -o a.json"), run(f"{PRIVATE} -o b.json"), run("fit cents.csv --epsilon 2 -o c.json")
    assert (
        run("merge a.json b.json -o sum.json")[0]
        == run("merge a.json b.json --disjoint -o most.json")[0]
        == 0
    )
    assert dp.Release.load("sum.json").privacy["epsilon"] > 2.5
    assert dp.Release.load("most.json").privacy["epsilon"] == pytest.approx(2)
    status, _, err = run("merge a.json c.json -o units.json")
    assert status == 2 and "--force" in err and run("merge a.json c.json -o units.json --force")[0] == 0
