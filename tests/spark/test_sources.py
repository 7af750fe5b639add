"""No row decides a type, counts twice or lies in two partitions, whichever of Spark's readers opens the input."""

import csv
import json
import traceback
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors

import dppca_spark as dp
from dppca_spark.cli import main

MARKER = "s3cr3t"
BY_SPARK = {"format": "parquet", "reader_options": {"mergeSchema": "true"}}
OF_X = {"k": 1, "method": "covariance"}


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content) if isinstance(content, str) else pq.write_table(pa.table(content), path)
    return path


def refusal(table, kind=dp.DPPCAError, **options):
    with pytest.raises(kind) as caught:
        dp.fit(table, **OF_X, **options)
    assert MARKER not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.fixture
def transform(tmp_path):
    """Runs the command on Spark with a release whose score is x - 2."""
    dp.fit(pd.DataFrame({"x": [1.0, 3.0]}), **OF_X).save(tmp_path / "release.json")

    def run(source, output, *flags):
        release = str(tmp_path / "release.json")
        main(["transform", release, str(source), "--output", str(output), "--engine", "spark", *flags])

    return run


def test_messy_csv_files_are_read_by_executors_and_filtered_by_value(spark, tmp_path):
    folder = tmp_path / "données [1]"
    folder.mkdir()
    (folder / "a.csv").write_bytes("name;age;pay\nZoë;30,25;1.200,5\nAl;30,75;7\n".encode("utf-16"))
    (folder / "b.CSV").write_bytes('pay;age;name\r\n8,5;100;"Jo\nsé"\r\n1;41;Li\r\n'.encode())
    release = dp.fit(folder, **OF_X, exclude=["age"], where="age > 30.5")
    assert release.columns == ["pay"] and np.allclose(release.matrix, np.var([7, 8.5, 1], ddof=1))


def test_a_refusal_on_an_executor_reaches_the_driver_without_the_row(spark, tmp_path):
    path = save(tmp_path / "t.csv", f"a,b\n1,2\n3,4\n5,{MARKER},6\n7,8\n9,0\n")
    assert "t.csv" in refusal(path, dp.InputError, engine="spark")


@pytest.mark.parametrize(
    ("kind", "text", "options"),
    [
        (
            "csv",
            "x|note\n" + '1,5|a\n2,5|"b\n9|c"\n' * 10 + f"{MARKER}|\n",
            {"sep": "|", "inferSchema": "true"},
        ),
        ("json", '{"x": 1.5}\n{"x": 2.5}\n' * 10 + f'{{"x": "word", "{MARKER}": "yes"}}\n', {}),
    ],
    ids=["csv", "json"],
)
def test_no_record_decides_a_type_or_a_name_under_sparks_text_readers(spark, tmp_path, kind, text, options):
    path = save(tmp_path / f"t.{kind}", text)
    release = dp.fit(path, **OF_X, format=kind, reader_options=options, on_invalid="skip")
    assert (release.columns, release.n, release.center[0]) == (["x"], 21, 2.0)
    assert MARKER not in release.to_json()


def test_no_folder_decides_its_columns_type(spark, tmp_path):
    for ward in (3, 7):
        save(tmp_path / f"ward={ward}" / "p.parquet", {"x": [1.0, 2.0]})
    assert dp.fit(tmp_path, **OF_X, **BY_SPARK).columns == ["x"]
    assert dp.fit(tmp_path, **OF_X, **BY_SPARK, columns=["ward"]).center[0] == 5


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (f"{MARKER},1\nb,2\n", "csv"),
        ("a,a\n1,2\n", "csv"),
        ('{"v": [1, 2]}\n', "json"),
        (f'{{"v": 1}}\n{MARKER}\n', "json"),
    ],
)
def test_sparks_text_readers_refuse_what_they_would_misread(spark, tmp_path, text, kind):
    refusal(save(tmp_path / "t", text), dp.InputError, format=kind)


@pytest.mark.parametrize(
    ("marker", "route", "cause"),
    [
        ("_delta_log/0.json", "*/data/*.parquet", "deleted"),
        (".hoodie/hoodie.properties", "t/data", "deleted"),
        ("metadata/v1.metadata.json", "t/data", "deleted"),
        ("data/_started_1", "t/data", "left over"),
    ],
)
def test_sparks_reader_is_refused_dead_files(spark, tmp_path, marker, route, cause):
    save(tmp_path / "t/data/part-0-tid-1-a.parquet", {"x": [1.0, 2.0]})
    save(tmp_path / "t" / marker, "{}")
    assert cause in refusal(tmp_path / route, **BY_SPARK)


