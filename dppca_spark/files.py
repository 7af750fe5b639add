"""Paths and whole files, on local disks and object stores. Executors import this too.

pyarrow serves local paths, S3, Google Cloud and HDFS. obstore serves Azure, and a ledger's conditional writes.
"""

import errno
import os
import re
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import IO, Any
from urllib.request import url2pathname

import pyarrow as pa
from pyarrow import fs

from dppca_spark.errors import InputError

Location = str | os.PathLike[str]

AZURE = ("az", "abfs", "abfss")
# Hadoop writes file:/ and dbfs:/ with one slash. A Windows drive has one letter, and is no scheme.
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://|(file|dbfs):/", re.IGNORECASE)
_SAME_AS = {"s3a": "s3", "s3n": "s3", "gcs": "gs"}
# How a mount that has no rename, such as Mountpoint for S3, says so.
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV)
# What a ledger keeps for a charge. It is protected even where the ledger's own file is gone.
_PAID_FOR = re.compile(r"\.releases/[0-9a-f]{32}\.\w+$")
_LEDGER = re.compile(rb'"format_version":.*"total_epsilon":', re.DOTALL)  # How a ledger's file begins.
_OPENING_BYTES = 16 << 20  # Read this much before deciding whether a file may be a release.
_ATTEMPTS, _PATIENT = 3, 15  # What is written may be paid for, so a busy store gets three minutes.


class Outage(InputError):
    """A fault that may pass, such as a 503. A write that ended in one may still have gone through."""


