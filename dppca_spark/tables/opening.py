"""From whatever a user passes to a backend and a layout: the choice of the reader and of the engine."""

import importlib.util
import os
import re
import sys
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from dppca_spark.backends.local import LocalBackend
from dppca_spark.core.fold import Backend
from dppca_spark.errors import InputError, OptionError
from dppca_spark.files import canonical, locate, refusing
from dppca_spark.tables import csv, keys, listing, memory, parquet, survey
from dppca_spark.tables.cells import Stream
from dppca_spark.tables.layout import Layout, Selection, choose_layout, mentions
from dppca_spark.tables.listing import File, Source, is_input
from dppca_spark.tables.listing import named_version as named_version

SMALL_BYTES = 256 << 20
"""Local files up to this size are read in this process sooner than a JVM starts and reads them."""
TEXT_OPTIONS = ("delimiter", "encoding", "decimal", "skip_rows", "names", "escape")
_PLATFORMS = "SPARK_REMOTE", "DATABRICKS_RUNTIME_VERSION", "PYSPARK_GATEWAY_PORT", "MASTER", "SPARK_CONF_DIR"
"""Environment variables which show that Spark has been set up for this job."""
_SPARK_TAKES = {"csv": TEXT_OPTIONS[:3], "json": TEXT_OPTIONS[1:3], "xml": TEXT_OPTIONS[1:3]}
Opened = tuple[Any, bool]
"""A Frame of Spark's, or a Stream to which `where` is still to be applied, and whether it is read on Spark."""


class Table(NamedTuple):
    backend: Backend
    layout: Layout


def open_table(source: Any, reading: Any, selection: Selection, engine: str | None) -> Table:
    """The table for a fit. Only text files, and arrays of an undeclared length, are read here."""
    matrix = None if is_input(source) or reading.where else memory.packed(source, selection)
    table, on_spark = open_rows(matrix[0] if matrix else source, reading, selection, engine, for_fit=True)
    if isinstance(table, Stream) and on_spark and (reading.where or table.in_memory):
        names = table.schema.names
        used = {*selection.candidates(names, table.indexes), *selection.roles}
        needed = [name for name in names if matrix or name in used or mentions(reading.where, name)]
        backend = spark().of_stream(table, reading.where, selection, needed).backend()
    else:
        backend = _backend(table, on_spark) if isinstance(table, Stream) else table.backend()
    return Table(backend, matrix[1] if matrix else choose_layout(table, selection, backend))


def open_rows(source: Any, reading: Any, selection: Selection, engine: Any, for_fit: bool = False) -> Opened:
    """The selection's partition, with all its columns."""
    if engine not in (None, "spark", "local"):
        raise OptionError(f"`engine` must be spark or local, not {engine!r}.")
    if not is_input(source):
        _refuse_given(reading, ("format", *TEXT_OPTIONS), "a table that is already open")
        is_frame = memory.table_kind(source) == "spark"
        need = "A Spark DataFrame" if is_frame else reading.where and "`where`"
        on_spark = _on_spark(engine or ("spark" if need else "local"), need)
        if is_frame:
            return spark().of_frame(source, reading.where, selection), True
        stream = source if isinstance(source, Stream) else memory.as_stream(source, selection, reading.where)
        return keys.in_partition(stream, selection.partition_by, selection.partition), on_spark
    if engine != "local" and "PYSPARK_GATEWAY_PORT" in os.environ:
        spark().current()  # YARN gives a driver 100 s to start Spark, and a store can take longer to list.
    place = _with_format(Source.of(source, reading.format))
    need = _needs_sparks_reader(place, reading)
    # A format that is named asks for Spark's reader, which splits CSV. Ours is the better for local Parquet.
    asked = place.format and (place.format, place.scheme) != ("parquet", "file")
    if (need or asked) and _on_spark(engine, need):
        unused = [name for name in TEXT_OPTIONS if name not in _SPARK_TAKES.get(place.format or "", ())]
        unused += ["format"] * (place.kind == "table" and place.format not in ("delta", "iceberg"))
        _refuse_given(reading, unused, f"Spark's reader of {place}")
        return spark().load(place, reading, selection), True
    return _open_files(place, reading, selection, engine, for_fit)


def describe_input(source: Any, reading: Any) -> str:
    """What a ledger records to tell one input from another. It holds no cell, and no password."""
    if not is_input(source) and memory.table_kind(source) == "array":
        return f"an array of {memory.as_matrix(source).shape[1]} columns"
    if not is_input(source):
        return f"a table with the columns {sorted(memory.declared_names(source))}"
    place = Source.of(source, reading.format)
    if place.kind == "jdbc":
        table = [text for key, text in reading.reader_options.items() if key.lower() == "dbtable"]
        # A password may stand before an @, or among the URL's parameters.
        address = place.name.split(":")[1] if "@" in place.name else re.split("[?;]", place.name)[0]
        return " ".join([address, *table])
    return canonical(place.name).rstrip("/") if place.kind == "path" else str(place).replace("`", "").lower()


