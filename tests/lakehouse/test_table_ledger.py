"""A ledger in a real Delta table: races between threads and between JVMs, crashes, and refusals."""

import contextlib
import json
import os
import random
import secrets
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp
from dppca_spark import files
from dppca_spark.errors import InputError, LedgerError
from dppca_spark.ledger import delta
from dppca_spark.ledger.accounts import Ledger
from tests.privacy import ledgers

TWO = 1.5  # At delta 1e-6, two releases of epsilon 1 cost 1.46 and three cost 1.81.


def asking(release_id, partition=None, **options):
    return ledgers.asking(release_id, partition=partition, options=options)


def started(name, epsilon):
    return Ledger.init(f"table:{name}", epsilon, 1e-6, partition_by="day")


def charges(lake, name):
    """Read without the ledger's own code, as the docs advise."""
    (row,) = lake.sql(f"SELECT CAST(data AS STRING) FROM {name} WHERE dppca_ledger = 'accounts'").collect()
    return json.loads(row[0])["releases"]


def together(work, calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(work, calls))


@pytest.fixture(scope="module")
def roomy(lake):
    started("spark_catalog.default.roomy", 1000)
    return "table:roomy"


@pytest.fixture
def unlocked(monkeypatch):
    """Leave the races to Delta, as on a cloud's storage. On a local disk, our own lock would decide them."""
    monkeypatch.setattr(delta, "locked", lambda folder: contextlib.nullcontext())


def test_racing_runs_start_one_ledger_and_never_overspend_it(lake, unlocked):
    def start(epsilon):
        with contextlib.suppress(InputError):
            return started("raced", epsilon) and epsilon

    (total,) = filter(None, together(start, [TWO, TWO + 0.1]))
    assert Ledger("table:raced").summary()["total_epsilon"] == total

    def charge(call):
        with contextlib.suppress(LedgerError):
            return Ledger("table:raced").charge(asking(*call)) and call[0]

    won = together(charge, list(zip("0123", ["a", "a", "b", None], strict=True)))
    entries = charges(lake, "raced")
    assert sorted(entry["release_id"] for entry in entries) == sorted(filter(None, won))
    count = Counter(entry.get("partition") for entry in entries)
    assert count in ({None: 1, "a": 1, "b": 1}, {"a": 2, "b": 1})


def test_a_large_release_comes_back_whole_to_a_run_that_stores_second(roomy):
    ledger, large = Ledger(roomy), random.Random(0).randbytes(delta.PIECE_BYTES + 1000)
    charge = ledger.charge(asking(None))
    assert ledger.store(charge, large) == large
    assert Ledger(roomy).store(charge, b"second") == large


def test_users_text_stays_text_and_neither_a_lost_reply_nor_a_rerun_pays_again(roomy):
    text = "'); DROP TABLE roomy; -- \\' ${spark.master} {x} :p ? é\n\0"
    ledger, wanted = failing(Ledger(roomy), 0, files.Outage("lost")), asking(text, text, where=text)
    assert ledger.store(ledger.charge(wanted), text.encode()) == text.encode()
    assert Ledger(roomy).charge(wanted).release == text.encode()
    (entry,) = (one for one in ledger.summary()["releases"] if one["release_id"] == text)
    assert (entry["partition"], entry["options"], entry["stored"]) == (text, {"where": text}, True)


def test_a_nightly_fit_is_charged_to_the_table_and_held_by_it(roomy):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 3)), columns=["a", "b", "c"])
    release = dp.fit(rows.assign(day="mon"), epsilon=1, delta=1e-6, ledger=roomy, partition="mon")
    assert release.provenance["ledger"]["path"] == roomy and release.neighbors == "add-remove"
    assert Ledger(roomy).holds(release.provenance)


class Crash(BaseException):
    pass


def failing(ledger, step, fault):
    """Have the ledger's write of that number go through, and then raise the fault."""
    write, left = ledger._store._write, iter(range(step, -1, -1))

    def once(query):
        reply = write(query)
        if next(left, None) == 0:
            raise fault
        return reply

    ledger._store._write = once
    return ledger


