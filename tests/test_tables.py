"""Every kind of table gives the same rows, people and labels, and scores come back in that kind."""

import datetime
import json
import os
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather
from scipy import sparse

import dppca_spark as dp
from dppca_spark.cli import main
from dppca_spark.options import Reading
from dppca_spark.tables.layout import Selection
from dppca_spark.tables.opening import open_table
from tests.support import as_vectors

pytestmark = pytest.mark.filterwarnings("ignore::dppca_spark.errors.DPPCAWarning")

ROWS = np.random.default_rng(0).poisson([0.5, 2, 9], (60, 3)).astype(float)
FRAME = pd.DataFrame(ROWS, columns=["x1", "x2", "x3"])
UUID = "5f0c9a1e-7b3d-4c2a-9e8f-0a1b2c3d4e5f"


def exact(table, **options):
    return dp.fit(table, k=1, method="covariance", engine="local", **options)


def saved(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(table)
    feather.write_feather(table, path) if path.suffix == ".feather" else pq.write_table(table, path, 7)
    return path


def shares(release, source):
    """The share of the rows that have each of a column's labels."""
    pairs = zip(release.columns, release.center, strict=True)
    return {name.partition("=")[2]: round(mean, 6) for name, mean in pairs if name.startswith(f"{source}=")}


KINDS = {
    "pandas": lambda folder: FRAME,
    "big-endian pandas": lambda folder: FRAME.astype(">f8"),
    "nullable pandas": lambda folder: FRAME.astype("Int64"),
    "pandas objects": lambda folder: FRAME.map(Decimal),
    "sparse pandas": lambda folder: FRAME.astype(pd.SparseDtype(float, 0)),
    "partly sparse pandas": lambda folder: FRAME.astype({"x1": pd.SparseDtype(float, 0)}),
    "polars": lambda folder: pytest.importorskip("polars").DataFrame(FRAME.assign(note="a").to_dict("list")),
    "arrow": lambda folder: pa.concat_tables([pa.table(FRAME[:9]), pa.table(FRAME[9:])]),
    "arrow batch": lambda folder: pa.RecordBatch.from_pandas(FRAME),
    "arrow stream": lambda folder: pa.table(FRAME).to_reader(),
    "array": lambda folder: ROWS,
    "fortran array": lambda folder: np.asfortranarray(ROWS, np.float16),
    "masked array": lambda folder: np.ma.masked_equal(ROWS, -1),
    "lists": lambda folder: ROWS.tolist(),
    "csr": lambda folder: sparse.csr_array(ROWS.astype(int)),
    "coo": lambda folder: sparse.coo_matrix(ROWS),
    "parquet": lambda folder: saved(FRAME, folder / "t.parquet"),
    "feather": lambda folder: saved(FRAME, folder / "t.feather"),
    "unnamed feather": lambda folder: saved(FRAME, folder / "t.feather").rename(folder / "data"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_table_is_fitted_and_scored_alike(kind, tmp_path):
    release = exact(KINDS[kind](tmp_path))
    assert (release.columns, release.n) == (["x1", "x2", "x3"], 60)
    assert release.matrix == pytest.approx(np.cov(ROWS.T))
    table = KINDS[kind](tmp_path)
    scored = release.transform(table, engine="local")
    scores = scored[:, 0] if isinstance(scored, np.ndarray) else np.asarray(scored["pc1"])
    assert scores == pytest.approx((ROWS - ROWS.mean(axis=0)) @ release.directions[:, 0])
    if hasattr(table, "columns"):
        assert type(scored) is type(table)


@pytest.mark.parametrize("stored", ["lists", "fixed lists", "vectors", "objects"])
def test_a_column_of_arrays_gives_a_column_for_each_entry(stored):
    column = {
        "lists": pa.array(ROWS.tolist()),
        "fixed lists": pa.FixedSizeListArray.from_arrays(ROWS.astype("f2").ravel(), 3),
        "vectors": as_vectors(sparse.csr_array(ROWS)),
    }.get(stored)
    release = exact(pd.DataFrame({"v": list(ROWS)}) if column is None else pa.table({"v": column}))
    assert release.columns == ["v[0]", "v[1]", "v[2]"]
    assert release.matrix == pytest.approx(np.cov(ROWS.T))


def test_a_masked_cell_and_an_array_of_another_length_are_invalid():
    masked = np.ma.masked_array(ROWS, np.arange(ROWS.size).reshape(ROWS.shape) == 1)
    for table in (masked, pa.table({"v": [[1.0], *ROWS[1:].tolist()]})):
        assert exact(table, on_invalid="skip").center == pytest.approx(ROWS[1:].mean(axis=0))
        with pytest.raises(dp.InputError, match=r'"(x2|v)" holds a missing'):
            exact(table)


def test_a_few_peoples_arrays_of_another_length_do_not_set_the_width():
    arrays = [[1.0]] * 400 + [[float(n), 2.0] for n in range(300)]
    table = pa.table({"id": [f"p{n % 5}" for n in range(400)] + [f"q{n}" for n in range(300)], "v": arrays})
    assert exact(table, privacy_unit="id", on_invalid="skip").columns == ["v[0]", "v[1]"]


def test_a_sparse_frame_is_never_dense():
    random = np.random.default_rng(1)
    cells = (np.ones(200_000), (random.integers(100_000, size=200_000), random.zipf(1.5, 200_000) % 2000))
    frame = pd.DataFrame.sparse.from_spmatrix(sparse.csc_array(cells, (100_000, 2000)))
    tracemalloc.start()
    try:
        release = dp.fit(frame, epsilon=5, max_columns=10)
        assert tracemalloc.get_traced_memory()[1] < frame.size * 8 / 10
    finally:
        tracemalloc.stop()
    assert "1" in release.columns


@pytest.mark.parametrize("options", [{}, {"exclude": ["id"]}, {"privacy_unit": "id"}])
def test_the_saved_index_of_a_filtered_frame_is_no_feature(tmp_path, options):
    frame = FRAME.assign(id=[f"p{n}" for n in range(60)]).sample(50, random_state=0)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.rename_axis("row").to_parquet(tmp_path / "named.parquet")
    frame.to_csv(tmp_path / "t.csv")
    for table in (*tmp_path.iterdir(), pa.Table.from_pandas(frame)):
        assert exact(table, **options).columns == ["x1", "x2", "x3"]


def test_two_level_names_are_given_as_pandas_spells_them():
    table = FRAME.assign(id=np.arange(60) // 2).groupby("id").agg({"x1": ["sum"], "x2": ["sum", "max"]})
    release = exact(table.reset_index(), columns=[("x2", "max"), ("x1", "sum")], privacy_unit="id")
    assert release.center == pytest.approx(table[[("x2", "max"), ("x1", "sum")]].mean().to_numpy())


@pytest.mark.parametrize("kind", ["pandas", "array", "float32", "csv"])
def test_codes_for_missing_values_are_missing_only_where_they_are_declared(kind, tmp_path):
    frame = FRAME.copy()
    frame.iloc[0, 0] = frame.iloc[1, 1] = -99.9
    frame.to_csv(tmp_path / "t.csv", index=False)
    table = {"pandas": frame, "array": frame.to_numpy(), "float32": frame.astype("f4")}.get(kind, tmp_path)
    everywhere = exact(table, missing_values=[-99.9], on_invalid="skip")
    assert everywhere.center == pytest.approx(ROWS[2:].mean(axis=0))
    in_one = exact(table, missing_values={"x1": [-99.9]}, on_invalid="skip")
    assert in_one.center == pytest.approx(frame[1:].mean().to_numpy())
    assert np.isnan(in_one.transform(frame.to_numpy())[:2, 0]).tolist() == [True, False]
    with pytest.raises(dp.OptionError, match="x9"):
        exact(table, missing_values={"x9": [-99.9]})


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["north", " north", "south", "North"], ["north", "south"]),
        (["true", "TRUE ", "false", None], [True, False]),
        ([True, True, False, None], ["1", "0"]),
        (["7.0", "7", "8", "07"], [7, 8]),
        (np.array([0.1, 0.1, 2, np.nan], "f4"), [0.1, 2]),
        (["a", "a", None, "b"], ["a", None]),
        ([1.0, 1.0, np.nan, 2.0], [1, np.nan]),
        (pd.Categorical([5, 5, 6, None], [4, 5, 6]), [5, 6]),
        (pd.cut([1, 2, 7, 99], [0, 5, 9]), [pd.Interval(0, 5), pd.Interval(5, 9)]),
        (pd.PeriodIndex(["2026-02", "2026-02", "2026-03", None], freq="M"), ["2026-02", "2026-03"]),
        ([datetime.date(2026, 2, day) for day in (1, 1, 2, 3)], ["2026-02-01", "2026-02-02"]),
    ],
)
def test_a_label_matches_its_cells_however_they_are_stored(cells, labels, tmp_path):
    frame = FRAME[:4].assign(label=cells)
    assert list(shares(exact(frame, categories={"label": labels}), "label").values()) == [0.5, 0.25]
    if not isinstance(labels[0], pd.Interval):
        frame.to_parquet(tmp_path / "t.parquet")
        assert list(shares(exact(tmp_path, categories={"label": labels}), "label").values()) == [0.5, 0.25]


def test_a_period_is_no_feature(tmp_path):
    FRAME.assign(month=pd.period_range("2020-01", periods=60, freq="M")).to_parquet(tmp_path / "t.parquet")
    assert exact(tmp_path).ignored_columns == ["month"]


def test_labels_that_the_type_cannot_hold_are_refused():
    with pytest.raises(dp.OptionError, match="values of its type"):
        exact(FRAME.assign(plan=1), categories={"plan": ["basic"]})


def test_a_found_label_shows_nobodys_spelling_and_matches_the_cells_that_were_counted():
    cells = (
        [" TRUE"] + ["true"] * 2999 + ["1.0"] * 1500 + ["1"] * 1500 + ["long" * 60] * 3000 + ["-99"] * 3000
    )
    table = pd.DataFrame({"answer": cells, "x": np.arange(12_000.0)})
    release = dp.fit(table, k=1, categories=["answer"], missing_values=[-99], epsilon=20)
    assert shares(release, "answer") == pytest.approx({"1": 0.25, "true": 0.25}, abs=0.02)


PEOPLE = [
    ["7", "7.0", "07", " 7 ", "7e0", "+7", "7.", "0.7E+1", "70e-1", "\u00a07\t"],
    ["-7", "-07.00"],
    ["0", "-0", "0E-8", ".0"],
    ["7.5", "7.50", "75e-1"],
    ["9007199254740993", "9007199254740993.0", "9.007199254740993e15"],
    ["1" + "0" * 60, "1e60"],
    [UUID, UUID.upper()],
    ["ab", " ab\u3000"],
    *(
        [one]
        for one in ["9007199254740992", "1" + "0" * 59 + "1", "AB", "a b", "0e4621", "0e8304", "e7", "-"]
    ),
    *([one] for one in ["x" * 8, "x" * 9, "x" * 8 + "\0", "x" * 8 + "y" * 8, "y" * 8 + "x" * 8]),
]
"""Each person's spellings."""


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())])
def test_each_person_counts_once_however_their_id_is_spelled(kind):
    ids = [cell for spellings in PEOPLE for cell in spellings]
    own = [float(number) for number, spellings in enumerate(PEOPLE) for _ in spellings]
    release = exact(
        pa.table({"id": pa.array(ids, kind), "x": own, "y": own}), privacy_unit="id", per_unit="mean"
    )
    assert release.n == len(PEOPLE)
    assert release.matrix[0, 0] == pytest.approx(np.var(np.arange(len(PEOPLE)), ddof=1))


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        (pa.array([1.0, 2.0**53]), "too large"),
        (pa.array([1.0, -(2.0**24)], pa.float32()), "too large"),
        (pa.array(["1", "1.23457E+17"]), "too large"),
        (pa.array(["a", " "]), "blank"),
        (pa.array([1.0, np.nan]), "null"),
        (pa.array([1, None]), "null"),
        (pa.array([b"a", b"a\xff"]).view(pa.string()), "UTF-8"),
        (pa.array([[1], [2]]), "cannot hold IDs"),
    ],
)
def test_an_id_that_may_stand_for_several_people_is_refused(ids, cause):
    with pytest.raises(dp.InputError, match=f'"id" .*{cause}'):
        exact(pa.table({"id": ids, "x": [1, 2], "y": [3, 5]}), privacy_unit="id")


