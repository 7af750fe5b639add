"""A ledger in a Delta table, driven by `spark.sql`.

Two inserts never conflict, but two updates of one row do. So the table is created together with one row of
accounts, and whatever must have one winner is a conditional UPDATE of that row. It holds the ledger's file,
and a map from each other file's name to its digest. Such a file is inserted in pieces under that digest, and
counts as stored once the map names it.
"""

import base64
import hashlib
import os
import re
from contextlib import nullcontext
from typing import Any

from dppca_spark import files
from dppca_spark.backends import session
from dppca_spark.errors import InputError
from dppca_spark.ledger.book import token
from dppca_spark.ledger.stores import BOOK, RACERS, check_disk, locked, unsafe, winners

PIECE_BYTES = 6 << 20  # 8 MiB in a query, of which Databricks allows 16.
# A writer of scores knows a ledger by the first.
COLUMNS = ["dppca_ledger", "data", "stored", "digest", "piece"]
_ACCOUNTS = "dppca_ledger = 'accounts'"
_CREATE = (
    "CREATE TABLE {} USING delta PARTITIONED BY (dppca_ledger) COMMENT 'A privacy ledger. Do not change it.' "
    "AS SELECT 'accounts' AS dppca_ledger, CAST(NULL AS BINARY) AS data, "
    "CAST(map() AS MAP<STRING, STRING>) AS stored, '' AS digest, 0 AS piece"
)
_LASTING = re.compile("Analysis|Parse|PERMISSION|[dD]enied|NOT_FOUND")
_PART = r"[\w-]+|`(?:[^`]|``)+`"
_MISSING = re.compile(r"TABLE_OR_VIEW_NOT_FOUND|PATH_NOT_FOUND|MISSING_DELTA_TABLE|PATH_DOES_NOT_EXIST")
_CONFLICT = re.compile(r"DELTA_CONCURRENT|Concurrent\w+Exception|(Metadata|Protocol)ChangedException")


