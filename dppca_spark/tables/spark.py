"""Opens and writes what needs Spark: files on executors, catalog tables, databases and Spark's own readers.

No row may decide a type, so Spark's type inference is always off.
"""

from __future__ import annotations

import logging
import os
import posixpath
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import pyarrow as pa
from pyspark.errors import AnalysisException, IllegalArgumentException, ParseException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import DoubleType, StringType, StructField, StructType

from dppca_spark.backends import session
from dppca_spark.backends.failures import ADD_JAR, analysis_reason, guarded
from dppca_spark.backends.local import count_records
from dppca_spark.backends.spark import FilesBackend
from dppca_spark.errors import DPPCAError, InputError, OptionError
from dppca_spark.files import locate, masked
from dppca_spark.options import Reading
from dppca_spark.tables.cells import Batches, Stream
from dppca_spark.tables.layout import Selection, require_unique
from dppca_spark.tables.listing import FILE_FORMATS, WILDCARD, Source, named_csv, named_version
from dppca_spark.tables.spark_filters import files_of, watch
from dppca_spark.tables.spark_frames import Frame, by_unit, mapped, of_frame, of_stream, with_columns
from dppca_spark.tables.survey import are_words, survey

__all__ = ["Frame", "by_unit", "of_frame", "of_stream", "with_columns"]
T = TypeVar("T")
log = logging.getLogger("dppca_spark")

# Under type inference, one cell can turn a column into text and so drop it from the release.
_AS_TEXT = {
    "csv": {"inferschema": "false"},
    "xml": {"inferschema": "false"},
    "json": {"primitivesasstring": "true", "infertimestamp": "false"},
}
_DEFAULTS = {
    # Without multiline, one quoted cell with line breaks would become many rows.
    "csv": {"header": "true", "enforceschema": "false", "escape": '"', "multiline": "true"},
    "parquet": {"mergeschema": "true"},
    "orc": {"mergeschema": "true"},
}
_LOGS = "{_delta_log/*.json,.hoodie/hoodie.properties,metadata/*.metadata.json}"
"""What shows a folder to be a Delta, Hudi or Iceberg table's."""
_LEDGER_COLUMN = "dppca_ledger"
_SPARK_PART = re.compile(r"part-.*\.parquet")
_AGED_SECONDS = 6 * 86_400
"""Delta refuses by default to travel to a version that is over a week old."""


def start() -> None:
    session.current()


def files_backend(stream: Stream) -> FilesBackend:
    spark = session.current()
    return FilesBackend(spark, stream.pieces, stream.size, count=stream.count, check=stream.check_unchanged)


def executors_can_read(stream: Stream) -> bool:
    """Whether the executors' Python can open the files. It may lack credentials that the driver and the JVM have."""
    with suppress(InputError):
        FilesBackend(session.current(), stream.pieces[:1], 0).fold(count_records, stream.schema.names[:1])
        return True
    return False


def load(source: Source, reading: Reading, selection: Selection) -> Frame:
    """A catalog table, a database's table, or a path by one of Spark's own readers."""
    if selection.partition is not None and "timezone" in map(str.lower, reading.reader_options):
        raise OptionError("A partition's times are in UTC. Leave out the reader option timeZone.")
    spark = session.current()
    source = _for_spark(spark, source)
    if source.kind == "path" and source.format is None:
        logs = f"{_path(source).rstrip('/')}/_delta_log/*.json"
        is_delta = not WILDCARD.search(source.name) and _explained(source, lambda: _matching(spark, logs))
        source = replace(source, format="delta" if is_delta else "parquet")
    is_files = source.kind == "path" and source.format in FILE_FORMATS
    return _explained(source, lambda: (_files if is_files else _table)(spark, source, reading, selection))


def _table(spark: SparkSession, source: Source, reading: Reading, selection: Selection) -> Frame:
    reader, name = _reader(spark, source, reading, selection), source.name
    reader = reader.schema(reading.schema_) if reading.schema_ else reader
    if source.kind == "jdbc":
        frame = reader.option("url", name).load()
    elif source.kind == "path":
        frame = reader.load(source.spark_path if source.format in ("delta", "iceberg") else _path(source))
    elif version := re.fullmatch(r"(.*)@v(\d+)", name):
        _ = spark.table(version[1]).schema  # Only a name may enter the query.
        frame = spark.sql(f"SELECT * FROM {version[1]} VERSION AS OF {version[2]}")
    else:
        # Where no such table exists, Spark takes json.people for a file, and infers its types.
        like_a_file = any(kind in name.rpartition(".")[0].lower() for kind in FILE_FORMATS)
        if like_a_file and not spark.catalog.tableExists(name):
            raise _no_table(source)
        frame = reader.table(name)
    _ = frame.schema
    named = named_version(str(source), reading.model_copy(update={"format": source.format}))
    fixed = frame if named else None
    if fixed is None and "branch" not in map(str.lower, reading.reader_options):
        fixed = _pinned(spark, source, reading.reader_options, frame)
    if fixed is None:
        return of_frame(frame, reading.where, selection)
    return of_frame(fixed, reading.where, selection, check_unchanged=lambda: None)