def scheme_of(path: Location) -> str:
    """The kind of store, such as "s3". A plain path is a "file"."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise InputError("A path must be a Path or text that is not empty and has no NUL character.")
    match = _SCHEME.match(os.fspath(path))
    scheme = (match[1] or match[2]).lower() if match else "file"
    return _SAME_AS.get(scheme, scheme)


def masked(text: str) -> str:
    """A path, or a message that holds one, without the values of its key=value folders, which are cells."""
    return re.sub(r"=[^/]*", "=...", text)


def locate(path: Location, attempts: int = _ATTEMPTS) -> tuple[fs.FileSystem, str]:
    """The file system that holds a path or URI, and the path within it."""
    scheme, text = scheme_of(path), os.fspath(path)
    if scheme == "file":
        return fs.LocalFileSystem(), _local(text)
    # Keys are taken as typed, as Spark and the AWS tools take them: "%", "?" and "#" are plain characters.
    host, _, key = text.partition("://")[2].partition("/")
    if scheme not in ("s3", "gs", "hdfs") or not (host or scheme == "hdfs"):
        raise InputError(f'Cannot open "{text}". Use a local or mounted path, or s3://, gs:// or hdfs://.')
    with refusing("open", path):
        if scheme == "hdfs":
            return fs.FileSystem.from_uri(f"hdfs://{host or 'default'}/")[0], "/" + key.rstrip("/")
        if scheme == "gs":
            return fs.GcsFileSystem(), f"{host}/{key}".rstrip("/")
        endpoint, region = _s3_address(host)
        retries = fs.AwsStandardS3RetryStrategy(max_attempts=attempts)
        store = fs.S3FileSystem(endpoint_override=endpoint, region=region, retry_strategy=retries)
        return store, f"{host}/{key}".rstrip("/")


def canonical(path: Location) -> str:
    """One spelling for a place, ending in a slash, so that what lies inside it starts with the same text."""
    scheme, text = scheme_of(path), os.fspath(path)
    place = os.path.realpath(_local(text)) if scheme == "file" else f"{scheme}:{text.partition(':')[2]}"
    return place.rstrip("/") + "/"


def names_in(folder: Location) -> list[str] | None:
    """The sorted names in a folder, or None if the path is not a folder."""
    with refusing("read", folder):
        if scheme_of(folder) in AZURE:
            client, key = bucket_of(folder)
            blobs = client.list_with_delimiter(key)["objects"]
            return sorted(blob["path"].rpartition("/")[2] for blob in blobs) or None
        store, inner = locate(folder)
        if store.get_file_info(inner).type != fs.FileType.Directory:
            return None
        return sorted(entry.base_name for entry in store.get_file_info(fs.FileSelector(inner)))


def read_bytes(path: Location, most: int | None = None) -> bytes:
    """A file of at most `most` bytes. Without a limit, a large file must begin as a release does."""
    limit = most or _OPENING_BYTES
    with refusing("read", path), _open(path, _ATTEMPTS) as file:
        opening = bytes(file.read(limit + 1))
        if len(opening) <= limit:
            return opening
        if most is None and re.search(rb'"format_version"\s*:', opening):
            return opening + bytes(file.read())
    raise InputError(f'"{path}" has over {limit:,} bytes. Check that no table was named in its place.')


def check_writable(path: Location, overwrite: bool) -> None:
    """Refuse now what `write_whole` would refuse after the run, by writing a small file beside the target."""
    with refusing("write", path):
        probe = _beside(_target(path, overwrite, _ATTEMPTS))
        with _drafted(probe, False, _ATTEMPTS) as file:
            file.write(b"\n")
    # A role may be allowed to write but not to delete, and that is enough for the real file.
    with suppress(InputError), refusing("write", path):
        store, inner = bucket_of(probe) if scheme_of(probe) in AZURE else locate(probe)
        (store.delete_file if isinstance(store, fs.FileSystem) else store.delete)(inner)


@contextmanager
def draft(path: Location, overwrite: bool) -> Iterator[IO[bytes]]:
    """An open file that appears at `path` once it is complete. A reader, or a crash, finds all of it or none."""
    with refusing("write", path), _drafted(_target(path, overwrite, _PATIENT), overwrite, _PATIENT) as file:
        yield file


def write_whole(path: Location, data: bytes, overwrite: bool) -> None:
    with draft(path, overwrite) as file:
        file.write(data)


@contextmanager
def local_draft(path: str, overwrite: bool, like: str | None = None) -> Iterator[IO[bytes]]:
    """Write beside `path`, flush to disk and rename. Raises OSError: FileExistsError if the name is taken.

    The file gets the access of `like`, else of the file that it replaces, else what the umask gives.
    """
    name = _beside(path)
    try:
        with open(name, "xb") as file:
            copy_access(like or path, name)
            # The caller may close its file, as Parquet's writer does.
            with open(file.fileno(), "wb", closefd=False) as callers:
                yield callers
            os.fsync(file.fileno())
        try:
            (os.replace if overwrite else os.link)(name, path)  # A link never replaces a file.
        except OSError as error:
            if error.errno not in _NO_RENAME or like:
                raise
            # Behind such a mount is an object store, which shows a file only once it is complete.
            with open(name, "rb") as whole, open(path, "wb" if overwrite else "xb") as target:
                shutil.copyfileobj(whole, target)
    finally:
        with suppress(OSError):
            os.unlink(name)


def copy_access(source: str, target: str, mode: int | None = None) -> None:
    """Give `target` the group, owner and mode of `source`, as far as this user and this mount allow."""
    with suppress(OSError):
        old = os.stat(source)
        with suppress(OSError, AttributeError):  # Windows has no chown.
            os.chown(target, -1, old.st_gid)
            os.chown(target, old.st_uid, -1)
        os.chmod(target, stat.S_IMODE(old.st_mode) if mode is None else mode)


def bucket_of(path: Location, attempts: int = _ATTEMPTS) -> tuple[Any, str]:
    """obstore's client for a URI, and the key."""
    scheme = scheme_of(path)
    bucket, _, key = os.fspath(path).partition("://")[2].partition("/")
    # Google Cloud takes one write a second to an object, so an earlier retry there is refused again.
    backoff = {"init_backoff": timedelta(seconds=1.1)} if scheme == "gs" else {}
    settings: dict[str, Any] = {"retry_config": {"max_retries": attempts, "backoff": backoff}}
    try:
        store = import_module("obstore.store")
        settings |= _s3_settings(bucket) if scheme == "s3" else {}
        return store.from_url(f"{scheme}://{bucket}", **settings), key.rstrip("/")
    except ImportError:
        raise InputError(f'"{path}" needs obstore. Install it with: pip install obstore') from None
    except ValueError as error:
        raise OSError(str(error)) from None


