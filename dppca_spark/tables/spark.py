"""Opens and writes what needs Spark: files on executors, catalog tables, databases and Spark's own readers.

No row may decide a type, so Spark's type inference is always off.
"""

import os
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyspark.errors import AnalysisException, IllegalArgumentException, ParseException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import DoubleType, StringType, StructField, StructType

from dppca_spark.backends import failures, local
from dppca_spark.backends.session import current
from dppca_spark.backends.spark import FilesBackend
from dppca_spark.errors import InputError, OptionError
from dppca_spark.files import locate, masked
from dppca_spark.options import Reading
from dppca_spark.progress import log
from dppca_spark.tables import layout, survey
from dppca_spark.tables.cells import Batches, Stream
from dppca_spark.tables.listing import FILE_FORMATS, WILDCARD, Source, named_csv, named_version
from dppca_spark.tables.spark_frames import Frame, by_unit, mapped, of_frame, of_stream, watch, with_columns

__all__ = ["Frame", "by_unit", "current", "of_frame", "of_stream", "with_columns"]

_TEXT_FORMATS = ("csv", "json", "xml")
_AS_TEXT = {"inferschema": "false", "primitivesasstring": "true", "infertimestamp": "false"}
"""Under type inference, one cell can turn a column into text and so drop it from the release."""
_CSV = {"header": "true", "enforceschema": "false", "escape": '"', "multiline": "true"}
"""Without multiline, one quoted cell with line breaks would become many rows."""
_LOGS = "{_delta_log/*.json,.hoodie/hoodie.properties,metadata/*.metadata.json}"
"""What shows a folder to be a Delta, Hudi or Iceberg table's."""
_VERSIONED = ("delta", "iceberg")
_LEDGER_COLUMN = "dppca_ledger"
_IS_LEDGER = "The output {} is a ledger or part of one, and is never replaced. Choose another."
_TWINS = "Two columns differ only by case, which Spark cannot save. Rename one."
_NOT_A_TABLE = "Spark cannot take {} for one table. Check `format`, `schema` and `reader_options`."
_NO_TABLE = "Spark has no {}. Check its name. A Hive metastore needs spark.sql.catalogImplementation=hive."
_AGED_SECONDS = 6 * 86_400
"""Delta refuses by default to travel to a version that is over a week old."""
# Bad inputs, by a pattern that marks them in Spark's message.
_OF_DATABASES = {
    "'dbtable' or 'query'": "Name the database's table with the reader option dbtable.",
    "(?i)password|authenticat|role .* not exist|(access|permission) denied": "The database refused the user.",
    "(?i)connection.*(refused|failed|timed out)|UnknownHost": "The database does not answer. Check its URL.",
    "(?i)(does not|doesn't) exist|invalid object name": "The database has no such table or column.",
}
_OF_TABLES = {
    "(TABLE_OR_VIEW|SCHEMA|CATALOG)_NOT_FOUND|REQUIRES_SINGLE_PART_NAMESPACE": _NO_TABLE,
    "DELTA_CONFIGURE_SPARK": "Spark is not set up for Delta. Set spark.sql.extensions and spark_catalog for it.",
    "Cannot time travel|Cannot find snapshot|VERSION_NOT_FOUND|DELTA_TIMESTAMP_": "{} has no such version.",
    "(?s)^.{0,200}(PARSE_|INVALID_IDENTIFIER)": "Spark cannot parse `schema` or a name. Put odd names in backticks.",
    "UNSUPPORTED_DATATYPE": "Spark does not know a type. Write `schema` like 'age INT, pay DOUBLE'.",
    "UNABLE_TO_INFER|FILE_FOOTER|MERGE_SCHEMAS|Malformed|PARQUET_TYPE_|Illegal Parquet type": _NOT_A_TABLE,
    "COLUMN_ALREADY|Conflicting (dir|part)|CONFLICTING_|DELTA_(MISSING|TABLE_NOT_FOUND|INVALID_FORMAT)": _NOT_A_TABLE,
}


def files_backend(stream: Stream) -> FilesBackend:
    spark = current()
    return FilesBackend(spark, stream.pieces, stream.size, count=stream.count, check=stream.check_unchanged)


def executors_can_read(stream: Stream) -> bool:
    """Whether the executors' Python can open the files. It may lack credentials that the driver and the JVM have."""
    with suppress(InputError):
        FilesBackend(current(), stream.pieces[:1], 0).fold(local.count_records, stream.schema.names[:1])
        return True
    return False


