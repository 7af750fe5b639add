"""Delta, Iceberg, S3 and PostgreSQL, through their real connectors."""

import socket
import threading
import traceback
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import dppca_spark as dp
from dppca_spark import files
from dppca_spark.cli import main
from dppca_spark.core import noise
from tests.support import sine, spiked

ROWS = pd.DataFrame(spiked(4000, 3), columns=list("abc")).assign(day=["2026-02-01", "2026-02-02"] * 2000)
# What the statements in `changed` leave.
LIVE = ROWS.assign(a=ROWS.a.where(ROWS.b <= 0, ROWS.a + 10)).query("c < 1")


def assert_fits(source, rows, **options):
    release = dp.fit(str(source), method="covariance", **options)
    assert (release.n, release.columns) == (len(rows), list("abc"))
    assert np.allclose(release.matrix, np.cov(rows[list("abc")].T), rtol=1e-10)
    return release


def refusal(source, **options):
    with pytest.raises(dp.DPPCAError) as caught:
        dp.fit(source, method="covariance", **options)
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.fixture
def transform(tmp_path):
    """Scores the table with the command, and gives its exit status."""
    ROWS.to_parquet(tmp_path / "rows.parquet")
    dp.fit(ROWS, method="covariance").save(tmp_path / "release.json")

    def run(output, *flags):
        try:
            main(
                [
                    "transform",
                    f"{tmp_path}/release.json",
                    f"{tmp_path}/rows.parquet",
                    "--output",
                    output,
                    *flags,
                ]
            )
        except SystemExit as stop:
            return stop.code
        return 0

    return run


