"""A fit on Spark is the fit of the same rows, whatever their types, their partitions and the way they are read."""

from decimal import Decimal

import numpy as np
import pandas as pd
import psutil
import pyarrow.parquet as pq
import pytest
from chispa import assert_df_equality
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from scipy import sparse

import dppca_spark as dp
from dppca_spark.tables.layout import Selection
from dppca_spark.tables.spark import of_frame
from tests.support import brute_kendall, parquet_frame, sine, spiked

VALUES = np.round(spiked(40, 4), 3) * (np.random.default_rng(0).random((40, 4)) < 0.6)


@pytest.fixture(params=["path", "frame"])
def on_spark(request, spark, tmp_path):
    """Saves a pandas frame as Parquet files, for the executors or for Spark to read."""

    def save(table):
        frame = parquet_frame(spark, table, tmp_path, 3)
        return frame if request.param == "frame" else tmp_path

    return save


@pytest.fixture(scope="module")
def typed(spark):
    """The same numbers as vectors, arrays and decimals."""
    rows = [
        (
            Vectors.sparse(4, {i: v for i, v in enumerate(row) if v}) if number % 3 else Vectors.dense(row),
            row,
            [Decimal(str(value)) for value in row],
            Decimal(str(row[0])),
        )
        for number, row in enumerate(VALUES.tolist())
    ]
    return spark.createDataFrame(rows, ["vector", "array", "decimals", "a"])


def test_vectors_arrays_and_decimals_are_read_as_their_doubles(typed):
    release = dp.fit(typed, method="covariance")
    assert np.allclose(release.matrix, np.cov(np.c_[VALUES, VALUES, VALUES, VALUES[:, 0]].T), atol=1e-12)
    assert release.columns[3:5] == ["vector[3]", "array[0]"]


def test_scoring_keeps_the_other_columns_as_they_were(typed):
    odd = ["timestamp'2020-01-02 03:04:05' as time", "map('k', a) as map", "struct(a, 1 as b) as pair"]
    frame = typed.selectExpr("*", *odd, "null as nothing")
    release = dp.fit(frame, method="covariance", columns=["vector"])
    scored = release.transform(frame)
    assert_df_equality(scored.drop("pc1", "pc2"), frame, ignore_nullable=True)
    assert np.allclose(
        scored.select("pc1", "pc2").collect(), (VALUES - VALUES.mean(axis=0)) @ release.directions
    )


def test_every_type_of_number_and_any_name_is_read(spark):
    rows = [
        (1, 20, 300, 7, 2**40, 0.5, True),
        (-2, 10, 100, 9, 2**41, 1.5, False),
        (3, 0, 200, 1, 2**39, -2.0, True),
    ]
    frame = spark.createDataFrame(
        [*rows, (1, 1, 1, None, 1, 1.0, True)], "a byte, b short, c int, d int, e long, f float, g boolean"
    )
    names = ["x", "X", "a.b", "a b", "`", "größe", "a, b"]
    release = dp.fit(frame.toDF(*names), method="covariance", standardize=True, on_invalid="skip")
    assert release.columns == names
    assert np.allclose(release.matrix, np.corrcoef(np.array(rows, dtype=float).T))
    scored = release.transform(frame.toDF(*names))
    assert scored.columns == [*names, "pc1", "pc2"]
    assert [row[-1] is None for row in scored.collect()] == [False, False, False, True]


def test_hundreds_of_tiny_and_empty_partitions_change_nothing(spark):
    frame = spark.range(0, 200, 1, 300).selectExpr("id % 7 as a", "id * id % 11 as b")
    expected = brute_kendall(np.array([[i % 7, i * i % 11] for i in range(200)], dtype=float))
    assert np.abs(dp.fit(frame, method="kendall").matrix - expected).max() < 1e-13