def test_xml_is_read_only_with_a_schema(spark, tmp_path):
    if spark.version < "4":
        pytest.skip("XML is built in from Spark 4")
    path = save(tmp_path / "t.xml", "<t><r><x>1.5</x></r><r><x>2.5</x></r></t>")
    reading = {"format": "xml", "reader_options": {"rowTag": "r"}}
    assert "`schema`" in refusal(path, **reading)
    assert dp.fit(path, **OF_X, **reading, schema="x DOUBLE").center[0] == 2


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_a_link_doubles_no_rows(spark, tmp_path, link):
    getattr(tmp_path / "latest.parquet", link)(save(tmp_path / "a.parquet", {"x": [1.0, 2.0]}))
    assert "one file" in refusal(spark.read.parquet(str(tmp_path)))
    assert "one file" in refusal(tmp_path, **BY_SPARK)


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("table:people", {"where": "agee > 3"}, 'Did you mean "age"'),
        ("table:people", {"where": "age >"}, "Syntax error"),
        ("table:nobody", {}, "table:nobody"),
        ("table:a b", {}, "backticks"),
        ("{a/b,a/*}", {"format": "orc"}, "twice"),
        ("a", {"format": "orc", "reader_options": {"paths": '["a"]'}}, "twice"),
        ("a", {"format": "libsvm"}, "numFeatures"),
        pytest.param(
            __file__, {"format": "csv", "reader_options": {"header": "false"}}, "`schema`", id="head"
        ),
        ("absent", {"format": "nonesuch"}, "connector"),
        ("absent", {"format": "orc"}, "does not exist"),
        pytest.param(__file__, {"format": "csv", "schema": "a NUMBR"}, "schema", id="schema"),
        (f"jdbc:absent:{MARKER}", {"format": "jdbc", "reader_options": {"dbtable": "t"}}, "driver"),
    ],
)
def test_a_mistake_in_naming_an_input_is_refused_with_its_cause(spark, source, options, cause):
    spark.range(3).toDF("age").createOrReplaceTempView("people")
    try:
        assert cause in refusal(source, (dp.InputError, dp.OptionError), **options)
    finally:
        spark.catalog.dropTempView("people")


@pytest.mark.parametrize(
    "where",
    [
        "rand(7) < 0.5",
        "monotonically_increasing_id() < 9",
        "spark_partition_id() = 0",
        "_metadata.file_size > 9",
        "p < current_date",
        "p < `now` ()",
        "p < now\n(\t)",
        "p = '${spark.master}'",
        r"p = 'it\'s' or x in (select 1) or p = '\''",
        "x > 0 -- it's\n and exists(/**/values (1)) --'",
        "x > ${spark.sql.shuffle.partitions}",
    ],
)
def test_a_condition_must_be_a_function_of_the_row(spark, tmp_path, where):
    frame = spark.read.parquet(str(save(tmp_path / "t.parquet", {"x": [1.0, 2.0], "p": ["a", "b"]})))
    refusal(frame, dp.OptionError, where=where)


def test_a_condition_cannot_hide_a_subquery_in_a_function(spark):
    if spark.version < "4":
        pytest.skip("SQL functions came with Spark 4")
    spark.sql(
        "CREATE OR REPLACE TEMPORARY FUNCTION mean_x() RETURNS DOUBLE RETURN SELECT avg(id) FROM range(9)"
    )
    spark.sql("CREATE OR REPLACE TEMPORARY FUNCTION twice(v BIGINT) RETURNS BIGINT RETURN 2 * v")
    assert "subquery" in refusal(spark.range(9), dp.OptionError, where="id > mean_x()")
    assert dp.fit(spark.range(9), **OF_X, where="twice(id) < 7").n == 4


def test_text_in_a_condition_stays_text(spark):
    texts = ["/* x", "it's select", "(from\\", "now()", "", "other"]
    frame = spark.createDataFrame(list(enumerate(texts)), "x long, `select` string").alias("t")
    release = dp.fit(frame, **OF_X, where=r"""t.`select` in ("/* x", 'it\'s select', r'(from\', 'now()')""")
    assert (release.n, release.center[0]) == (4, 1.5)


DAYS = [
    "2026-2-1",
    " 2026-02-01T10:30",
    "2026-01-31 23:30:00-01:00",
    "2026-02-01 00:30:00+01:00",
    "2026-02-10",
]
MOMENTS = [datetime(2026, 2, 1), datetime(2026, 2, 1, 23, 59, 59, 999_999), datetime(2026, 2, 2)]


