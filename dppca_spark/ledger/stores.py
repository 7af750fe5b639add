"""Where a ledger lives: a disk or an object store here, and a Delta table in delta.py.

A new store is a class with the five methods of `Store`, and a line in `accounts._store_at`.
"""

import errno
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from dppca_spark import files
from dppca_spark.errors import InputError
from dppca_spark.ledger.book import MAX_BYTES, token

if sys.platform != "win32":
    import fcntl

BOOK = ""  # The name of the ledger's own file. All other names are of what it keeps for its charges.
RACERS = 4  # How many writers race for one change, to test the place of a new ledger.
MOUNTS = Path("/proc/self/mounts")
# File systems that may grant a lock on one machine only, or rename by copying, and mount options that do.
_UNSAFE_KINDS = re.compile(r"fuse|fuse\.(?!fuse-overlayfs$).*|cifs|smb.*|9p|virtiofs|vboxsf|Windows")
_UNSAFE_OPTIONS = {"nolock", "local_lock=all", "local_lock=flock", "nocto", "localflock", "localflocks"}


class Store(Protocol):
    def get(self, name: str) -> tuple[bytes, Any] | None:
        """A file and its version, or None if there is none."""

    def put(self, name: str, data: bytes, version: Any = None) -> bool:
        """Atomically replace that version (None: no file). True proves it stored; False proves nothing."""

    def remove(self, name: str) -> None:
        """Delete a file if that is possible. Nothing depends on it, so it raises no error."""

    def names(self) -> set[str]: ...

    def probe(self, new: bool) -> None:
        """Refuse a place that cannot be written, or does not keep the promise of `put`."""


def unsafe(path: str, cause: str) -> InputError:
    places = "a Delta table (table:catalog.schema.name), S3, Azure, Google Cloud, a local disk or locking NFS"
    return InputError(f'"{path}" cannot hold a ledger: {cause}, so runs could overspend. Use {places}.')


def winners(write: Callable[[], bool], racers: int) -> int:
    """How many succeed when that many try one conditional write at once."""
    with ThreadPoolExecutor(racers) as pool:
        return sum(pool.map(lambda _: write(), range(racers)))


def _check_size(name: str, size: int) -> None:
    if name == BOOK and size > MAX_BYTES:
        raise OSError(f"a ledger has at most {MAX_BYTES >> 20} MiB")


class DiskStore:
    """Compare-and-swap from a lock and an atomic rename. The kernel drops the lock when its holder dies."""

    def __init__(self, path: str) -> None:
        # Every symbolic link to a ledger must lead to one file, one lock and one folder of releases.
        self.path = os.path.realpath(files.locate(path)[1])
        self.folder = Path(self.path + ".releases")

    def get(self, name: str) -> tuple[bytes, Any] | None:
        path = self.folder / name if name else Path(self.path)
        with suppress(FileNotFoundError):
            if not stat.S_ISREG((found := path.stat()).st_mode):
                raise OSError("it is no ordinary file")
            _check_size(name, found.st_size)
            return (data := path.read_bytes()), data
        return None

    def put(self, name: str, data: bytes, version: Any = None) -> bool:
        try:
            if version is None:
                return self._write(self._made_folder() / name if name else Path(self.path), data, False)
            with open(self.path, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with _synced(self.folder.parent):
                    # Another writer may have renamed a new ledger over the one that we locked.
                    current = os.path.samestat(os.fstat(file.fileno()), os.stat(self.path))
                return current and file.read() == version and self._write(Path(self.path), data, True)
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.EWOULDBLOCK, errno.ESTALE):
                return False
            raise

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).unlink()

    def names(self) -> set[str]:
        return set(files.names_in(self.folder) or ())

    def probe(self, new: bool) -> None:
        check_disk(self.path)
        if not new:  # A disk without hard links fails here, as it does when a new ledger is written.
            self.put(name := f".probe-{token()}", b"")
            self.remove(name)

    def _write(self, path: Path, data: bytes, overwrite: bool) -> bool:
        with _synced(path.parent), files.local_draft(str(path), overwrite, like=self.path) as file:
            file.write(data)
        return True

    def _made_folder(self) -> Path:
        """Whoever may use the ledger may use its releases, whatever this user's umask is."""
        mode = os.stat(self.path).st_mode & 0o666
        with suppress(FileExistsError), _synced(self.folder.parent):
            self.folder.mkdir()
            files.copy_access(self.path, str(self.folder), mode | (mode & 0o444) >> 2 | stat.S_ISGID)
        return self.folder