def test_parts_may_drift_in_harmless_ways(tmp_path):
    saved({"a": pa.array([1, 2], pa.int8()), "b": pa.nulls(2), "note": [b"x", b"y"]}, tmp_path / "1.parquet")
    saved({"b": [1.0, 5.0], "a": [3.5, 4.5], "note": ["x", "y"], "new": ["x", "y"]}, tmp_path / "2.parquet")
    release = exact(tmp_path, on_invalid="fill")
    assert (release.center.tolist(), release.ignored_columns) == ([2.75, 3.0], ["note"])
    saved({"a": [5.0], "b": [3.0], "c": [1.0]}, tmp_path / "3.parquet")
    with pytest.raises(dp.InputError, match='"c" is not in'):
        exact(tmp_path, on_invalid="fill")
    assert exact(tmp_path, columns=["a", "b"], on_invalid="fill").n == 5


def test_ids_are_not_widened_to_floats(tmp_path):
    for name, ids in (("1", [2**53 + 1]), ("2", [1.0])):
        saved({"id": ids, "a": [1], "b": [2]}, tmp_path / f"{name}.parquet")
    with pytest.raises(dp.InputError, match='"id" is int64'):
        exact(tmp_path, privacy_unit="id")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_file_with_several_names_is_never_read_twice(tmp_path, link):
    link(saved(FRAME, tmp_path / "day=1" / "t.parquet"), tmp_path / "day=1" / "latest.parquet")
    for source in (tmp_path, f"{tmp_path}/**/*.parquet"):
        with pytest.raises(dp.InputError, match="second name"):
            exact(source)
    assert exact(f"{tmp_path}/**/latest.parquet").n == 60