def load(source: Source, reading: Reading, selection: layout.Selection) -> Frame:
    """A catalog table, a database's table, or a path by one of Spark's own readers."""
    spark, given = current(), {key.lower() for key in reading.reader_options}
    if selection.partition is not None and "timezone" in given:
        raise OptionError("A partition's times are in UTC. Leave out the reader option timeZone.")
    if "libsvm" in str(source.format).lower() and "numfeatures" not in given:
        raise OptionError("Give the reader option numFeatures, or one row would decide the table's width.")
    # Spark reads a file as often as it is named, and lists it once.
    if source.kind == "path" and ("paths" in given or re.search(r"(?<!\\)\{[^}]*[/{]", _path(source))):
        raise OptionError("The option paths, or a / in braces, could name a file twice. Use a plain glob.")

    def opened(source: Source) -> Frame:
        if source.kind == "path" and source.format is None:
            logs = f"{_path(source).rstrip('/')}/_delta_log/*.json"
            is_delta = not WILDCARD.search(source.name) and _matching(spark, logs)
            source = replace(source, format="delta" if is_delta else "parquet")
        is_files = source.kind == "path" and source.format in FILE_FORMATS
        return (_files if is_files else _table)(spark, source, reading, selection)

    causes = _OF_DATABASES if source.kind == "jdbc" else _OF_TABLES
    return failures.guarded(lambda: opened(_for_spark(spark, source)), str(source), causes)


def _table(spark: SparkSession, source: Source, reading: Reading, selection: layout.Selection) -> Frame:
    def read(**more: Any) -> DataFrame:
        reader = spark.read.options(**_options(source, reading, selection) | more)
        reader = reader.schema(reading.schema_) if reading.schema_ else reader
        if source.kind == "table":
            return reader.table(name)
        if source.kind == "jdbc":
            return reader.option("url", name).load(format=source.format)
        return reader.load(source.spark_path if source.format in _VERSIONED else _path(source), source.format)

    at_version = re.fullmatch(r"(.*)@v(\d+)", source.name) if source.kind == "table" else None
    name = at_version[1] if at_version else source.name
    # Where no such table exists, Spark takes json.people for a file, and infers its types.
    like_a_file = any(kind in name.rpartition(".")[0].lower() for kind in FILE_FORMATS)
    if source.kind == "table" and like_a_file and not spark.catalog.tableExists(name):
        raise InputError(_NO_TABLE.format(source))
    frame = read()
    _ = frame.schema  # From here on `name` is known to be a name, and may enter a query.
    if at_version:
        frame = spark.sql(f"SELECT * FROM {name} VERSION AS OF {at_version[2]}")
    named = named_version(str(source), reading.model_copy(update={"format": source.format}))
    on_branch = "branch" in map(str.lower, reading.reader_options)
    fixed = frame if named else None if on_branch else _pinned(source, frame, read)
    if fixed is None:
        return of_frame(frame, reading.where, selection)
    return of_frame(fixed, reading.where, selection, check_unchanged=lambda: None)


def _pinned(source: Source, frame: DataFrame, read: Callable[..., DataFrame]) -> Any:
    """A Delta or Iceberg table at its present version, whatever is committed between passes. Otherwise None."""
    spark = frame.sparkSession
    with suppress(AnalysisException, IllegalArgumentException, ParseException):
        kind = _provider(spark, source.name) if source.kind == "table" else source.format
        if kind not in _VERSIONED:
            return None
        fixed = (_delta_version if kind == "delta" else _iceberg_version)(spark, source, read)
        if fixed is not None and fixed.dtypes == frame.dtypes:
            return fixed
    log.warning("%s cannot be held at one version, so a write to it may stop a paid run.", source)
    return None


def _provider(spark: SparkSession, name: str) -> str:
    """A catalog table's format. A column may be named Provider too, but the columns are described first."""
    described = {row[0]: row[1] for row in spark.sql(f"DESCRIBE TABLE EXTENDED {name}").collect()}
    return str(described.get("Provider")).lower()


def _delta_version(spark: SparkSession, source: Source, read: Callable[..., DataFrame]) -> Any:
    table = source.name if source.kind == "table" else f"delta.`{source.spark_path.replace('`', '``')}`"
    last = spark.sql(f"DESCRIBE HISTORY {table} LIMIT 1").collect()[0]
    fixed = read(versionAsOf=last["version"])
    if "connect" in type(fixed).__module__ and time.time() - last["timestamp"].timestamp() > _AGED_SECONDS:
        # Connect resolves the version anew for each pass, and Delta refuses an old one once it is not the latest.
        # A view keeps what was resolved now.
        fixed.createTempView(view := f"dppca_{secrets.token_hex(8)}")
        return spark.table(view)
    return fixed


