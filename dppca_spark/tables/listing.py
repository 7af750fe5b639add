"""What an input's name stands for, and which files those are. Each file is listed once, and no dead file at all.

The folder of a Delta, Iceberg or Hudi table also holds the files of rewritten and deleted rows, and other writers
leave the files of failed writes behind. Read as plain files, they would count rows twice.
"""

from __future__ import annotations

import fnmatch
import json
import os
import posixpath
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from dppca_spark.errors import InputError, RunError
from dppca_spark.files import locate, masked, refusing, scheme_of
from dppca_spark.tables.keys import holds

FILE_FORMATS = ("csv", "json", "xml", "parquet", "orc", "avro", "text")
WILDCARD = re.compile(r"[*?\[]")
REQUESTS_AT_ONCE = 16
"""Enough to hide an object store's delay."""
_LOGS = {"_delta_log": "delta", ".hoodie": "hudi", "metadata": "iceberg"}
_ICEBERG_FILE = re.compile(r"(^|/)(v\d+|\d+-[-0-9a-f]{36})(\.gz)?\.metadata\.json(\.gz)?$")
_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
_VERSION_OPTIONS = ("versionasof", "timestampasof", "snapshot-id", "as-of-timestamp", "tag")


@dataclass(frozen=True)
class Source:
    """An input's or an output's name, parsed."""

    kind: str
    """path, table or jdbc."""
    name: str
    format: str | None = None

    @classmethod
    def of(cls, given: str | os.PathLike[str], format: str | None = None) -> Source:
        text, format = os.fspath(given), format and _short(format)
        if not (name := text.removeprefix("table:").strip()):
            raise InputError("The name of a table or file is empty.")
        if text.startswith("jdbc:"):
            return cls("jdbc", text, format or "jdbc")
        if not text.startswith("table:"):
            return cls("table" if format == "iceberg" and "/" not in text else "path", text, format)
        if "${" in name:
            raise InputError("A table's name cannot hold ${, which Spark would replace by a setting.")
        # Spark's SQL takes json.`folder/a.json` for a file, and would infer its types.
        parts = re.fullmatch(r"`?([\w.]+?)`?\s*\.\s*`((?:[^`]|``)*)`", name)
        if parts and _short(parts[1]) in (*FILE_FORMATS, "delta") and re.search("[/.*]", parts[2]):
            return cls("path", parts[2].replace("``", "`"), _short(parts[1]))
        return cls("table", name, format)

    def __str__(self) -> str:
        """For messages. A database's URL may hold a password."""
        return {"path": self.name, "table": f"table:{self.name}", "jdbc": "the database"}[self.kind]

    @property
    def scheme(self) -> str:
        return scheme_of(self.name) if self.kind == "path" else self.kind

    @cached_property
    def denial(self) -> str | None:
        """Why this process cannot open it, if so. Perhaps only Spark has the credentials, or HDFS's library."""
        if self.kind != "path":
            return f"Only Spark can open {self}."
        try:
            filesystem, path = locate(self.name)
            with refusing("open", self.name):
                filesystem.get_file_info(path if self.scheme != "file" else ".")
        except InputError as error:
            return str(error)
        return None

    @property
    def spark_path(self) -> str:
        return self.beside(locate(self.name)[1]) if self.scheme == "file" else self.name

    def beside(self, inner: str) -> str:
        """How Spark names the path `inner` on the same file system."""
        if self.scheme == "file":
            # Without a scheme, a cluster would look in its default file system. Databricks volumes take none.
            return inner if inner.startswith("/Volumes/") else f"file:/{_slashed(inner).removeprefix('/')}"
        prefix, _, rest = self.name.partition("://")
        return f"{prefix}://{rest.partition('/')[0] if inner.startswith('/') else ''}{inner}"


@dataclass(frozen=True)
class File:
    filesystem: fs.FileSystem
    path: str
    folders: dict[str, str | None]
    """The values of the key=value folders that lead to it. All files of a table have the same keys."""
    size: int
    modified: int | None

    def __str__(self) -> str:
        """For messages: a folder's value is a cell."""
        return masked(self.path)

    def column(self, key: str, count: int) -> pa.Array:
        """A folder's value for so many rows, or nulls if there is no such folder."""
        return pa.repeat(pa.scalar(self.folders.get(key), pa.string()), count)