def _pinned(spark: SparkSession, source: Source, options: Mapping[str, str], frame: DataFrame) -> Any:
    """A Delta or Iceberg table at its present version, whatever is committed between passes. Otherwise None."""
    kind = None
    with suppress(AnalysisException, IllegalArgumentException, ParseException):
        kind = _provider(spark, source.name) if source.kind == "table" else source.format
        if kind in ("delta", "iceberg"):
            fixed = (_delta_version if kind == "delta" else _iceberg_version)(source, options, frame)
            if fixed is not None and fixed.dtypes == frame.dtypes:
                return fixed
    if kind in ("delta", "iceberg"):
        log.warning(
            "%s cannot be held at one version: it has a row filter or a column mask, or its columns changed after "
            "its last write. A write to it during the run may stop the run after the charge.",
            source,
        )
    return None


def _provider(spark: SparkSession, name: str) -> str | None:
    """A catalog table's format. The columns come first in its description, and one may be named Provider."""
    rows = [(row[0], row[1]) for row in spark.sql(f"DESCRIBE TABLE EXTENDED {name}").collect()]
    details = rows[next((i for i, row in enumerate(rows) if row[0].startswith("# Detailed")), len(rows)) :]
    return dict(details).get("Provider", "").lower() or None


def _delta_version(source: Source, options: Mapping[str, str], frame: DataFrame) -> Any:
    spark = frame.sparkSession
    table = source.name if source.kind == "table" else f"delta.`{source.spark_path.replace('`', '``')}`"
    last = spark.sql(f"DESCRIBE HISTORY {table} LIMIT 1").collect()[0]
    reader = spark.read.options(**options).option("versionAsOf", last["version"])
    fixed = reader.table(table) if source.kind == "table" else reader.format("delta").load(source.spark_path)
    if "connect" in type(fixed).__module__ and time.time() - last["timestamp"].timestamp() > _AGED_SECONDS:
        # Connect resolves the version anew for each pass, and Delta refuses an old one once it is not the latest.
        # A view keeps what was resolved now.
        fixed.createTempView(view := f"dppca_{secrets.token_hex(8)}")
        return spark.table(view)
    return fixed


def _iceberg_version(source: Source, options: Mapping[str, str], frame: DataFrame) -> Any:
    """A snapshot is read with the schema that it was written with, so a dropped column would come back."""
    spark, by_name = frame.sparkSession, source.kind == "table"
    name = source.name if by_name else source.spark_path

    def about(part: str) -> DataFrame:
        return spark.table(f"{name}.{part}") if by_name else spark.read.load(f"{name}#{part}", "iceberg")

    main = about("refs").where("name = 'main'").collect()
    if not main:
        return frame.limit(0)
    snapshot, reader = main[0]["snapshot_id"], spark.read.options(**options)
    if by_name and re.match(r"3\.|4\.0\.", spark.version):
        # This alone reads with today's schema. Iceberg for Spark 4.1 no longer has it.
        return reader.option("snapshot-id", snapshot).table(name)
    # A column that was dropped and added again has its old name and type, so compare the schemas' numbers.
    since = about("metadata_log_entries").where(f"latest_snapshot_id = {snapshot}")
    if len(entries := since.sort("timestamp").collect()) > 1:
        current, metadata = None, spark.read.schema("`current-schema-id` int").option("multiLine", "true")
        with suppress(Exception):  # A catalog may keep the file to itself.
            current = metadata.json(_literal(entries[-1]["file"])).collect()[0][0]
        if current != entries[-1]["latest_schema_id"]:
            return None
    if by_name and not options:
        return spark.sql(f"SELECT * FROM {name} VERSION AS OF {snapshot}")
    return reader.format("iceberg").option("versionAsOf", snapshot).load(name)