@pytest.fixture(scope="module")
def rows(lake, tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.parquet"
    ROWS.to_parquet(path)
    return lake.read.parquet(str(path))


@pytest.fixture(scope="module", params=["delta", "iceberg"])
def changed(request, lake, lake_conf, rows):
    """The format, name and folder of a table that has seen an update and a delete."""
    kind = request.param
    name = {"delta": "people", "iceberg": "ice.db.people"}[kind]
    rows.write.format(kind).partitionBy("day").saveAsTable(name)
    lake.sql(f"UPDATE {name} SET a = a + 10 WHERE b > 0")
    lake.sql(f"DELETE FROM {name} WHERE c >= 1")
    if kind == "delta":
        return kind, name, f"{lake_conf['spark.sql.warehouse.dir']}/people"
    return kind, name, f"{lake_conf['spark.sql.catalog.ice.warehouse']}/db/people"


def test_a_fit_reads_the_live_rows_and_tells_no_version(lake, changed):
    assert assert_fits(f"table:{changed[1]}", LIVE).provenance["snapshot"] is None


def test_a_version_that_the_user_names_is_read_and_recorded(lake, changed):
    kind, name, _ = changed
    first = (
        0 if kind == "delta" else lake.table(f"{name}.history").sort("made_current_at").first().snapshot_id
    )
    assert assert_fits(f"table:{name}@v{first}", ROWS).provenance["snapshot"] == str(first)
    assert "no such version" in refusal(f"table:{name}@v99")


def test_dead_files_are_refused_by_every_route(lake, changed):
    kind, _, folder = changed
    data = folder if kind == "delta" else f"{folder}/data"
    for source in (f"{data}/*/*.parquet", f"{data}/day=2026-02-01"):
        for reading in ({}, {"format": "parquet", "reader_options": {"mergeSchema": "false"}}):
            assert "deleted" in refusal(source, **reading)


def test_a_partition_has_its_own_live_rows(lake, changed, tmp_path):
    ledger = dp.Ledger.init(tmp_path / "ledger.json", 20, 1e-6, partition_by="day")
    night = {"columns": list("abc"), "ledger": ledger.path, "partition": "2026-02-02"}
    release = dp.fit(f"table:{changed[1]}", epsilon=20, **night)
    assert release.n == pytest.approx((LIVE.day == "2026-02-02").sum(), abs=50)


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
@pytest.mark.parametrize("by_name", [True, False])
def test_a_commit_between_passes_is_not_seen(lake, lake_conf, rows, monkeypatch, kind, by_name):
    table = f"written_{int(by_name)}"
    name = table if kind == "delta" else f"ice.db.{table}"
    folder = lake_conf["spark.sql.warehouse.dir" if kind == "delta" else "spark.sql.catalog.ice.warehouse"]
    rows.write.format(kind).saveAsTable(name)
    draw, commits = noise.draw, [f"DELETE FROM {name} WHERE a > 0"]

    def draw_after_a_commit(*arguments):
        while commits:
            lake.sql(commits.pop())
        return draw(*arguments)

    monkeypatch.setattr(noise, "draw", draw_after_a_commit)
    source = f"table:{name}" if by_name else f"{folder}/{'' if kind == 'delta' else 'db/'}{table}"
    release = dp.fit(source, epsilon=20, format=None if by_name or kind == "delta" else kind)
    assert lake.table(name).count() < 3000
    assert np.allclose(release.matrix, ROWS[list("abc")].cov(), atol=0.5)


@pytest.mark.parametrize("again", [False, True])
def test_a_column_that_iceberg_dropped_does_not_come_back(lake, lake_conf, rows, again):
    name = f"ice.db.dropped_{int(again)}"
    rows.selectExpr("a", "b", "c", "a + 1 AS pay").writeTo(name).create()
    lake.sql(f"ALTER TABLE {name} DROP COLUMN pay")
    if again:
        lake.sql(f"ALTER TABLE {name} ADD COLUMN pay double")
    folder = f"{lake_conf['spark.sql.catalog.ice.warehouse']}/db/dropped_{int(again)}"
    for source, options in ((f"table:{name}", {}), (folder, {"format": "iceberg"})):
        assert_fits(
            source, ROWS, **options, **({"where": "pay is null", "exclude": ["pay"]} if again else {})
        )


def test_a_table_that_cannot_be_held_at_a_version_says_so(lake, rows, caplog):
    """A branch by its name refuses time travel, as a table under a row filter does."""
    rows.writeTo("ice.db.branched").create()
    assert_fits("table:ice.db.branched.branch_main", ROWS)
    assert any("cannot be held at one version" in message for message in caplog.messages)


@pytest.mark.parametrize(("kind", "name"), [("delta", "replaced"), ("iceberg", "ice.db.replaced")])
def test_a_table_that_is_replaced_keeps_its_format(lake, rows, transform, kind, name):
    rows.limit(1).selectExpr("*", "0d AS pc1", "0d AS pc2").write.format(kind).saveAsTable(name)
    assert transform(f"table:{name}", "--overwrite") == 0
    assert lake.table(name).count() == len(ROWS)
    assert lake.sql(f"DESCRIBE EXTENDED {name}").where("col_name = 'Provider'").first()[1] == kind


def test_no_output_replaces_a_ledger_table(lake, lake_conf, transform, capsys):
    ledger = dp.Ledger.init("table:default.guarded", 1.0, 1e-6)
    folder = f"{lake_conf['spark.sql.warehouse.dir']}/guarded"
    for output in ("table:GUARDED", f"table:delta.`{folder}`", f"table:parquet.`{folder}/inner`", folder):
        assert transform(output, "--overwrite") == 2 and "is a ledger" in capsys.readouterr().err
    assert ledger.summary()["releases"] == []


def test_s3_is_read_by_executors_by_sparks_reader_and_as_delta(s3, lake, rows):
    rows.write.partitionBy("day").parquet("s3a://bucket/plain")
    rows.write.format("delta").save("s3a://bucket/delta")
    assert_fits("s3a://bucket/delta", ROWS)
    for reading in ({}, {"format": "parquet"}):
        assert_fits("s3a://bucket/plain", ROWS, **reading)
        assert "deleted" in refusal("s3a://bucket/delta/*.parquet", **reading)
        assert "does not exist" in refusal("s3a://bucket/absent", **reading)


@pytest.mark.parametrize("engine", ["local", "spark"])
def test_scores_are_moved_into_place_on_s3(s3, lake, transform, engine):
    assert transform(f"s3a://bucket/{engine}/scores.csv", "--engine", engine) == 0
    assert files.read_bytes(f"s3://bucket/{engine}/scores.csv").count(b"\n") == len(ROWS) + 1
    left = s3.get_file_info(fs.FileSelector(f"bucket/{engine}", recursive=True))
    assert [one.base_name for one in left if one.is_file] == ["scores.csv"]


@pytest.fixture
def proxy(s3, s3_port, monkeypatch):
    """Stands before SeaweedFS and notes each request. It turns the first `busy` ones away."""

    class Proxy(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.seen.append(self.command)
            if len(server.seen) <= server.busy:
                return self.send_error(503)
            behind = HTTPConnection("127.0.0.1", s3_port)
            behind.request(self.command, self.path, body, dict(self.headers))
            reply = behind.getresponse()
            self.send_response(reply.status)
            for name, value in reply.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.read())

        def log_message(self, *_):
            pass

        do_GET = do_HEAD = do_PUT = do_POST = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.seen, server.busy = [], 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def test_a_busy_s3_is_outwaited(proxy):
    proxy.busy = 3
    files.write_whole("s3://bucket/paid.json", b"release", False)
    assert len(proxy.seen) > 3 and files.read_bytes("s3://bucket/paid.json") == b"release"


def test_a_fit_of_a_large_object_takes_few_requests(s3, lake, proxy):
    table = pa.Table.from_pandas(pd.DataFrame(spiked(150_000, 100)).rename(columns=str))
    pq.write_table(table, "bucket/large/t.parquet", 10_000, filesystem=s3, use_dictionary=False)
    for engine in ("spark", "local"):
        proxy.seen.clear()
        release = dp.fit("s3://bucket/large/t.parquet", epsilon=1.0, engine=engine)
        print(f"{engine}: {len(proxy.seen)} requests")  # For the figures in the docs.
        assert sine(release.directions[:, :2], np.eye(100)[:, :2]) < 0.2 and 3 < len(proxy.seen) <= 80


def test_spark_reads_and_writes_where_it_alone_has_the_credentials(s3, lake, rows, transform, monkeypatch):
    rows.write.parquet("s3a://bucket/guarded")
    files.write_whole("s3://bucket/guarded.csv", ROWS.to_csv(index=False).encode(), False)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the key")
    for source in ("s3://bucket/guarded", "s3a://bucket/guarded/*.parquet", "s3://bucket/guarded.csv"):
        assert_fits(source, ROWS)
    assert "spark" in refusal("s3://bucket/guarded", engine="local")
    assert transform("s3://bucket/scored") == 0
    assert lake.read.parquet("s3a://bucket/scored").count() == len(ROWS)


def test_a_store_that_only_spark_can_open_is_read_and_written(
    lake, hdfs, rows, transform, monkeypatch, tmp_path
):
    monkeypatch.setenv("ARROW_LIBHDFS_DIR", str(tmp_path))
    monkeypatch.delenv("HADOOP_HOME", raising=False)
    output = f"{hdfs[0]}/above/scores"
    assert [transform(output), transform(output), transform(output, "--overwrite")] == [0, 2, 0]
    assert transform(f"{hdfs[0]}/above", "--overwrite") == 2
    assert_fits(output, ROWS, exclude=["pc1", "pc2"])
    rows.write.format("delta").save(str(hdfs[1] / "delta"))
    assert_fits(f"{hdfs[0]}/delta", ROWS)


def test_postgresql_is_read_through_jdbc(lake, postgres, rows):
    rows.write.jdbc(postgres, "people")
    options = {"format": "jdbc", "reader_options": {"dbtable": "people", "password": "s3cr3t"}}
    release = assert_fits(postgres, ROWS[ROWS.day == "2026-02-02"], where="day = '2026-02-02'", **options)
    assert "s3cr3t" not in release.to_json()


def test_a_database_that_cannot_be_read_is_refused_with_the_cause(lake, postgres):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url, options, cause in [
            (postgres, {}, "dbtable"),
            (postgres, {"dbtable": "absent"}, "no such table"),
            (postgres.replace("user=test", "user=s3cr3t"), {"dbtable": "t"}, "refused the user"),
            (postgres, {"dbtable": "t", "driver": "org.example.Driver"}, "driver"),
            (
                f"jdbc:postgresql://127.0.0.1:{closed.getsockname()[1]}/db",
                {"dbtable": "t"},
                "does not answer",
            ),
        ]:
            assert cause in refusal(url, format="jdbc", reader_options=options)