def _iceberg_version(spark: SparkSession, source: Source, read: Callable[..., DataFrame]) -> Any:
    def about(part: str) -> DataFrame:
        if source.kind == "table":
            return spark.table(f"{source.name}.{part}")
        return spark.read.load(f"{source.spark_path}#{part}", "iceberg")

    main = about("refs").where("name = 'main'").first()
    if main is None:
        return read().limit(0)
    if source.kind == "table" and re.match(r"3\.|4\.0\.", spark.version):
        # This alone reads with today's schema. Iceberg for Spark 4.1 no longer has it.
        return read(**{"snapshot-id": main["snapshot_id"]})
    # A snapshot has the schema that it was written with. If the table was altered since, a column that was
    # dropped and added again would come back with its old cells.
    since = about("metadata_log_entries").where(f"latest_snapshot_id = {main['snapshot_id']}")
    return read(versionAsOf=main["snapshot_id"]) if since.count() <= 1 else None


def _files(spark: SparkSession, source: Source, reading: Reading, selection: layout.Selection) -> Frame:
    def read(schema: StructType | str | None) -> DataFrame:
        return spark.read.options(**options).load(_path(source), source.format, schema or None)

    options, declared = _options(source, reading, selection), reading.schema_
    # Given a schema, Spark opens no file, and adds the columns of the key=value folders.
    listed = read("dppca_nothing string")
    _refuse_dead(spark, [unquote(file) for file in listed.inputFiles()])
    if not declared:
        _require_names(spark, source, options)
    frame, typed = read(declared), spark.createDataFrame([], declared).columns if declared else []
    folders = [key for key in listed.columns[1:] if key.lower() not in map(str.lower, typed)]
    if guessed := {key.lower() for key in folders}:
        fields = [StructField(f.name, StringType()) if f.name.lower() in guessed else f for f in frame.schema]
        frame = read(StructType(fields))
    check = watch(frame)
    if source.format in _TEXT_FORMATS and not declared:
        frame = _converted(of_frame(frame, None, selection, check_unchanged=check), folders, reading, options)
    else:
        for key in set(folders).intersection(selection.columns or ()) - selection.roles:
            frame = frame.withColumn(key, F.expr(f"try_cast(`{key.replace('`', '``')}` AS double)"))
    # In JSON, a single record can bring a column into being.
    unnamed = frame.columns if source.format == "json" and not declared else ()
    return of_frame(frame, reading.where, selection, check_unchanged=check, unnamed=unnamed)


def _require_names(spark: SparkSession, source: Source, options: dict[str, str]) -> None:
    """Without a header, a CSV's first row would give the width. In XML, one attribute can change a column's type."""
    if source.format == "xml" or (source.format == "csv" and options["header"].lower() != "true"):
        raise InputError(f"One row of {source} could decide its columns. Name them with `schema`.")
    if source.format == "csv":
        # The first line as it is written, since Spark renames repeated names and takes cells for names.
        first = spark.read.options(**options | {"header": "false"}).csv(_path(source)).first()
        names = [(cell or "").strip() for cell in first or ()]
        if not survey.are_words(names):
            raise InputError(f"{source} has no header in words. Name its columns with `schema`.")
        layout.require_unique(filter(None, names))


def _converted(table: Frame, folders: list[str], reading: Reading, options: dict[str, str]) -> DataFrame:
    """With the columns of text that hold numbers as numbers, by the rules of our own CSV reader."""
    names, selection = table.schema.names, table.selection
    text = [field.name for field in table.fields if isinstance(field.dataType, StringType)]
    for name in selection.candidates([f.name for f in table.fields if f.dataType.typeName() == "array"]):
        raise InputError(f'Column "{name}" holds arrays. Give its type with `schema`, or leave it out.')
    delimiter = options.get("sep") or options.get("delimiter") or ","
    kinds = survey.survey(table.backend(), text, folders, selection, reading, delimiter)

    def convert(batches: Batches) -> Iterator[list[pa.Array]]:
        for batch in batches:
            columns = zip(names, batch.columns, strict=True)
            yield [kinds.convert(name, cells) if name in text else cells for name, cells in columns]

    fields = [StructField(f.name, DoubleType()) if f.name in kinds.numeric else f for f in table.fields]
    return mapped(table.by_place(), convert, fields)


def _options(source: Source, reading: Reading, selection: layout.Selection) -> dict[str, str]:
    given = {key.lower(): value for key, value in reading.reader_options.items()}
    if source.format not in _TEXT_FORMATS:
        # A database's driver may heed the case of its options.
        return {"mergeschema": "true"} | given if source.format in FILE_FORMATS else reading.reader_options
    mode = "PERMISSIVE" if reading.schema_ and not selection.strict else "FAILFAST"
    ours = {"mode": mode, "sep": reading.delimiter, "encoding": reading.encoding}
    defaults = _CSV if source.format == "csv" else {}
    return defaults | {key: text for key, text in ours.items() if text} | given | _AS_TEXT