class ObjectStore:
    """Compare-and-swap from the conditional writes of S3, Azure and Google Cloud."""

    def __init__(self, uri: str) -> None:
        self.uri, (self.client, self.key) = uri, files.bucket_of(uri)
        if not self.key or uri.endswith("/"):
            raise InputError(f'"{uri}" names no file. Add one, as in s3://bucket/folder/ledger.json.')

    def get(self, name: str) -> tuple[bytes, Any] | None:
        with suppress(FileNotFoundError):
            reply = self.client.get(self._key(name))
            meta = reply.meta
            _check_size(name, meta["size"])
            # S3 and Azure compare the tag, and Google Cloud the version.
            return bytes(reply.bytes()), {key: meta[key] for key in ("e_tag", "version") if meta[key]}
        return None

    def put(self, name: str, data: bytes, version: Any = None) -> bool:
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        with suppress(AlreadyExistsError, PreconditionError):
            self.client.put(self._key(name), data, mode=version or "create", use_multipart=False)
            return True
        return False

    def remove(self, name: str) -> None:
        """A role need not be allowed to delete."""
        with suppress(InputError), files.refusing("write", self.uri):
            self.client.delete(self._key(name))

    def names(self) -> set[str]:
        items = self.client.list(f"{self.key}.releases").collect()
        return {item["path"].rpartition("/")[2] for item in items}

    def probe(self, new: bool) -> None:
        """Some servers ignore the conditions, and some test them well before they write.

        Only a race shows the second kind. It can take seconds, so it is run for a new ledger alone.
        """
        name = f".probe-{token()}"

        def race(version: Any) -> tuple[bytes, Any] | None:
            """The object after several writes on one condition, or None if more than one got through."""
            won = winners(lambda: self.put(name, token().encode(), version), RACERS if new else 1)
            return self.get(name) if won + self.put(name, token().encode(), version) <= 1 else None

        try:
            if not (created := race(None)) or race(created[1]) in (None, created):
                raise unsafe(self.uri, "its server does not enforce conditional writes")
        finally:
            self.remove(name)

    def _key(self, name: str) -> str:
        return f"{self.key}.releases/{name}" if name else self.key


@contextmanager
def _synced(folder: Path) -> Iterator[None]:
    """Make the folder's new names survive a power cut. Opening it also has NFS refresh its cached names."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        yield
        os.fsync(handle)
    finally:
        os.close(handle)


@contextmanager
def locked(folder: str) -> Iterator[None]:
    """Hold the lock on a file in that folder."""
    with open(os.path.join(folder, "_dppca_lock"), "ab") as file:
        files.copy_access(folder, file.name, os.stat(folder).st_mode & 0o666)
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def check_disk(path: str) -> None:
    """Refuse a file system on which runs could overspend together, or which would forget what they spent."""
    nearest, kind, options = "", "Windows" if sys.platform == "win32" else "", ""
    for line in MOUNTS.read_bytes().splitlines() if MOUNTS.exists() else []:
        _, point, *found = os.fsdecode(line).split(" ")[:4]
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point).rstrip("/") + "/"
        if (path + "/").startswith(point) and len(point) >= len(nearest):
            nearest, kind, options = point, *found
    on_databricks = "DATABRICKS_RUNTIME_VERSION" in os.environ or path.startswith("/dbfs/")
    if on_databricks and not kind.startswith("nfs"):
        raise unsafe(path, "a Databricks cluster's disk ends with it, and its mounts have no shared lock")
    bad = sorted(_UNSAFE_OPTIONS.intersection(options.split(",")))
    if bad or _UNSAFE_KINDS.fullmatch(kind):
        raise unsafe(path, f"a lock on its mount ({', '.join([kind, *bad])}) may hold on one machine only")