def test_a_file_that_links_put_in_two_partitions_is_refused_without_their_values(tmp_path):
    (tmp_path / "ward=psych").mkdir()
    os.symlink(saved(FRAME, tmp_path / "ward=onco" / "t.parquet"), tmp_path / "ward=psych" / "t.parquet")
    with pytest.raises(dp.InputError, match="partition") as caught:
        exact(f"{tmp_path}/ward=ps*")
    assert "onco" not in str(caught.value) and "psych" not in str(caught.value)


@pytest.mark.parametrize(
    "log", ["_delta_log/0.json", ".hoodie/hoodie.properties", "metadata/v1.metadata.json"]
)
@pytest.mark.parametrize("route", ["", "t/data", "t/*/*.parquet", "t/data/part.parquet"])
def test_the_files_of_a_managed_table_are_refused_by_every_route(tmp_path, log, route):
    saved(FRAME, tmp_path / "t" / "data" / "part.parquet")
    (tmp_path / "t" / log).parent.mkdir()
    (tmp_path / "t" / log).write_text("{}")
    with pytest.raises(dp.InputError, match="deleted rows"):
        exact(f"{tmp_path}/{route}")


def test_only_committed_and_logged_files_are_read(tmp_path):
    names = [f"part-0-tid-{write}-a.parquet" for write in (1, 2, 3)]
    for folder in ("databricks", "stream"):
        for name in names:
            saved(FRAME, tmp_path / folder / name)
    (tmp_path / "databricks/_committed_1").write_text(json.dumps({"added": names[:1], "removed": []}))
    (tmp_path / "databricks/_committed_2").write_text(json.dumps({"added": names[1:2], "removed": names[:1]}))
    (tmp_path / "databricks/_started_3").touch()
    (tmp_path / "stream/_spark_metadata").mkdir()
    (tmp_path / "stream/_spark_metadata/0").write_text(f'v1\n{{"path":"file:///x/{names[0]}"}}')
    assert exact(tmp_path / "databricks").n == exact(tmp_path / "stream").n == 60