def test_a_crash_after_any_write_never_understates_or_gives_two_results(lake, roomy):
    for step, written in enumerate([b"the charge", b"the rows", b"the claim"]):
        ledger = failing(Ledger(roomy), step, Crash())
        with pytest.raises(Crash):
            ledger.store(ledger.charge(asking("crash")), written)
    assert Ledger(roomy).charge(asking("crash")).release == b"the claim"
    assert [one["release_id"] for one in charges(lake, "roomy")].count("crash") == 3


RIVAL = """
import json, sys, time
from pyspark.sql import SparkSession
from tests.lakehouse.test_table_ledger import Ledger, asking

SparkSession.builder.config(map=json.loads(sys.argv[1])).getOrCreate()
ledger = Ledger(sys.argv[2])
for number in range(20):
    ledger.charge(asking(f"theirs {number}"))
    print(f"theirs {number}", flush=True)
    time.sleep(1 + 2 * number)  # Or it would win every race.
"""


def test_another_driver_that_races_and_is_killed_loses_no_charge(lake, lake_conf, roomy, request, tmp_path):
    folder = lake.sql("DESCRIBE DETAIL roomy").first()["location"]
    command = [sys.executable, "-c", RIVAL, json.dumps(lake_conf), f"table:delta.`{folder}`"]
    ledger, ours = Ledger(roomy), [f"ours {number}" for number in range(2)]
    with open(tmp_path / "log", "w") as log:
        options = {"stdout": subprocess.PIPE, "stderr": log, "text": True, "start_new_session": True}
        rival = subprocess.Popen(command, cwd=request.config.rootpath, **options)
    try:
        theirs = [rival.stdout.readline().strip()]
        assert theirs == ["theirs 0"], (tmp_path / "log").read_text()[-3000:]
        for name in ours[:-1]:
            ledger.charge(asking(name))
    finally:
        os.killpg(rival.pid, signal.SIGKILL)
    theirs += rival.communicate()[0].splitlines()
    ledger.charge(asking(ours[-1]))
    count = Counter(one["release_id"] for one in charges(lake, "roomy"))
    assert {count[name] for name in ours + theirs} == {1}


def test_only_a_delta_table_of_our_own_making_is_a_ledger(lake, roomy):
    lake.sql("CREATE TABLE patients USING parquet AS SELECT 'secret' AS data")
    lake.sql("CREATE TABLE copied USING parquet AS SELECT * FROM roomy WHERE dppca_ledger = 'accounts'")
    lake.sql("CREATE TABLE ice.db.copied USING iceberg AS SELECT * FROM copied")
    lake.sql("CREATE VIEW viewed AS SELECT * FROM roomy")
    for name, message in [
        ("patients", "exists and is not a ledger"),
        ("copied", "not a Delta table"),
        ("ice.db.copied", "not a Delta table"),
        ("ice.db.new", "Cannot use"),
        ("viewed", "not a Delta table"),
        ("roomy", "already exists"),
        ("absent.new", "SCHEMA_NOT_FOUND"),
        ("a; DROP TABLE roomy", "names no table"),
        ("`${spark.master}`", "names no table"),
    ]:
        with pytest.raises(InputError, match=message) as refusal:
            started(name, 1)
        assert "secret" not in str(refusal.value)
    assert lake.table("patients").count() == 1 and not lake.catalog.tableExists("ice.db.new")
    with pytest.raises(InputError, match="no ledger"):
        Ledger("table:default.absent").summary()


def test_a_table_whose_updates_all_win_is_refused_at_init(lake, monkeypatch):
    monkeypatch.setattr(delta.DeltaStore, "_update", lambda *_: True)
    with pytest.raises(InputError, match="let two writers make the same update"):
        started("lax", 1)
    with pytest.raises(InputError, match="no ledger"):
        Ledger("table:lax").summary()


def test_a_table_on_s3_whose_log_knows_only_one_driver_is_refused(lake, s3):
    with pytest.raises(InputError, match="S3DynamoDBLogStore"):
        started(f"delta.`s3a://bucket/{secrets.token_hex(4)}`", 1)