def spark() -> Any:
    """All that needs pyspark, which is slow to import and need not be installed."""
    from dppca_spark.tables import spark

    return spark


def _open_files(place: Source, reading: Any, selection: Selection, engine: Any, for_fit: bool) -> Opened:
    on_spark = _on_spark(engine, reading.where and "`where`")
    found = listing.list_files(place.name, selection.partition_by, selection.partition)
    if not (found.files or found.others):
        # A folder to which no row was written. Refusing it would tell a private count.
        if not selection.private_count or selection.columns is None:
            raise InputError(f"The input {place} holds no data files.")
        kinds = {name: pa.string() if name in selection.roles else pa.float64() for name in selection.named}
        return Stream(pa.schema(kinds), [], 0), False
    if on_spark and engine is None and not reading.where:
        # The files' size would tell of a private count, so then it plays no part.
        small = selection.private_count or selection.per_unit == "rows" or found.size <= SMALL_BYTES
        on_spark = _spark_is_set_up() or place.scheme != "file" or not small
    first = (found.files or found.others)[0]
    if _is_text(first):
        text, delimiter = csv.open_csv(found, reading, selection)
        backend = _backend(text, on_spark)
        types = survey.survey(backend, text.schema.names, first.folders, selection, reading, delimiter)
        table = replace(types, encoding_assumed=reading.encoding is None).applied(text)
    else:
        _refuse_given(reading, TEXT_OPTIONS, "Parquet or Feather")
        table = parquet.open_parquet(found, selection, reading.where, for_fit and not reading.where)
        if on_spark and place.scheme != "file" and not spark().executors_can_read(table):
            return spark().load(replace(place, format="parquet"), reading, selection), True
    table = replace(table, check_unchanged=found.check_unchanged)
    return keys.in_partition(table, selection.partition_by, selection.partition), on_spark


def _backend(table: Stream, on_spark: bool) -> Any:
    if on_spark:
        return spark().files_backend(table)
    return LocalBackend(table.pieces, table.count, table.check_unchanged)


def _is_text(file: File) -> bool:
    """By its opening bytes. Each reader refuses a file of the other kind."""
    with refusing("read", str(file)), file.filesystem.open_input_stream(file.path, None) as stream:
        is_binary = re.match(rb"PAR[1E][\x00-\x1f]|ARROW1\0", stream.read(8))
    return not (is_binary or file.path.lower().endswith(".parquet"))


def _with_format(source: Source) -> Source:
    """A Delta table's folder needs no format, nor does a CSV file that only Spark can open."""
    if source.format or source.kind != "path":
        return source
    if source.denial:
        return replace(source, format="csv") if listing.named_csv(source.name) else source
    filesystem, path = locate(source.name)
    return replace(source, format="delta") if listing.is_log(filesystem, f"{path}/_delta_log") else source


def _needs_sparks_reader(source: Source, reading: Any) -> str | None:
    if source.format not in (None, "csv", "parquet"):
        return f'An input with `format="{source.format}"`'
    if reading.schema or reading.reader_options:
        return "`schema`" if reading.schema else "`reader_options`"
    return source.denial and f"{source.denial} Otherwise it"


def _on_spark(engine: str | None, need: str | None) -> bool:
    """Whether Spark may run it, given what `need`s Spark. Refuses what cannot be done."""
    has_spark = importlib.util.find_spec("pyspark") is not None
    if need and engine == "local":
        raise OptionError(f'{need} needs Spark. Use `engine="spark"`.')
    if (need or engine == "spark") and not has_spark:
        raise OptionError(f"{need or 'The Spark engine'} needs pyspark. Install the spark extra.")
    return engine != "local" and has_spark


def _spark_is_set_up() -> bool:
    sql = sys.modules.get("pyspark.sql")
    is_told = os.environ.keys() & _PLATFORMS or "--master" in os.environ.get("PYSPARK_SUBMIT_ARGS", "")
    defaults = os.path.join(os.environ.get("SPARK_HOME", os.devnull), "conf", "spark-defaults.conf")
    return bool(is_told or os.path.exists(defaults) or (sql and sql.SparkSession.getActiveSession()))


def _refuse_given(reading: Any, names: Any, reader: str) -> None:
    for name in (name for name in names if getattr(reading, name) is not None):
        raise OptionError(f"`{name}` does not apply to {reader}. Leave it out.")