def _files(spark: SparkSession, source: Source, reading: Reading, selection: Selection) -> Frame:
    def read(schema: StructType | str | None) -> DataFrame:
        reader = _reader(spark, source, reading, selection)
        return (reader.schema(schema) if schema else reader).load(_path(source))

    # Given a schema, Spark opens no file, and adds the columns of the key=value folders.
    listed, declared = read("dppca_nothing string"), reading.schema_
    _refuse_dead(spark, files_of(listed))
    frame, typed = read(declared), spark.createDataFrame([], declared).columns if declared else []
    folders = [key for key in listed.columns[1:] if key.lower() not in map(str.lower, typed)]
    guessed, options = {key.lower() for key in folders}, _options(source, reading, selection)
    if source.format == "xml" and not declared:  # One attribute on one element makes its column a struct.
        value = options.get("valuetag", "_VALUE")
        guessed |= {f.name.lower() for f in frame.schema if value in getattr(f.dataType, "names", ())}
    if guessed:
        fields = [StructField(f.name, StringType()) if f.name.lower() in guessed else f for f in frame.schema]
        frame = read(StructType(fields))
    check = watch(frame)
    if source.format not in _AS_TEXT or declared:
        for key in set(folders).intersection(selection.columns or ()) - selection.roles:
            frame = frame.withColumn(key, F.expr(f"try_cast(`{key.replace('`', '``')}` AS double)"))
        return of_frame(frame, reading.where, selection, check_unchanged=check)
    if source.format == "csv" and options["header"].lower() == "true":
        # The first line as it is written, since Spark renames repeated names and takes cells for names.
        first = spark.read.options(**options | {"header": "false"}).csv(_path(source)).first()
        names = [(cell or "").strip() for cell in first or ()]
        if not are_words(names):
            raise InputError(f"{source} has no header in words. Name its columns with `schema`.")
        require_unique(filter(None, names))
    frame = _converted(of_frame(frame, None, selection, check_unchanged=check), folders, reading, options)
    # In JSON and XML, a single record can bring a column into being.
    unnamed = () if source.format == "csv" else frame.columns
    return of_frame(frame, reading.where, selection, check_unchanged=check, unnamed=unnamed)


def _converted(table: Frame, folders: list[str], reading: Reading, options: dict[str, str]) -> DataFrame:
    """With the columns of text that hold numbers as numbers, by the rules of our own CSV reader."""
    names, selection = table.schema.names, table.selection
    text = [field.name for field in table.fields if isinstance(field.dataType, StringType)]
    for name in selection.candidates([f.name for f in table.fields if f.dataType.typeName() == "array"]):
        raise InputError(f'Column "{name}" holds arrays. Give its type with `schema`, or leave it out.')
    delimiter = options.get("sep") or options.get("delimiter") or ","
    kinds = survey(table.backend(), text, folders, selection, reading.where, reading.decimal, delimiter)

    def convert(batches: Batches) -> Iterator[list[pa.Array]]:
        for batch in batches:
            columns = zip(names, batch.columns, strict=True)
            yield [kinds.convert(name, cells) if name in text else cells for name, cells in columns]

    fields = [StructField(f.name, DoubleType()) if f.name in kinds.numeric else f for f in table.fields]
    return mapped(table.by_place(), convert, fields)


def _reader(spark: SparkSession, source: Source, reading: Reading, selection: Selection) -> Any:
    reader = spark.read.options(**_options(source, reading, selection))
    return reader if source.kind == "table" else reader.format(source.format or "parquet")


def _options(source: Source, reading: Reading, selection: Selection) -> dict[str, str]:
    kind, given = source.format or "", {key.lower(): value for key, value in reading.reader_options.items()}
    defaults = {key: value for key, value in _DEFAULTS.get(kind, {}).items() if key not in given}
    if kind not in _AS_TEXT:
        return defaults | reading.reader_options  # A database's driver may heed the case of its options.
    mode = "PERMISSIVE" if reading.schema_ and not selection.strict else "FAILFAST"
    ours = {"mode": mode, "sep": reading.delimiter, "encoding": reading.encoding}
    return defaults | {key: text for key, text in ours.items() if text} | given | _AS_TEXT[kind]