@dataclass(frozen=True)
class Listing:
    files: list[File]
    others: list[File]
    """The files of other partitions. They give no rows, but can tell an empty partition its columns."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def check_unchanged(self) -> None:
        """Files that were added since do not matter, as they are not read."""
        with refusing("list", "the input"), ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            now = pool.map(lambda file: _stamp(file.filesystem.get_file_info(file.path)), self.files)
            for file in (file for file in self.files if next(now) != (file.size, file.modified)):
                raise RunError(f"{file} changed while it was read. Run again when nothing writes to it.")


def is_input(table: Any) -> bool:
    """Whether it names a table, rather than being one."""
    return isinstance(table, str | os.PathLike)


def named_csv(path: str) -> bool:
    return bool(re.search(r"(?i)\.(csv|tsv|tab|txt|psv)(\.(gz|bz2|zst))?$", path))


def named_version(table: Any, reading: Any) -> str | None:
    """The snapshot that the user asked for. One that a run pins is never told, as a version counts commits."""
    if not is_input(table):
        return None
    source, given = Source.of(table, reading.format), reading.reader_options or {}
    end = re.search(r"@(?:v(\d+)|(\d{17}))$|\.((?:snapshot_id|at_timestamp|tag)_\w+)$", source.name)
    in_name = end and (source.kind == "table" or source.format == "delta") and end[end.lastindex or 0]
    return next((value for key, value in given.items() if key.lower() in _VERSION_OPTIONS), in_name or None)


def list_files(source: str, column: str | None = None, key: str | None = None) -> Listing:
    """The live data files of a file, folder or glob, in order. There may be none, but only in a folder that exists.

    If folders are named by this `column`, the files that are not in the partition `key` are set apart.
    """
    filesystem, path = locate(source)
    with refusing("list", source):
        root, found, seen = _find(filesystem, _slashed(path))
        if not found and filesystem.get_file_info(path).type == fs.FileType.NotFound:
            raise InputError(f"The input {source} does not exist.")
        dead = _dead(filesystem, root, found, seen)
        live = [info for info in found if info.size and info.path not in dead]
        files = [File(filesystem, one.path, _folders(one.path[len(root) :]), *_stamp(one)) for one in live]
        places = _real_places(files) if filesystem.type_name == "local" else [file.path for file in files]
        _refuse_tables(filesystem, root, [place for place in places if not named_csv(place)], seen)
    if len({tuple(file.folders) for file in files}) > 1:
        raise InputError(f"The files of {source} are not all in key=value folders with the same keys.")
    if found and not files:
        raise InputError(f"The input {source} is empty.")
    listing = Listing([], [])
    for file in files:
        is_inside = key is None or holds(key, file.folders.get(str(column), key) or "")
        (listing.files if is_inside else listing.others).append(file)
    return listing


def is_log(filesystem: fs.FileSystem, folder: str) -> bool:
    """Whether a folder with one of the names in `_LOGS` is a table's log. One that we may not look into is none."""
    with suppress(OSError):
        entries = filesystem.get_file_info(fs.FileSelector(folder))
        return not folder.endswith("/metadata") or any(_ICEBERG_FILE.search(entry.path) for entry in entries)
    return False


def parents(path: str) -> Iterator[str]:
    while posixpath.dirname(path) not in (path, ""):
        yield (path := posixpath.dirname(path))


def _find(filesystem: fs.FileSystem, path: str) -> tuple[str, list[fs.FileInfo], set[str]]:
    """The root, the visible files, and every path met on the way. A name that exists is no pattern."""
    seen: set[str] = set()

    def inside(folder: str, recursive: bool) -> list[fs.FileInfo]:
        entries = filesystem.get_file_info(fs.FileSelector(folder, recursive=recursive))
        seen.update(entry.path for entry in entries)
        # Markers, checksums and lock files, such as _SUCCESS, .part.crc and ~$book.csv, are hidden.
        return [e for e in entries if not re.search(r"(^|/)(\.|~\$|_[^=/]*(/|$))", e.path[len(folder) :])]

    root, patterns = path, list[str]()
    while WILDCARD.search(root) and filesystem.get_file_info(root).type == fs.FileType.NotFound:
        root, name = posixpath.split(root)
        patterns.insert(0, name)
    matches = [filesystem.get_file_info(root)]
    root = posixpath.dirname(root) if matches[0].is_file and not patterns else root
    for pattern in patterns:
        folders = [match.path for match in matches if match.type == fs.FileType.Directory]
        entries = [entry for folder in folders for entry in inside(folder, pattern == "**")]
        entries = [entry for entry in entries if fnmatch.fnmatchcase(entry.base_name, pattern)]
        matches = matches + entries if pattern == "**" else entries
    below = [entry for m in matches if m.type == fs.FileType.Directory for entry in inside(m.path, True)]
    files = {info.path: info for info in matches + below if info.is_file}
    return root, [files[path] for path in sorted(files)], seen