def _refuse_dead(spark: SparkSession, files: Sequence[str]) -> None:
    """Files of deleted rows or of failed writes would count rows twice, and Spark's reader can leave none out."""
    folders = {folder for file in files if not named_csv(file) for folder in _parents(file)}
    for depth in {folder.count("/") for folder in folders}:
        # One pattern matches all the folders of a depth.
        level = zip(*(folder.split("/") for folder in folders if folder.count("/") == depth), strict=True)
        pattern = "/".join(_literal(names[0]) if len(set(names)) == 1 else "*" for names in level)
        for path in _matching(spark, f"{pattern}/{_LOGS}") or ():
            if (folder := path.rsplit("/", 2)[0]) in folders:
                way = "Read it by its name, or by that folder with `format`."
                raise InputError(f"{masked(folder)} is a table whose files also hold deleted rows. {way}")
    if "DATABRICKS_RUNTIME_VERSION" in os.environ:
        return  # Databricks' own Spark heeds its markers. Any other can see them, but cannot read them.
    writes = {write for file in files for write in re.findall(r"^(.*)/[^/]*-tid-(\d+)-[^/]*$", file)}
    shared = Counter(folder for folder, _ in writes)
    for folder, write in writes:
        marked = _matching(spark, f"{_literal(folder)}/_{{started,committed}}_*") is not None
        done = _matching(spark, f"{_literal(folder)}/_committed_{write}") is not None
        if marked and (shared[folder] > 1 or not done):
            way = "Read them on Databricks, or without `format`."
            raise InputError(f"Some files may be left over from a failed or replaced Databricks write. {way}")


def write_parts(frame: DataFrame, folder: str) -> None:
    """Write Parquet to a folder that does not exist yet."""
    failures.guarded(lambda: frame.write.parquet(folder), causes={"COLUMN_ALREADY_EXISTS": _TWINS})


def write_in_place(frame: DataFrame, place: Source, overwrite: bool) -> None:
    """Write a catalog table or a remote folder, neither of which can be moved into place afterwards."""
    spark, place = frame.sparkSession, _for_spark(frame.sparkSession, place)
    if len({name.lower() for name in frame.columns}) < len(frame.columns):
        raise InputError(_TWINS)

    def write() -> None:
        is_table = place.kind == "table"
        exists = spark.catalog.tableExists(place.name) if is_table else _has_replaceable(spark, place)
        old = spark.table(place.name).dtypes if exists and is_table else []
        if _LEDGER_COLUMN in dict(old):
            raise InputError(_IS_LEDGER.format(place))
        if exists and not overwrite:
            raise InputError(f"The output {place} exists. Pass `overwrite=True` to replace it.")
        kind = _provider(spark, place.name) if old else None
        if kind in _VERSIONED and old == frame.dtypes:  # One commit, which keeps the table's history.
            return frame.writeTo(place.name).overwrite(F.lit(True))
        if exists:  # Spark deletes the old output first, so let bad input show while that still stands.
            failures.guarded(frame.count)
        writer = frame.write.mode("overwrite" if exists else "error").option("overwriteSchema", "true")
        if is_table:
            return writer.saveAsTable(place.name, kind if kind in _VERSIONED else None)
        return writer.save(place.spark_path, place.format or "parquet")

    failures.guarded(write, str(place), _OF_TABLES)


def _has_replaceable(spark: SparkSession, place: Source) -> bool:
    """Whether the folder exists. Only a folder of Spark's parts, or a Delta table by another, may be replaced."""
    path = _literal(place.spark_path.rstrip("/"))
    if any(_matching(spark, f"{folder}/{_LEDGER_COLUMN}=*") is not None for folder in _parents(f"{path}/")):
        raise InputError(_IS_LEDGER.format(place))
    files = _matching(spark, path)
    if _matching(spark, f"{path}/_delta_log") is not None:
        replaceable = place.format == "delta"
    else:
        are_parts = all(re.search(r"/part-[^/]*\.parquet$", file) for file in files or ())
        replaceable = are_parts and not _matching(spark, f"{path}/*/*")
    if not replaceable:
        raise InputError(f"The output {place} holds other files, so it is not replaced. Choose another.")
    return files is not None


def _matching(spark: SparkSession, pattern: str) -> list[str] | None:
    """The files at or below a pattern, but for hidden ones. None if nothing, hidden or not, matches it."""
    try:
        return [*map(unquote, spark.read.load(pattern, "binaryFile", recursiveFileLookup=True).inputFiles())]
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
    return [path[: slash.start()] for slash in re.finditer(r"(?<=[^/:])/", path)]