def _refuse_dead(spark: SparkSession, files: Sequence[str]) -> None:
    """Files of deleted rows or of failed writes would count rows twice, and Spark's reader can leave none out."""
    folders = {folder for file in files if not named_csv(file) for folder in _parents(file)}
    for depth in {folder.count("/") for folder in folders}:
        # One pattern matches all the folders of a depth.
        level = zip(*(folder.split("/") for folder in folders if folder.count("/") == depth), strict=True)
        pattern = "/".join(_literal(names[0]) if len(set(names)) == 1 else "*" for names in level)
        for path in _matching(spark, f"{pattern}/{_LOGS}") or ():
            if (folder := path.rsplit("/", 2)[0]) in folders:
                raise InputError(
                    f"{masked(folder)} holds a Delta, Hudi or Iceberg table, so its files also hold old and deleted "
                    "rows. Read the table by its name, or by that folder with `format`, and choose rows with `where`."
                )
    if "DATABRICKS_RUNTIME_VERSION" in os.environ:
        return  # Databricks' own Spark heeds its markers. Any other can see them, but cannot read them.
    writes = {write for file in files for write in re.findall(r"^(.*)/[^/]*-tid-(\d+)-[^/]*$", file)}
    shared = Counter(folder for folder, _ in writes)
    for folder, write in writes:
        marks = ("/_{started,committed}_*", f"/_started_{write}", f"/_committed_{write}")
        marked, started, done = (_matching(spark, _literal(folder) + mark) is not None for mark in marks)
        if (marked and shared[folder] > 1) or (started and not done):
            raise InputError(
                "Databricks wrote these files, and some may be left over from a failed or replaced write. Read "
                "them on Databricks, or without `format`, so that its _committed files are heeded."
            )


def write_parts(frame: DataFrame, folder: str) -> None:
    """Write Parquet to a folder that does not exist yet."""
    _check_names(frame)
    guarded(lambda: frame.write.parquet(folder))


def write_in_place(frame: DataFrame, place: Source, overwrite: bool) -> None:
    """Write a catalog table or a remote folder, neither of which can be moved into place afterwards."""
    _check_names(frame)
    spark, place = frame.sparkSession, _for_spark(frame.sparkSession, place)

    def write() -> None:
        try:
            exists, kind = (_old_table if place.kind == "table" else _old_folder)(spark, place)
            if exists and not overwrite:
                raise InputError(f"The output {place} exists. Pass `overwrite=True` to replace it.")
            if place.kind == "table" and kind and spark.table(place.name).dtypes == frame.dtypes:
                return frame.writeTo(place.name).overwrite(
                    F.lit(True)
                )  # One commit, which keeps its history.
            if exists:  # Spark deletes the old output first, so let bad input show while that still stands.
                guarded(frame.count)
            writer = frame.write.mode("overwrite" if exists else "error").option("overwriteSchema", "true")
            if place.kind == "table":
                return (writer.format(kind) if kind else writer).saveAsTable(place.name)
            return writer.format(place.format or "parquet").save(place.spark_path)
        except (AnalysisException, ParseException) as error:
            reason = analysis_reason(error).rstrip(".")
        raise InputError(f"Cannot write {place}: {reason}. Choose another output, or remove this one first.")

    _explained(place, write)


def _old_table(spark: SparkSession, place: Source) -> tuple[bool, str | None]:
    """Whether it exists, and its format if that is to be kept."""
    if not spark.catalog.tableExists(place.name):
        return False, None
    if _LEDGER_COLUMN in spark.table(place.name).columns:
        raise _is_ledger(place)
    kind = _provider(spark, place.name)
    return True, kind if kind in ("delta", "iceberg") else None


def _old_folder(spark: SparkSession, place: Source) -> tuple[bool, None]:
    """Whether it exists. Only a folder of Spark's parts, or a Delta table by another, may be replaced."""
    path = _literal(place.spark_path.rstrip("/"))
    if any(_matching(spark, f"{folder}/{_LEDGER_COLUMN}=*") is not None for folder in _parents(f"{path}/")):
        raise _is_ledger(place)
    files = _matching(spark, path)
    if files is None:
        return False, None
    if _matching(spark, f"{path}/_delta_log") is not None:
        replaceable = place.format == "delta"
    else:
        parts = all(_SPARK_PART.fullmatch(posixpath.basename(file)) for file in files)
        replaceable = parts and not _matching(spark, f"{path}/*/*")
    if not replaceable:
        raise InputError(
            f"The output {place} exists and holds other files, so it is not replaced. Choose another."
        )
    return True, None


def _is_ledger(place: Source) -> InputError:
    return InputError(
        f"The output {place} is a ledger or part of one, and is never replaced. Choose another."
    )


def _check_names(frame: DataFrame) -> None:
    twins = len({name.lower() for name in frame.columns}) < len(frame.columns)
    if twins and str(frame.sparkSession.conf.get("spark.sql.caseSensitive")).lower() != "true":
        raise InputError(
            "Two columns differ only by case, which this Spark session cannot save. Rename one, or start Spark "
            "with spark.sql.caseSensitive=true."
        )