class DeltaStore:
    def __init__(self, location: str) -> None:
        self.location, name = location, location.removeprefix("table:")
        # Spark fills in ${...} even between quotes.
        if "${" in name or not re.fullmatch(rf"({_PART})(\.({_PART}))*", name):
            raise InputError(f'"{location}" names no table. Write a ledger as table:catalog.schema.name.')
        self.table = ".".join(part if part[0] == "`" else f"`{part}`" for part in re.findall(_PART, name))
        self._folder: str | None = None  # Where the table's files are, once it is known to be a ledger.
        self._disk: str | None = None  # That folder's path, if it is on a disk of this machine.

    def get(self, name: str) -> tuple[bytes, Any] | None:
        if name == BOOK:
            data = self._accounts("data")
            return None if data is None else (bytes(data), _digest(data))
        if (digest := self._accounts("stored").get(name)) is None:
            return None
        where = f"dppca_ledger = 'releases' AND digest = {_text(digest)}"
        pieces = dict(self._sql(f"SELECT piece, data FROM {self.table} WHERE {where}") or ())
        data = b"".join(pieces[piece] for piece in sorted(pieces))
        if _digest(data) != digest:
            raise InputError(f'"{self.location}" is damaged: rows of a release are gone. Restore the table.')
        return data, digest

    def put(self, name: str, data: bytes, version: Any = None) -> bool:
        if name == BOOK:
            condition = "data IS NULL" if version is None else f"sha2(data, 256) = '{version}'"
            return self._update(f"data = {_binary(data)}", condition)
        digest = _digest(data)
        for piece, start in enumerate(range(0, len(data), PIECE_BYTES)):
            row = f"'releases', {_binary(data[start : start + PIECE_BYTES])}, NULL, '{digest}', {piece}"
            if self._write(f"INSERT INTO {self.table} ({', '.join(COLUMNS)}) VALUES ({row})") is None:
                return False
        change = f"stored = map_concat(stored, map({_text(name)}, '{digest}'))"
        return self._update(change, f"NOT map_contains_key(stored, {_text(name)})")

    def remove(self, name: str) -> None:
        """Nothing is removed: it would cost two commits, and the table's history would keep it anyway."""

    def names(self) -> set[str]:
        return set(self._accounts("stored") or ())

    def probe(self, new: bool) -> None:
        if not self._exists():
            try:
                self._sql(_CREATE.format(self.table))
            except InputError as error:
                if not self._exists():  # Otherwise another run was first.
                    raise InputError(str(error)) from None
        if self._exists() and self._disk:
            check_disk(self._disk)
        if files.scheme_of(self._folder or ".") == "s3" and not self._shares_commits():
            raise unsafe(self.location, "Delta Lake on S3 lacks its S3DynamoDBLogStore here")
        name = f".probe-{token()}"
        if new and winners(lambda: self.put(name, b""), RACERS) > 1:
            raise unsafe(self.location, "it let two writers make the same update")

    def _exists(self) -> bool:
        """Also refuses a table that is no ledger, before any of its rows is read."""
        if self._folder is None and (rows := self._sql(f"DESCRIBE TABLE EXTENDED {self.table}", _MISSING)):
            facts = {row[0]: row[1] for row in rows}
            if not facts.keys() >= set(COLUMNS):
                raise InputError(f'"{self.location}" exists and is not a ledger. Check the name.')
            if facts.get("Provider", "").lower() != "delta":
                raise unsafe(self.location, "it is not a Delta table")
            self._folder = folder = facts.get("Location") or ""
            if folder.startswith(("file:", "/")) and os.path.isdir(disk := files.locate(folder)[1]):
                self._disk = disk
        return self._folder is not None

    def _shares_commits(self) -> bool:
        """Whether Delta's log on S3 is kept by something other than the default, which knows only its driver.

        Databricks has its own. Under Databricks Connect only the server can tell that, by a function of its own.
        """
        keys = ("class", f"{str(self._folder).partition(':')[0]}.impl")
        stores = [session.current().conf.get(f"spark.delta.logStore.{key}", None) for key in keys]
        if "DATABRICKS_RUNTIME_VERSION" in os.environ or "DynamoDB" in str(stores):
            return True
        return "dbr_version" in str(self._sql("SELECT current_version()", re.compile("UNRESOLVED_ROUTINE")))

    def _accounts(self, column: str) -> Any:
        if not self._exists():
            return None
        rows = self._sql(f"SELECT {column} FROM {self.table} WHERE {_ACCOUNTS} LIMIT 2") or []
        if len(rows) != 1:
            raise InputError(f'"{self.location}" is damaged: it needs one row of accounts. Restore it.')
        return rows[0][0]

    def _update(self, change: str, condition: str) -> bool:
        reply = self._write(f"UPDATE {self.table} SET {change} WHERE {_ACCOUNTS} AND {condition}")
        return reply is not None and reply[0]["num_affected_rows"] == 1

    def _write(self, query: str) -> list[Any] | None:
        # On a local disk, Delta keeps apart only the commits of one JVM.
        with locked(self._disk) if self._exists() and self._disk else nullcontext():
            return self._sql(query)

    def _sql(self, query: str, expected: re.Pattern[str] = _CONFLICT) -> list[Any] | None:
        """The rows of a query, or None after the expected error. By default, that is another writer in the way."""
        spark = session.current()
        try:
            return list(spark.sql(query).collect())
        except Exception as error:  # pyspark, Py4J and gRPC share no other base.
            # No query here reads a table of data, so Spark's reason holds no cell. Its later lines are a trace.
            reason = " ".join(str(error).splitlines()[:2])[:500]
            if expected.search(reason):
                return None
            kind = InputError if _LASTING.search(type(error).__name__ + reason) else files.Outage
            way = "Check the name, your access to it, and that the Spark session has Delta Lake."
            raise kind(f'Cannot use the ledger "{self.location}": {reason.rstrip(". ")}. {way}') from None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _binary(data: bytes) -> str:
    """Base64 has no quote, backslash or dollar, so no setting of Spark can read a user's text as SQL."""
    return f"unbase64('{base64.b64encode(data).decode()}')"


def _text(text: str) -> str:
    return f"CAST({_binary(text.encode())} AS STRING)"