def _refuse_tables(filesystem: fs.FileSystem, root: str, paths: list[str], seen: set[str]) -> None:
    """Refuse files that lie anywhere within a table's folder, whether that is above the root or below it."""
    for folder in sorted({folder for path in paths for folder in parents(path)}):
        for name, kind in _LOGS.items():
            log = posixpath.join(folder, name)
            may_exist = filesystem.type_name == "local" or len(folder) <= len(root) or log in seen
            if may_exist and is_log(filesystem, log):
                way = f'Read it by its name, or by that folder with `format="{kind}"`'
                raise InputError(f"{masked(folder)} is a {kind} table, whose files hold deleted rows. {way}.")


def _dead(filesystem: fs.FileSystem, root: str, files: list[fs.FileInfo], seen: set[str]) -> set[str]:
    """The files that Databricks' markers declare dead, or that the log of a Spark stream does not list."""

    def text_of(path: str) -> str:
        with filesystem.open_input_stream(path) as stream:
            return str(stream.read().decode(errors="replace"))

    added, removed = set[str](), set[str]()
    for marker in (path for path in seen if posixpath.basename(path).startswith("_committed_")):
        with suppress(ValueError, KeyError, TypeError):
            commit, folder = json.loads(text_of(marker)), posixpath.dirname(marker)
            added.update(f"{folder}/{name}" for name in commit["added"])
            removed.update(f"{folder}/{name}" for name in commit["removed"])
    for file in files:
        # Databricks puts the number of a write into the names of its files.
        write = re.fullmatch(r"(.*)/[^/]*-tid-(\d+)-[^/]*", file.path)
        if write and seen & {f"{write[1]}/_{state}_{write[2]}" for state in ("started", "committed")}:
            removed |= {file.path} - added
    sinks = [path.removesuffix("/_spark_metadata") for path in seen if path.endswith("/_spark_metadata")]
    for folder in {*sinks, *parents(root)}:
        with suppress(OSError):
            batches = filesystem.get_file_info(fs.FileSelector(f"{folder}/_spark_metadata"))
            log = "".join(text_of(batch.path) for batch in batches if not batch.base_name.startswith("."))
            logged = set(re.findall(r'"path":"[^"]*/([^"]*)"', log))
            below = [file for file in files if file.path.startswith(f"{folder}/")]
            removed.update(file.path for file in below if file.base_name not in logged)
    return removed


def _real_places(files: list[File]) -> list[str]:
    """Where local files lie. Links that would count a file's rows twice, or in two partitions, are refused."""
    places, names = [_slashed(os.path.realpath(file.path)) for file in files], dict[object, File]()
    for file, place in zip(files, places, strict=True):
        stat = os.stat(place)
        # Some mounts give all their files one number, so that counts only for a file with hard links.
        identity = (stat.st_dev, stat.st_ino) if stat.st_nlink > 1 and stat.st_ino else place
        is_moved = any(file.folders.get(key, text) != text for key, text in _folders(place).items())
        if is_moved or names.setdefault(identity, file) is not file:
            raise InputError(f"A link gives {file} a second name or partition. Remove it, or use a glob.")
    return places


def _folders(relative: str) -> dict[str, str | None]:
    pairs = (part.split("=", 1) for part in relative.split("/")[:-1] if "=" in part)
    return {unquote(key): None if text == _NULL_FOLDER else unquote(text) for key, text in pairs}


def _stamp(info: fs.FileInfo) -> tuple[int, int | None]:
    """Size and time. An object store may give milliseconds in a listing, and only seconds for a single object."""
    return info.size, info.mtime_ns and info.mtime_ns // (1 if os.path.isabs(info.path) else 10**9)


def _slashed(path: str) -> str:
    """Windows takes either separator. Everything here cuts paths at forward slashes."""
    return path.replace(os.sep, "/")


def _short(format: str) -> str:
    """Spark also knows a reader by its class or package, such as com.databricks.spark.csv."""
    parts = format.lower().split(".")
    known = [name for name in (*FILE_FORMATS, "delta", "iceberg", "hudi", "jdbc") if name in parts]
    return known[-1] if known and parts[0] in ("org", "com", *known) else format