@contextmanager
def refusing(verb: str, path: Location) -> Iterator[None]:
    """Turn a store's error into a refusal that names the path."""
    try:
        yield
    except FileExistsError:
        raise InputError(f'"{path}" already exists. Choose another path, or pass `overwrite=True`.') from None
    except Exception as error:
        if not isinstance(error, OSError | pa.ArrowException) and "obstore" not in type(error).__module__:
            raise
        number = errno.ENOENT if isinstance(error, FileNotFoundError) else getattr(error, "errno", None)
        # A URL's query may be a shared access signature.
        cause = re.sub(r"\?\S+", "", " ".join(str(error).partition("\n\nDebug source")[0].split()))
        reason = os.strerror(number) if number else masked(cause).rstrip(".")
        kind = Outage if type(error).__name__ == "GenericError" else InputError
        raise kind(f'Cannot {verb} "{path}": {reason}. Check the path and your access to it.') from None


def _target(path: Location, overwrite: bool, attempts: int) -> str:
    """Where a write to `path` goes, once it is known to be allowed. It goes through a symbolic link."""
    target = os.path.realpath(_local(os.fspath(path))) if scheme_of(path) == "file" else os.fspath(path)
    special = os.path.exists(target) and not os.path.isfile(target)  # Reading a pipe would wait for ever.
    if special or os.fspath(path).endswith(("/", os.sep)):
        raise InputError(f'"{path}" is a folder or a device. Name an ordinary file.')
    opening = None
    with suppress(FileNotFoundError), _open(target, attempts) as file:
        opening = bytes(file.read(256))
    if _PAID_FOR.search(target) or _LEDGER.search(opening or b""):
        raise InputError(f'"{path}" is a ledger or part of one, and is never replaced. Choose another path.')
    if opening is not None and not overwrite:
        raise FileExistsError
    return target


@contextmanager
def _drafted(target: str, overwrite: bool, attempts: int) -> Iterator[IO[bytes]]:
    if (scheme := scheme_of(target)) == "file":
        with local_draft(target, overwrite) as file:
            yield file
        return
    # An upload that is broken off would still be completed by its stream, so the draft is made on this machine.
    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder, "draft")
        with whole.open("wb") as file:
            yield file
        if scheme in AZURE:
            client, key = bucket_of(target, attempts)
            client.put(key, whole)
            return
        store, inner = locate(target, attempts)
        first = _beside(inner) if scheme == "hdfs" else inner  # HDFS shows a file while it is written.
        with whole.open("rb") as file, store.open_output_stream(first, compression=None) as stream:
            shutil.copyfileobj(file, stream)
        if first != inner:
            store.move(first, inner)


def _open(path: Location, attempts: int) -> Any:
    if scheme_of(path) in AZURE:
        client, key = bucket_of(path, attempts)
        return closing(import_module("obstore").open_reader(client, key))
    store, inner = locate(path, attempts)
    return open(inner, "rb") if store.type_name == "local" else store.open_input_stream(inner, None)


def _local(text: str) -> str:
    if _SCHEME.match(text):
        if re.match(r"\w+://(?!/|localhost/)", text):
            raise InputError(f'"{text}" names a host. Write a local file as file:///folder/name.')
        text = url2pathname(re.sub(r"^\w+:(//[^/]*)?", "", text))
        scheme_of(text)  # It refuses a NUL that was written as %00.
    return str(Path(os.path.expanduser(text)).absolute())  # abspath would fold "link/.." wrongly.


def _s3_address(bucket: str) -> tuple[str | None, str]:
    """The endpoint, if it is not Amazon's, and the region. Older pyarrow ignores these variables."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if not endpoint:
        return None, fs.resolve_s3_region(bucket)
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    return (endpoint if "://" in endpoint else f"https://{endpoint}").rstrip("/"), region


def _s3_settings(bucket: str) -> dict[str, Any]:
    endpoint, region = _s3_address(bucket)
    settings: dict[str, Any] = {"region": region}
    if endpoint:
        settings |= {"endpoint": endpoint, "client_options": {"allow_http": endpoint.startswith("http:")}}
    if "AWS_ACCESS_KEY_ID" not in os.environ:
        # Only boto3 knows AWS's profiles. Without it, obstore finds a machine's role.
        with suppress(ImportError):
            settings["credential_provider"] = import_module("obstore.auth.boto3").Boto3CredentialProvider()
    return settings


def _beside(path: str) -> str:
    """A fresh name in the same folder. Spark skips names that begin with a dot."""
    return f"{path.removesuffix(os.path.basename(path))}.dppca-{secrets.token_hex(8)}.tmp"
