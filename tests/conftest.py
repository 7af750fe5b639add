import os
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

from tests import seeding
from tests.spark.servers import connect_server
from tests.support import needed, parquet_frame

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=HealthCheck,
)
settings.load_profile("seeded")

os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
# The jobs here are too short for the JVM's optimising compiler to pay for itself.
os.environ.setdefault(
    "JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m -XX:+UseSerialGC"
)
os.environ["PYSPARK_PYTHON"] = sys.executable


@pytest.fixture(scope="session")
def shared():
    """The folder of real tables and reference results beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    needed((folder / "data" / "adult.csv").exists(), "the real tables are not in ../shared/data")
    return folder


def pytest_addoption(parser):
    parser.addoption(
        "--connect", action="store_true", help="run the Spark tests against a Spark Connect server"
    )
    parser.addoption("--seed", default="0", help="seeds the noise and the sampling of all tests of accuracy")
    parser.addoption("--quick", action="store_true", help="leave out the tests marked java or slow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _needs_java(item):
            item.add_marker("java")
            if _varies(item):
                item.add_marker("varies")
        if "browser" in item.path.name:
            item.add_marker("slow")
    if config.getoption("--quick"):
        left_out = {item for item in items if any(map(item.get_closest_marker, ("java", "slow")))}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def _varies(item):
    """Whether a test that needs Java may come out otherwise on another version or kind of Spark."""
    uses_session = {"spark", "on_engine"} & set(item.fixturenames)
    return uses_session and item.path.parent.name == "spark" and not item.get_closest_marker("any_spark")


def _needs_java(item):
    """By the fixtures that a test asks for, or else by its folder."""
    if "spark" in item.fixturenames:
        return True
    if "on_engine" in item.fixturenames:
        return item.callspec.params["on_engine"] == "spark"
    return item.path.parent.name in ("spark", "lakehouse")


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    """A fixture that several tests share gets the same draws whichever of them comes first."""
    if fixturedef.scope != "function":
        seeding.seed(
            request.config.getoption("--seed"), fixturedef.argname, getattr(request, "param_index", 0)
        )


@pytest.fixture(autouse=True)
def seeded(request):
    """Every test draws seeded noise and samples, unless it is marked `real_noise`."""
    if request.node.get_closest_marker("real_noise"):
        seeding.unseed()
    else:
        seeding.seed(request.config.getoption("--seed"), request.node.nodeid)


def pytest_runtest_setup(item):
    if item.get_closest_marker("connect") and not item.config.getoption("--connect"):
        pytest.skip("needs --connect")
    on_engine = getattr(item, "callspec", None) and item.callspec.params.get("on_engine")
    _activate(on_engine == "spark" or not {"spark", "lake"}.isdisjoint(item.fixturenames))


def _activate(wanted):
    """An active session sends files to Spark. So only a test that asks for one has it, from its first fixture on."""
    classic = sys.modules.get("pyspark.sql.session")
    session = classic and classic.SparkSession._instantiatedSession
    if session is not None and session._sc._jsc is not None:
        java = session._jvm.SparkSession
        java.setActiveSession(session._jsparkSession) if wanted else java.clearActiveSession()
    for session in _connected:
        type(session)._active_session.session = type(session)._default_session = session if wanted else None


_connected = []
"""The Spark Connect session, once there is one."""


@pytest.fixture(scope="session")
def spark(request, tmp_path_factory):
    if request.config.getoption("--quick"):
        pytest.skip("needs Java")  # For a test that asks for the session only once it runs.
    from pyspark.sql import SparkSession

    folder = tmp_path_factory.mktemp("spark")
    conf = {
        "spark.master": "local[2]",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "4",
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
    }
    with ExitStack() as stack:
        if request.config.getoption("--connect"):
            session = SparkSession.builder.remote(
                stack.enter_context(connect_server(folder, conf))
            ).getOrCreate()
            _connected.append(session)
        else:
            session = SparkSession.builder.config(map=conf).getOrCreate()
            session.sparkContext.setLogLevel("OFF")
        stack.callback(session.stop)
        yield session


@pytest.fixture(params=["local", "spark"])
def on_engine(request):
    """Turns a pandas frame or a 2-D array into a table that runs on one engine or the other."""

    def convert(table, partitions=2):
        if isinstance(table, np.ndarray):
            table = pd.DataFrame(table, columns=[f"x{index + 1}" for index in range(table.shape[1])])
        if request.param == "local":
            return table
        folder = request.getfixturevalue("tmp_path_factory").mktemp("table")
        return parquet_frame(request.getfixturevalue("spark"), table, folder, partitions)

    convert.name = request.param
    return convert


@pytest.fixture(scope="session")
def gau(shared):
    return pd.read_csv(shared / "data" / "gau.csv", float_precision="round_trip")


@pytest.fixture(scope="session")
def adult(shared):
    return pd.read_csv(shared / "data" / "adult.csv")