def test_all_pairs_across_blocks_agree_with_a_loop(on_spark):
    distinct, times = spiked(100, 3), 300  # So many rows that they make several blocks.
    rows = np.random.default_rng(0).permutation(np.repeat(distinct, times, axis=0))
    expected = brute_kendall(distinct) * (100 * 99 * times**2) / (len(rows) * (len(rows) - 1))
    release = dp.fit(on_spark(pd.DataFrame(rows, columns=list("abc"))), method="kendall", pairs="all")
    assert np.abs(release.matrix - expected).max() < 1e-12


def test_a_private_fit_of_a_sampled_table_finds_its_covariance(on_spark):
    table = pd.DataFrame(spiked(600_000, 3) + 50, columns=list("abc"))
    table.loc[::10, "b"] = np.nan
    release = dp.fit(on_spark(table), epsilon=1.0)
    assert release.n == pytest.approx(600_000, abs=1000)
    assert np.allclose(release.center, 50, atol=0.05) and np.allclose(release.matrix, table.cov(), atol=0.1)


def test_a_cell_outside_the_sample_is_refused_before_the_charge(on_spark, tmp_path_factory):
    table = pd.DataFrame(spiked(600_000, 2), columns=["a", "b"])
    table.loc[123_456, "b"] = np.nan
    ledger = dp.Ledger.init(tmp_path_factory.mktemp("ledger") / "ledger.json", 10, 1e-7)
    with pytest.raises(dp.InputError, match='"b"'):
        dp.fit(on_spark(table), epsilon=1.0, on_invalid="error", ledger=ledger.path)
    assert ledger.summary()["releases"] == []


def test_a_persons_rows_meet_however_they_are_spread_and_spelled(on_spark):
    random = np.random.default_rng(0)
    ids = random.permutation(np.r_[np.zeros(30_000, int), random.integers(1, 5000, 120_000)])
    table = pd.DataFrame(spiked(len(ids), 3), columns=list("abc"))
    means = table.groupby(ids).mean()
    spelled = np.where(random.random(len(ids)) < 0.5, ids.astype(str), np.char.add(" 0", ids.astype(str)))
    release = dp.fit(
        on_spark(table.assign(id=spelled)), method="covariance", privacy_unit="id", per_unit="mean"
    )
    assert release.n == len(means) and np.allclose(release.matrix, means.cov(), rtol=1e-10)


def test_a_private_fit_by_person_finds_the_rows_directions(on_spark):
    table = pd.DataFrame(spiked(100_000, 3), columns=list("abc")).assign(id=np.arange(100_000) % 20_000)
    release = dp.fit(on_spark(table), epsilon=1.0, privacy_unit="id")
    assert sine(release.directions, np.eye(3)[:, :2]) < 0.05
    assert release.eigenvalues[0] == pytest.approx(9, rel=0.1)


def test_ids_that_a_collation_holds_equal_are_not_taken_for_two_people(spark):
    if spark.version < "4":
        pytest.skip("collations came with Spark 4")
    rows = "('a', 1), ('B', 7), (' A', 2), ('a', 6), ('b', 9), ('c', 1)"
    frame = spark.sql(f"select collate(id, 'UTF8_LCASE') id, x from values {rows} t(id, x)")
    options = {"k": 1, "method": "covariance", "privacy_unit": "id", "per_unit": "mean"}
    with pytest.raises(dp.InputError, match="collation"):
        dp.fit(frame, **options)
    release = dp.fit(frame.selectExpr("collate(lower(id), 'UTF8_BINARY') as id", "x"), **options)
    assert release.n == 3 and np.allclose(release.matrix, np.var([3, 8, 1], ddof=1))


