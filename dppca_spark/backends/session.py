"""The session for a table that came without one: the platform's if there is one, or else a quiet one of our own."""

import os
import re
import shutil
import sys
from typing import Any

from dppca_spark.errors import RunError

_own: list[Any] = []


def current() -> Any:
    """The active SparkSession, or a new one."""
    import pyspark.sql

    if active := pyspark.sql.SparkSession.getActiveSession():
        return active
    hosted = os.environ.keys() & {"SPARK_REMOTE", "DATABRICKS_RUNTIME_VERSION"}
    # A session that another thread started is not active in this one.
    if hosted or pyspark.SparkContext._active_spark_context:
        return pyspark.sql.SparkSession.builder.getOrCreate()
    _own[:] = [_start()]
    return _own[0]


def stop_own() -> None:
    """Stop the session that `current` started, if it started one. This loads no pyspark."""
    while _own:
        _own.pop().stop()


def _start() -> Any:
    import pyspark.sql

    settings = {"spark.ui.showConsoleProgress": "false"}
    # Under spark-submit, the Python has been chosen and the JVM started.
    if "PYSPARK_GATEWAY_PORT" not in os.environ:
        if not (os.environ.get("JAVA_HOME") or shutil.which("java")):
            raise RunError('Spark needs Java 17 or later. Install it, or use `engine="local"`.')
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        settings["spark.app.name"] = "dppca-spark"
        if not os.environ.keys() & {"PYSPARK_SUBMIT_ARGS", "SPARK_CONF_DIR", "SPARK_HOME", "MASTER"}:
            os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
            settings["spark.driver.memory"] = f"{1024 + 256 * (os.cpu_count() or 1)}m"
    # Only the JVM knows the master. A local one gives a task a single attempt, unless its name asks for more.
    pyspark.SparkContext._ensure_initialized(conf=pyspark.SparkConf().setAll(list(settings.items())))
    local = re.fullmatch(r"local(?:\[(\d+|\*)\])?", pyspark.SparkConf().get("spark.master", "local[*]"))
    if local:
        settings["spark.master"] = f"local[{local[1] or 1},4]"
    session = pyspark.sql.SparkSession.builder.config(map=dict(settings)).getOrCreate()
    # A failed task's log line may quote cells too, and in local mode it would reach our standard error.
    session.sparkContext.setLogLevel("OFF")
    return session
