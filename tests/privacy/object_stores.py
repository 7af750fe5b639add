"""Servers on loopback for the ledger's tests. SeaweedFS and Azurite are real; Google's is a stand-in."""

import base64
import contextlib
import hmac
import http.client
import itertools
import json
import os
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.lakehouse import conftest as lakehouse
from tests.support import needed

KEY = b"a dummy key"


def seaweed(tmp_path_factory):
    (port,) = lakehouse.free_ports(1)
    with contextlib.contextmanager(lakehouse.s3_environment.__wrapped__)(port):
        yield from lakehouse.s3.__wrapped__(port, None, tmp_path_factory)


@contextlib.contextmanager
def environment(prefixes, **values):
    """These variables, and no other whose name starts with one of the prefixes."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(prefixes)]:
            patch.delenv(name)
        for name, value in {**values, "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}.items():
            patch.setenv(name, value)
        yield


def azurite(folder):
    """The account "test" with the container "bucket", and the environment that leads to it."""
    pytest.importorskip("obstore")
    program = lakehouse.tools.__wrapped__() / "bin" / "azurite-blob"
    needed(program.exists(), "run scripts/lakehouse.sh first")
    (port,), key = lakehouse.free_ports(1), base64.b64encode(KEY).decode()

    def create_container():
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        lines = ["PUT", *[""] * 11, *map(":".join, headers.items()), "/test/test/bucket", "restype:container"]
        signature = base64.b64encode(hmac.digest(KEY, "\n".join(lines).encode(), "sha256")).decode()
        headers["Authorization"] = f"SharedKey test:{signature}"
        assert _sent(port, "PUT", "/test/bucket?restype=container", None, headers)[0] == 201

    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    with (
        environment(
            ("AZURE_", "AZURITE_"),
            AZURITE_ACCOUNTS=f"test:{key}",
            AZURE_STORAGE_ACCOUNT_NAME="test",
            AZURE_STORAGE_ACCOUNT_KEY=key,
            AZURE_STORAGE_ENDPOINT=f"http://127.0.0.1:{port}/test",
            AZURE_ALLOW_HTTP="true",
        ),
        lakehouse.serving(command, folder, create_container),
    ):
        yield


def _sent(port, method, path, body, headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body, headers)
        reply = connection.getresponse()
        return reply.status, dict(reply.getheaders()), reply.read()


@contextlib.contextmanager
def _answering(answer, kind):
    """A server whose replies are answer(method, path, body, headers). Yields its address."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def reply(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(self.command, self.path, body, self.headers)
            self.send_response_only(status)
            headers = {name.lower(): value for name, value in headers.items()}
            for name, value in (headers | {"content-length": len(body), "connection": "close"}).items():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = reply

    with kind(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def flaky(variable):
    """A proxy before the endpoint in that variable. Yields a list of faults, one for each request to come:

    "refuse" answers 503, and "lose" passes the request on and then answers 503.
    """
    faults, endpoint = [], urlsplit(os.environ[variable])

    def answer(*request):
        fault = faults.pop(0) if faults else None
        reply = None if fault == "refuse" else _sent(endpoint.port, *request)
        return (503, {}, b"") if fault else reply

    with _answering(answer, ThreadingHTTPServer) as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv(variable, endpoint._replace(netloc=address).geturl())
        yield faults


@contextlib.contextmanager
def google(conditions=True):
    """One object's part of Cloud Storage's XML API, where a write's condition is a generation, not a tag.

    It answers 429 to a second write of an object within a second. Yields the list of such refusals.
    Without `conditions`, it takes every write.
    """
    objects, generations, written, refused = {}, itertools.count(1), {}, []

    def answer(method, path, body, headers):
        generation, data = objects.get(path, ("0", None))
        if "list-type" in path:
            return 200, {}, b"<ListBucketResult></ListBucketResult>"
        if method == "DELETE":
            objects.pop(path, None)
            return 204, {}, b""
        if method == "PUT":
            if conditions and time.monotonic() < written.get(path, 0) + 1:
                refused.append(path)
                return 429, {}, b""
            if conditions and headers.get("x-goog-if-generation-match", generation) != generation:
                return 412, {}, b""
            objects[path], data = (generation := str(next(generations)), body), b""
            written[path] = time.monotonic()
        stamps = {"ETag": '"any"', "x-goog-generation": generation, "Last-Modified": formatdate(usegmt=True)}
        return (404, {}, b"") if data is None else (200, stamps, data)

    with _answering(answer, HTTPServer) as address:
        account = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
        account |= {"gcs_base_url": f"http://{address}", "disable_oauth": True}
        settings = {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account), "GOOGLE_ALLOW_HTTP": "true"}
        with environment(("GOOGLE_", "SERVICE_ACCOUNT"), GOOGLE_BASE_URL=f"http://{address}", **settings):
            yield refused