@pytest.mark.parametrize(
    ("cells", "key", "selected"),
    [
        (pa.array(DAYS), "2026-02-01", 3),
        (pa.array(DAYS), "2026-02", 4),
        (pa.array(["007", "+7.0", "17", "7.5", None]), "7", 2),
        (pa.array(MOMENTS, pa.timestamp("us", "UTC")), "2026-02-01", 2),
        (pa.array([date(2026, 2, 1), date(2026, 2, 28), date(2026, 3, 1)]), "2026-02", 2),
        (pa.array([7, 8]), "07", 1),
    ],
)
def test_a_partition_holds_its_rows_however_they_are_spelled_in_any_time_zone(
    spark, tmp_path, cells, key, selected
):
    table = {
        "x": np.arange(1000.0 * len(cells)),
        "a.day": cells.take(np.arange(1000 * len(cells)) % len(cells)),
    }
    frame = spark.read.parquet(str(save(tmp_path / "t.parquet", table)))
    ledger = dp.Ledger.init(tmp_path / "ledger.json", 5, 1e-6, partition_by="a.day")
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        release = dp.fit(frame, k=1, epsilon=5, columns=["x"], ledger=ledger.path, partition=key)
    finally:
        spark.conf.unset("spark.sql.session.timeZone")
    assert release.n == pytest.approx(1000 * selected, abs=200)


@pytest.mark.parametrize("name", ["t.csv", "export"])
def test_times_that_spark_would_read_in_its_own_zone_name_no_partition(spark, tmp_path, name):
    path = save(tmp_path / name, "x,day\n1,2026-02-01 00:00:00\n")
    ledger = dp.Ledger.init(tmp_path / "ledger.json", 1, 1e-6, partition_by="day")
    night = {"epsilon": 1, "columns": ["x"], "ledger": ledger.path, "partition": "2026-02-01"}
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        with pytest.raises(dp.InputError, match="Asia/Tokyo"):
            dp.fit(path, k=1, format="csv", schema="x INT, day TIMESTAMP", **night)
    finally:
        spark.conf.unset("spark.sql.session.timeZone")


def test_every_parquet_type_passes_through_scoring(spark, tmp_path, transform):
    when = pa.array([datetime(2024, 1, 5)], pa.timestamp("ns"))
    cells = {
        "x": (pa.array([5.0]), 5.0),
        "huge": (pa.array([2**64 - 1], pa.uint64()), Decimal(2**64 - 1)),
        "bytes": (pa.array([[1, 255]], pa.list_(pa.uint8(), 2)), [1, 255]),
        "long": (pa.array([["a"]], pa.large_list(pa.large_string())), ["a"]),
        "inner": (pa.StructArray.from_arrays([when], ["when"]), (datetime(2024, 1, 5),)),
        "map": (pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int32())), {"k": 1}),
        "wide": (pa.array([Decimal("1.5")], pa.decimal256(50, 1)), 1.5),
        "clock": (pa.array([time(1, 2, 3)], pa.time32("ms")), "01:02:03.000"),
        "span": (pa.array([timedelta(seconds=1)], pa.duration("ns")), timedelta(seconds=1)),
        "code": (pa.array([b"ab"], pa.binary(2)), b"ab"),
        "none": (pa.nulls(1), None),
    }
    transform(
        save(tmp_path / "odd.parquet", {name: pair[0] for name, pair in cells.items()}), tmp_path / "out"
    )
    expected = {name: pair[1] for name, pair in cells.items()} | {"pc1": 3.0}
    assert spark.read.parquet(str(tmp_path / "out")).first().asDict() == expected


def test_vectors_and_text_that_spark_wrote_are_scored_as_they_were(spark, tmp_path, transform):
    rows = [("=1+1", 2.5, Vectors.sparse(3, {1: 2.0})), ("-5", 3.0, Vectors.dense([1.0, 2.0, 3.0]))]
    frame = spark.createDataFrame(rows, ["a.b", "x", "v"]).coalesce(1)
    frame.write.parquet(str(tmp_path / "in"))
    transform(tmp_path / "in", tmp_path / "out")
    assert spark.read.parquet(str(tmp_path / "out")).drop("pc1").collect() == rows
    transform(tmp_path / "in", tmp_path / "out.csv")
    header, first, _ = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["a.b", "x", "v", "pc1"]
    assert (first[0], json.loads(first[2]), float(first[3])) == ("'=1+1", [0, 2, 0], 0.5)


@pytest.mark.parametrize("output", ["scores [1]", "table:kept_scores"])
def test_an_output_is_replaced_only_when_asked_and_only_by_a_whole_one(spark, tmp_path, transform, output):
    in_catalog = output.startswith("table:")
    output = output if in_catalog else str(tmp_path / output)
    good, bad = (
        save(tmp_path / f"{name}.parquet", {"x": [1.0, x]}) for name, x in (("good", 7.0), ("bad", None))
    )
    transform(good, output)
    try:
        for source, flags in ((good, []), (bad, ["--overwrite", "--on-invalid", "error"])):
            with pytest.raises(SystemExit, match="2"):
                transform(source, output, *flags)
        assert dp.fit(output, **OF_X, columns=["pc1"]).center[0] == 2
    finally:
        spark.sql("DROP TABLE IF EXISTS kept_scores")
