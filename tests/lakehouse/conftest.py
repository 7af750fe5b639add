"""Real connectors and servers on loopback. scripts/lakehouse.sh installs them, for Spark 3.5.

These tests need a JVM of their own, so they run only when named: `pytest tests/lakehouse`.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from pyarrow import fs

from tests.support import needed

KEY, SECRET, REGION = "test", "test-secret", "us-east-1"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


@contextlib.contextmanager
def serving(command, folder, ready, **options):
    """Run a server for the length of the block, which starts once `ready()` raises no OSError."""
    with open(folder / "log", "w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, **options)
    try:
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError):
                ready()
                break
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
            time.sleep(0.2)
        yield server
    finally:
        server.kill()
        server.wait()


@pytest.fixture(scope="session")
def tools():
    home = Path(os.environ.get("DPPCA_LAKEHOUSE") or Path(__file__).parents[2] / "build" / "lakehouse")
    needed(any(home.glob("jars/*.jar")), "run scripts/lakehouse.sh first")
    return home


@pytest.fixture(scope="session")
def s3_port():
    return free_ports(1)[0]


@pytest.fixture(scope="session", autouse=True)
def s3_environment(s3_port):
    """Set before any client or JVM starts, so that each has the keys and asks no metadata service."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3_port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": REGION,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def hdfs(tmp_path_factory):
    """An hdfs: URI and the local folder behind it, by Hadoop's mount table. Nothing listens on its port."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"hdfs://127.0.0.1:{held.getsockname()[1]}/data", tmp_path_factory.mktemp("hdfs")


@pytest.fixture(scope="session")
def lake_conf(tools, s3_port, s3_environment, hdfs, tmp_path_factory):
    """Spark's settings. Delta is in the default catalog and Iceberg in `ice`."""
    import pyspark

    needed(pyspark.__version__.startswith("3.5."), "the connectors are built for Spark 3.5")
    folder = tmp_path_factory.mktemp("lake")
    return {
        "spark.master": "local[2]",
        "spark.driver.extraClassPath": f"{tools}/jars/*",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "2",
        # On tables this small, compiling each query takes longer than running it.
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.codegen.factoryMode": "NO_CODEGEN",
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.databricks.delta.snapshotPartitions": "1",
        "spark.sql.catalog.ice": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.ice.type": "hadoop",
        "spark.sql.catalog.ice.warehouse": str(folder / "iceberg"),
        # Fixed keys and a fixed region, so that the client asks no metadata service for either.
        "spark.hadoop.fs.s3a.aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
        "spark.hadoop.fs.s3a.access.key": KEY,
        "spark.hadoop.fs.s3a.secret.key": SECRET,
        "spark.hadoop.fs.s3a.endpoint": f"http://127.0.0.1:{s3_port}",
        "spark.hadoop.fs.s3a.endpoint.region": REGION,
        "spark.hadoop.fs.s3a.path.style.access": "true",
        "spark.driver.extraJavaOptions": "-Dcom.amazonaws.sdk.disableEc2Metadata=true",
        "spark.hadoop.fs.hdfs.impl": "org.apache.hadoop.fs.viewfs.ViewFileSystemOverloadScheme",
        "spark.hadoop.fs.viewfs.mounttable.127.0.0.1.link./data": hdfs[1].as_uri(),
    }


@pytest.fixture(scope="session")
def lake(lake_conf):
    from pyspark.sql import SparkSession

    session = SparkSession.builder.config(map=lake_conf).getOrCreate()
    session.sparkContext.setLogLevel("OFF")
    yield session
    session.stop()


@pytest.fixture(scope="session")
def s3(s3_port, s3_environment, tmp_path_factory):
    """SeaweedFS with one bucket, "bucket"."""
    needed(shutil.which("weed"), "SeaweedFS (weed) is not on PATH")
    parts = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(parts, free_ports(len(parts)), strict=True)) | {"s3.port": s3_port}
    command = [
        *["weed", "-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-filer", "-s3"],
        *["-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.telemetry=false"],
        *["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.minFreeSpace=0"],
        *["-master.volumeSizeLimitMB=64", "-volume.max=32", "-master.raftHashicorp"],
        *["-master.electionTimeout=1s", *(f"-{part}={port}" for part, port in ports.items())],
    ]
    store = fs.S3FileSystem(
        endpoint_override=f"127.0.0.1:{s3_port}", scheme="http", region=REGION, allow_bucket_creation=True
    )

    def ready():
        socket.create_connection(("127.0.0.1", s3_port)).close()
        store.create_dir("bucket")
        with store.open_output_stream("bucket/ready") as stream:
            stream.write(b"ready")

    with serving(command, tmp_path_factory.mktemp("seaweed"), ready):
        yield store
    for part in ("master", "volume", "filer", "s3"):  # Sockets whose place no flag sets.
        Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)


@pytest.fixture(scope="session")
def postgres(tools):
    """The JDBC URL of a new database."""
    needed((tools / "bin" / "initdb").exists(), "run scripts/lakehouse.sh first")
    (port,) = free_ports(1)
    # PostgreSQL will not run as root, and no other user may enter pytest's folders.
    user = "nobody" if os.getuid() == 0 else None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if user:
            shutil.chown(folder, user)
        initdb, server = ((tools / "bin" / program).resolve() for program in ("initdb", "postgres"))
        subprocess.run(
            [initdb, "-D", "data", "-U", "test", "-A", "trust", "--no-sync", "--no-locale"],
            cwd=folder,
            user=user,
            check=True,
            capture_output=True,
        )

        def ready():
            if "ready to accept" not in (folder / "log").read_text():
                raise ConnectionError

        command = [server, "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with serving(command, folder, ready, user=user) as process:
            yield f"jdbc:postgresql://127.0.0.1:{port}/postgres?user=test"
            process.send_signal(2)  # A fast shutdown, which also ends the server's children.
            process.wait()