def partitioned(table, key, folder):
    """About how many rows a partition has."""
    ledger = folder / f"ledger-{len(os.listdir(folder))}.json"
    dp.Ledger.init(ledger, 100, 1e-6, partition_by="at")
    try:
        return round(dp.fit(table, k=1, partition=key, ledger=ledger, epsilon=50, engine="local").n, -2)
    except dp.NotReady:
        return 0


@pytest.mark.parametrize("kind", ["timestamps", "zoned", "csv", "dates", "folders"])
def test_a_day_or_a_month_selects_all_its_rows(kind, tmp_path):
    times = pd.date_range("2026-01-31", "2026-02-03", 3001)[:-1]
    table = pd.DataFrame(np.random.default_rng(2).normal(size=(3000, 2)), columns=["a", "b"]).assign(at=times)
    if kind == "csv":
        table.to_csv(tmp_path / "t.csv")
    if kind == "folders":
        table.assign(at=times.date).to_parquet(tmp_path / "t", partition_cols=["at"])
    source = {
        "timestamps": table,
        "zoned": table.assign(at=times.tz_localize("UTC").tz_convert("Asia/Tokyo")),
        "csv": tmp_path / "t.csv",
        "dates": table.assign(at=times.date),
        "folders": tmp_path / "t",
    }[kind]
    found = [partitioned(source, key, tmp_path) for key in ("2026-2-2", "2026-02", "2026-03-01")]
    assert found == [1000, 2000, 0]


