"""Real Spark processes on loopback, started from the pyspark package."""

import importlib.util
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path


def home_of(package):
    return Path(importlib.util.find_spec(package).origin).parent


def spark_submit():
    return str(home_of("pyspark") / "bin" / "spark-submit")


def clean_environment(**more):
    """For a new JVM, with no trace of a session that this process may hold."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("SPARK_", "PYSPARK_"))}
    kept.pop("PYTHONPATH", None)
    return {
        **kept,
        "SPARK_HOME": str(home_of("pyspark")),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "PYSPARK_PYTHON": sys.executable,
        **more,
    }


def bare_python(folder):
    """A Python that has numpy and pyarrow, and neither this package nor its other dependencies."""
    packages = folder / "packages"
    packages.mkdir()
    for name in ("numpy", "pyarrow"):
        for path in home_of(name).parent.glob(f"{name}*"):
            (packages / path.name).symlink_to(path)
    script = folder / "python"
    script.write_text(
        f'#!/bin/sh\nTEST_EXECUTOR_PID=$PPID PYTHONPATH="$PYTHONPATH:{packages}" exec "{sys.executable}" -S "$@"\n'
    )
    script.chmod(0o755)
    return str(script)


@contextmanager
def connect_server(folder, conf):
    """Yields the address of a Spark Connect server."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    conf = {
        **conf,
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
    }
    command = [spark_submit(), "--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    command += [*(f"--conf={key}={value}" for key, value in conf.items()), "spark-internal"]
    with open(folder / "server.log", "w") as log:
        server = subprocess.Popen(command, cwd=folder, env=clean_environment(), stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert server.poll() is None and time.monotonic() < deadline, (folder / "server.log").read_text()
            time.sleep(0.3)
        yield f"sc://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()