def test_long_form_is_fitted_with_found_items_and_scored_one_row_a_person(on_spark, spark, tmp_path):
    random = np.random.default_rng(0)
    people, items = np.repeat(np.arange(20_000), 6), random.integers(4, size=120_000)
    items += 4 * (people % 2)  # Two tastes.
    sales = pd.DataFrame({"customer": people, "product": items}).sample(frac=1, random_state=0)
    release = dp.fit(on_spark(sales), epsilon=1.0, privacy_unit="customer", item_column="product")
    bought = sparse.csr_array((np.ones(len(people)), (people, items))).sign().toarray()
    assert release.columns == [f"product={item}" for item in range(8)]
    assert sine(release.directions[:, :1], np.linalg.eigh(np.cov(bought.T))[1][:, -1:]) < 0.05
    scored = np.array(sorted(release.transform(spark.read.parquet(str(tmp_path))).collect()))
    assert np.allclose(scored, np.c_[np.arange(20_000), (bought - release.center) @ release.directions])


def test_a_wide_vector_is_fitted_on_its_chosen_columns(spark):
    rows = [(Vectors.sparse(6000, {4000 + row % 2: 1.0, 5000 + row % 900: 1.0}),) for row in range(4000)]
    frame = spark.createDataFrame(rows, ["v"])
    release = dp.fit(frame, k=1, epsilon=2.0, max_columns=20)
    loadings = dict(zip(release.columns, release.directions[:, 0], strict=True))
    assert abs(loadings["v[4000]"] - loadings["v[4001]"]) > 1.3
    assert len({round(row.pc1) for row in release.transform(frame).collect()}) == 2


def test_a_matrix_too_large_for_one_record_arrives_whole(spark, tmp_path):
    rows = spiked(30, 800)
    frame = parquet_frame(spark, pd.DataFrame({"v": list(rows)}), tmp_path)
    assert np.allclose(dp.fit(frame, method="covariance").matrix, np.cov(rows.T), atol=1e-12)


def test_long_dense_vectors_reach_python_in_batches_of_a_bounded_size(spark):
    """Spark 3.5 by itself would put all 3,000 rows, or 480 MB, in one."""

    def scan(batches, task):
        for batch in batches:
            yield {"rows": batch.num_rows, "resident": [psutil.Process().memory_info().rss]}

    frame = spark.range(0, 3000, 1, 1).selectExpr("array_repeat(double(id), 20000) as v")
    totals = of_frame(frame, None, Selection()).backend().fold(scan, ["v"])
    assert totals["rows"] == 3000 and max(totals["resident"]) < 480e6


def test_a_vector_keeps_its_entries_names_and_is_not_scored_in_another_order(spark):
    frame = spark.range(20).selectExpr("id as age", "id % 3 as visits")

    def assembled(*names):
        return VectorAssembler(inputCols=list(names), outputCol="v").transform(frame).select("v")

    release = dp.fit(assembled("age", "visits"), method="covariance")
    assert release.columns == ["age", "visits"]
    assert release.transform(assembled("age", "visits").withMetadata("v", {})).count() == 20
    with pytest.raises(dp.InputError, match='"v"'):
        release.transform(assembled("visits", "age"))


def test_an_encoders_labels_do_not_name_a_vectors_entries(spark):
    frame = spark.createDataFrame([(Vectors.dense(row),) for row in VALUES[:, :2]], ["v"])
    entries = {"numeric": [{"idx": 0, "name": "age"}], "binary": [{"idx": 1, "name": "ward_secret"}]}
    frame = frame.withMetadata("v", {"ml_attr": {"num_attrs": 2, "attrs": entries}})
    assert dp.fit(frame, method="covariance").columns == ["age", "v[1]"]


def test_a_table_in_memory_can_be_sent_to_spark(spark, tmp_path):
    pd.DataFrame(VALUES, columns=list("abcd")).to_parquet(tmp_path / "t.parquet")
    for table in (VALUES, pq.read_table(tmp_path / "t.parquet")):
        assert np.allclose(dp.fit(table, method="covariance", engine="spark").matrix, np.cov(VALUES.T))


def test_the_callers_session_is_left_as_it_was(spark):
    def state():
        return sorted(map(tuple, spark.sql("set").collect())), spark.catalog.listTables()

    before = state()
    dp.fit(spark.range(5000).selectExpr("id", "id % 7 as b"), epsilon=1, where="b > 0")
    assert state() == before