def test_a_key_selects_all_its_spellings_and_one_that_a_cast_would_round_is_refused(tmp_path):
    table = pd.DataFrame(np.random.default_rng(3).normal(size=(2000, 2)), columns=["a", "b"])
    assert partitioned(table.assign(at=["007", "+7", "7.0", "70"] * 500), 7, tmp_path) == 1500
    with pytest.raises(dp.OptionError, match="can hold"):
        partitioned(table.assign(at=np.float32(2**24)), 2**24 + 1, tmp_path)


def transform(folder, source, output, *flags):
    exact(FRAME).save(folder / "release.json", overwrite=True)
    arguments = ["transform", folder / "release.json", source, "--output", output, *flags]
    try:
        return main([*map(str, arguments), "--engine", "local"]) or 0
    except SystemExit as stop:
        return stop.code


def test_csv_output_keeps_every_value_and_runs_no_formula(tmp_path):
    notes = ["=1+1", "-5", 'a "b",\nc', "@x"] * 15
    table = (
        pa.table(FRAME / 3)
        .append_column("=note", pa.array(notes))
        .append_column("v", pa.array([[1, 2]] * 60))
    )
    assert transform(tmp_path, saved(table, tmp_path / "t.parquet"), tmp_path / "out.csv") == 0
    back = pd.read_csv(tmp_path / "out.csv", dtype={"x1": str, "x2": str, "x3": str})
    assert (back[list(FRAME)].map(float) == FRAME / 3).all(axis=None)
    assert back["'=note"][:4].tolist() == ["'=1+1", "-5", 'a "b",\nc', "'@x"]
    assert json.loads(back["v"][0]) == [1, 2]


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_failed_run_leaves_the_old_output_and_no_draft(tmp_path, name):
    source = saved(FRAME.assign(x1=[*ROWS[1:, 0], np.nan]), tmp_path / "t.parquet")
    (tmp_path / name).write_text("old")
    assert transform(tmp_path, source, tmp_path / name, "--overwrite") == 2
    assert (tmp_path / name).read_text() == "old" and len(os.listdir(tmp_path)) == 3


def test_an_output_never_replaces_its_input_or_other_files(tmp_path):
    source = saved(FRAME, tmp_path / "in" / "part-0.parquet")
    saved(FRAME, tmp_path / "other" / "mine.parquet")
    for output in (source, source.parent, tmp_path / "other"):
        assert transform(tmp_path, f"{tmp_path}/i*/*.parquet", output, "--overwrite") == 2
    assert transform(tmp_path, f"{tmp_path}/i*/*.parquet", tmp_path / "in" / "scores.csv") == 0
    assert pd.read_csv(tmp_path / "in" / "scores.csv").columns.tolist() == [*FRAME, "pc1"]


@pytest.mark.parametrize("value", [None, "amount"])
def test_long_form_is_its_pivoted_table(value, tmp_path):
    random = np.random.default_rng(4)
    sales = pd.DataFrame({"who": random.integers(40, size=300), "what": random.choice(list("abcz"), 300)})
    sales["amount"] = random.normal(size=300)
    pivoted = sales.pivot_table("amount", "who", "what", "sum").fillna(0)[list("abc")]
    pivoted = pivoted if value else (pivoted != 0).astype(float)
    for table in (sales, saved(sales, tmp_path / "t.parquet")):
        release = exact(table, privacy_unit="who", item_column="what", value_column=value, items=list("abc"))
        assert release.matrix == pytest.approx(pivoted.cov().to_numpy())
        scores = release.transform(table, engine="local")
        assert np.asarray(scores["who"]).tolist() == pivoted.index.tolist()
        assert np.asarray(scores["pc1"]) == pytest.approx(release.transform(pivoted.to_numpy())[:, 0])


def test_a_file_that_is_rewritten_during_a_run_is_noticed(tmp_path):
    path = saved(FRAME, tmp_path / "t.parquet")
    backend, layout = open_table(path, Reading(), Selection(), "local")
    saved(FRAME[::-1].reset_index(drop=True), path)
    os.utime(path, ns=(1, 1))
    with pytest.raises(dp.RunError, match="changed"):
        backend.fold(lambda batches, _: ({"rows": len(batch)} for batch in batches), layout.reads)