def _matching(spark: SparkSession, pattern: str) -> list[str] | None:
    """The files at or below a pattern, but for hidden ones. None if nothing, hidden or not, matches it."""
    try:
        return files_of(spark.read.format("binaryFile").option("recursiveFileLookup", "true").load(pattern))
    except Exception as error:
        if re.search("PATH_NOT_FOUND|AccessDenied|AccessControl|PERMISSION|UNAUTHORIZED", str(error)):
            return None
        raise


def _for_spark(spark: SparkSession, source: Source) -> Source:
    """Databricks and EMR open s3:// paths. Any other Spark knows that store only as s3a://."""
    if source.kind == "path" and source.name.lower().startswith("s3://"):
        try:
            _matching(spark, f"s3://{source.name.split('/')[2]}/_dppca_absent")
        except Exception as error:  # Any other fault shows again when the source is opened.
            if "No FileSystem for scheme" in str(error):
                return replace(source, name=f"s3a{source.name[2:]}")
    return source


def _path(source: Source) -> str:
    """A local path that exists is read as it is, even if its name holds a glob's characters."""
    if source.scheme == "file":
        return _literal(source.spark_path) if os.path.exists(locate(source.name)[1]) else source.spark_path
    return source.name


def _literal(path: str) -> str:
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", path)


def _parents(path: str) -> list[str]:
    """The folders above a path, down from its bucket or its first folder."""
    parts = path.split("/")
    return [
        "/".join(parts[:end]) for end in range(1, len(parts)) if parts[end - 1] and parts[end - 1][-1] != ":"
    ]


def _explained(source: Source, action: Callable[[], T]) -> T:
    """Like `guarded`, with the failures that only the opening of a source can meet."""
    kind = source.format or "parquet"
    of_databases = {
        "'dbtable' or 'query'": "Name the database's table with the reader option dbtable.",
        "(?i)password|authenticat|role .* does not exist|access denied|permission denied|login failed": (
            "The database refused the user, the password or the access. Check the URL and the reader options."
        ),
        "(?i)connection.*(refused|failed|timed out)|UnknownHost|link failure": (
            "The database does not answer. Check the host and the port in its URL."
        ),
        "(?i)(does not|doesn't) exist|invalid object name": "The database has no such table or column.",
    }
    of_tables = {
        "(TABLE_OR_VIEW|SCHEMA|CATALOG)_NOT_FOUND|REQUIRES_SINGLE_PART_NAMESPACE": str(_no_table(source)),
        "DATA_SOURCE_NOT_FOUND|Failed to find (the )?data source": (
            f"Spark has no connector for {source}. Check `format`. {ADD_JAR}"
        ),
        "DELTA_CONFIGURE_SPARK_SESSION": (
            "Spark is not set up for Delta. Set spark.sql.extensions=io.delta.sql.DeltaSparkSessionExtension and "
            "spark.sql.catalog.spark_catalog=org.apache.spark.sql.delta.catalog.DeltaCatalog."
        ),
        "Cannot time travel|Cannot find snapshot|VERSION_NOT_FOUND|DELTA_TIMESTAMP_": (
            f"{source} has no such version. It may have been cleaned up."
        ),
        "(?s)^.{0,200}(PARSE_|INVALID_IDENTIFIER|UNSUPPORTED_DATATYPE)": (
            "Spark cannot parse the table's name or `schema`. Put a name with odd characters in backticks, and "
            "write a schema like 'age INT, pay DOUBLE'."
        ),
        "UNABLE_TO_INFER_SCHEMA|CANNOT_READ_FILE_FOOTER|CANNOT_MERGE_SCHEMAS|Malformed|MALFORMED|PARQUET_TYPE_|"
        "Illegal Parquet type|COLUMN_ALREADY_EXISTS|(?i:conflicting.(directory|partition))|"
        "DELTA_(MISSING|TABLE_NOT_FOUND|INVALID_FORMAT)": (
            f"Spark cannot read {source} as one {kind} table. Check `format`, `schema` and `reader_options`."
        ),
    }
    texts = of_databases if kind == "jdbc" else of_tables
    causes: dict[str, DPPCAError] = {pattern: InputError(text) for pattern, text in texts.items()}
    return guarded(action, str(source), causes)


def _no_table(source: Source) -> InputError:
    return InputError(
        f"Spark's catalog has no {source}. Check its name, and the catalog that the session uses. "
        "A Hive metastore needs spark-submit --conf spark.sql.catalogImplementation=hive."
    )
