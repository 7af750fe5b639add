"""A Spark DataFrame: the rows that are chosen, and their cells as Arrow batches for a fit or for lazy scoring.

Columns go by position, so any name works.
"""

from __future__ import annotations

import inspect
import json
import math
import operator
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cached_property, reduce
from itertools import chain
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type
from pyspark.sql.types import StructField

from dppca_spark.backends.executors import map_arrow
from dppca_spark.backends.failures import analysis_reason, guarded
from dppca_spark.backends.session import current
from dppca_spark.backends.spark import Input, SparkBackend
from dppca_spark.errors import InputError, OptionError, RunError, suggestion
from dppca_spark.files import masked
from dppca_spark.tables import keys
from dppca_spark.tables.cells import BATCH_CELLS, VECTOR_FIELDS, Batches, Stream, stored_type
from dppca_spark.tables.keys import selected
from dppca_spark.tables.layout import WIDEST, Selection

Names = Sequence[str]
OfBatch = Callable[[pa.RecordBatch], np.ndarray]
Task = Callable[[Batches], Any]

_QUOTED = r"""(?s)`(\w+)`|`[^`]*`|(?<!\w)[rR](['"]).*?\2|(['"])(?:\\.|[^\\])*?\3|--(?:\\\n|[^\r\n])*"""
"""As Spark's lexer finds them: a plain name in backticks, another name, raw text, text with escapes, a comment."""
_SUBQUERY = r"\bselect\b|\(\s*(from|table|with)\b|\bidentifier\s*\(|/\*"
_CLOCK = r"\b(current_(date|time|timestamp)\b|localtimestamp\b|(now|curdate|getdate|unix_timestamp) *\( *\))"
_NOT_BY_ROW = (
    "`where` must judge each row by its own cells: no subquery, IDENTIFIER, /* comment, ${, clock, chance or "
    "row's place. Write values and dates out. For a sample, compare pmod(hash(id), 100) with a number."
)
_UTC = r"(Etc/)?(UTC|GMT|UCT|Universal|Zulu|Z)?([-+]?[0:]+)?"
_NO_ARROW_TYPE = pa.binary(0)
"""Stands for a type that Spark cannot hand to Python."""
_PACKED = (types.DoubleType, types.FloatType, types.LongType, types.IntegerType)
"""Columns of one of these types cross to Python a third faster as one array."""
_MOST_IN_ONE_METHOD = 50
"""With more columns, the one method that Spark generates for a stage is too long for the JVM to compile."""
_SPLIT_CODE = "spark_partition_id() >= 0 or size(zip_with(array(1), array(1), (a, b) -> a)) = 1"
"""Always true, by its first half. The second makes Spark generate many short methods instead."""
_SHORT_BYTES = 3 << 19
"""Shorter batches are joined, since each has a fixed cost."""
_TASK_CELLS = 2**24
"""A DataFrame's partitions are merged down to about this size, unless that would leave cores idle."""
_TASK_BYTES = 32 << 20
"""Of files whose rows pass through the JVM."""
_ROW_CELLS = 1024
"""On Spark 3.5, a row takes one of a batch's 10,000 places for each so many cells in its arrays."""


@dataclass(frozen=True)
class Frame:
    """An opened DataFrame. It has the attributes of a `Stream` from which a layout is chosen."""

    frame: DataFrame
    selection: Selection
    check_unchanged: Callable[[], None] | None = None
    """None if nothing watches the frame's files yet."""
    indexes: Collection[str] = ()
    unnamed: Collection[str] = ()

    @cached_property
    def fields(self) -> list[StructField]:
        return list(guarded(lambda: self.frame.schema))

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([(field.name, _arrow_type(field.dataType)) for field in self.fields])

    @cached_property
    def vector_names(self) -> dict[str, list[str]]:
        """Only numeric entries keep their names. An encoder names its binary ones after labels read off the rows."""
        names = {}
        for field in self.fields:
            declared = (field.metadata or {}).get("ml_attr", {})
            named = {one.get("idx"): one.get("name") for one in declared.get("attrs", {}).get("numeric", [])}
            if length := min(declared.get("num_attrs", 0), WIDEST + 1):
                names[field.name] = [named.get(place) or f"{field.name}[{place}]" for place in range(length)]
        return names

    def backend(self) -> SparkBackend:
        return _FrameBackend(self)

    def by_place(self) -> DataFrame:
        """With the columns c0, c1..."""
        return self.frame.toDF(*(f"c{place}" for place in range(len(self.fields))))

    def places(self, names: Names) -> list[int]:
        known = {field.name: place for place, field in enumerate(self.fields)}
        return [known[name] for name in names]


def of_frame(frame: DataFrame, where: str | None, selection: Selection, **more: Any) -> Frame:
    """The rows that pass `where` and lie in the selection's partition."""
    if guarded(lambda: frame.isStreaming):
        raise InputError("A streaming DataFrame has no fixed rows. Read it as a batch, with spark.read.")
    # Python sees only an ID's bytes, so it would take IDs that their collation holds equal for several people.
    for ids in (field for field in guarded(lambda: frame.schema) if field.name == selection.unit):
        if getattr(ids.dataType, "collation", "UTF8_BINARY") != "UTF8_BINARY":
            raise InputError(f"The IDs have a collation. Use collate(lower({ids.name}), 'UTF8_BINARY').")
    kept = guarded(lambda: _filtered(frame, where)) if where else frame
    column, key = selection.partition_by, selection.partition
    if column is None or key is None:
        return Frame(kept, selection, **more)
    keys.require_partition(Frame(frame, selection).schema, column, key)
    return Frame(guarded(lambda: _near_partition(kept, column, keys.key_of(key))), selection, **more)


def _filtered(frame: DataFrame, where: str) -> DataFrame:
    """The rows that pass. If one row's fate hung on another row, its place or the moment, one row could move many."""
    code = re.sub(rf"{_QUOTED}|\s", lambda part: f" {part[1] or ''} ", where)
    barred = {found[0].lstrip("( ") for found in re.finditer(f"{_SUBQUERY}|{_CLOCK}", code, re.IGNORECASE)}
    # Spark replaces ${name} by a setting, even in quoted text.
    if barred - set(frame.columns) or "${" in where:
        raise OptionError(_NOT_BY_ROW)
    try:
        # Only planned, never run. Spark refuses a join on what is not deterministic, and a union has none
        # of the hidden columns, such as _metadata.row_index. Spark Connect plans when asked for a schema.
        _ = frame.union(frame).join(frame.sparkSession.range(0).select(), F.expr(where)).schema
        if _branches(frame.where(where)) > _branches(frame):  # A subquery can hide in a SQL function.
            raise OptionError(_NOT_BY_ROW)
        return frame.where(where)
    except (AnalysisException, ParseException) as error:
        reason = analysis_reason(error)
    if unknown := re.search(r"UNRESOLVED_COLUMN.*? name `(.*?)`", reason):
        reason = f'No column is "{unknown[1]}".{suggestion(unknown[1], frame.columns)} Put text in quotes.'
    by_chance = re.search("(?i)NON_?-?DETERMINISTIC", reason)
    raise OptionError(_NOT_BY_ROW if by_chance else f"`where` is not valid Spark SQL. {reason}")


def _branches(frame: DataFrame) -> int:
    """The lines of the frame's plan that lie off its main stem. `explain` would only print them."""
    spark, view = frame.sparkSession, f"dppca_{secrets.token_hex(8)}"
    frame.where(F.lit(False)).select(F.lit(0)).createTempView(view)
    try:
        plans = spark.sql(f"EXPLAIN EXTENDED TABLE {view}").collect()[0][0]
    finally:
        spark.catalog.dropTempView(view)
    return len(re.findall(r"^ +: ", plans.rsplit("== Optimized Logical Plan ==", 1)[0], re.MULTILINE))


def _near_partition(frame: DataFrame, column: str, key: str) -> DataFrame:
    """The partition's rows, by a condition that lets Spark skip files. A column of text may keep others too."""
    places = frame.toDF(*(f"c{place}" for place in range(len(frame.columns))))
    cells, kind = F.col(f"c{frame.columns.index(column)}"), frame.schema[column].dataType
    if isinstance(kind, types.StringType):
        # The detour through bytes drops a collation, which may not allow patterns.
        near = _may_spell(cells if kind == types.StringType() else cells.cast("binary").cast("string"), key)
    elif times := keys.span(key):
        # Without the Z, a literal would be in the session's zone.
        zone = "Z" if isinstance(kind, types.TimestampType) else ""
        if zone:
            _refuse_local_times(frame, column)
        first, last = times[0], times[1] - timedelta(microseconds=1)
        near = cells.between(*(F.lit(moment.isoformat() + zone).cast(kind) for moment in (first, last)))
    else:
        near = cells == F.lit(key).cast(kind)
    return places.where(near).toDF(*frame.columns)


def _may_spell(text: Column, key: str) -> Column:
    """True for all text that `keys.selected` takes, and for little else."""
    starts = {key, " "}
    if re.fullmatch(keys.NUMBER, key):
        return text.contains(key.lstrip("-"))
    if times := keys.span(key):
        # An offset from UTC moves the date by a day at most.
        first, last = times[0].toordinal(), (times[1] - timedelta(microseconds=1)).toordinal()
        days = [date.fromordinal(min(day, date.max.toordinal())) for day in (first - 1, first, last + 1)]
        starts |= {f"{d.year}-{d.month:0{m}}-{d.day:0{n}}" for d in days for m in (1, 2) for n in (1, 2)}
        starts |= {f"{times[0].year}-{times[0].month:0{m}}" for m in (1, 2) if last > first}
    elif re.fullmatch(keys.TIME_SHAPED, key) or key in ("true", "false"):
        starts.add("")  # These have many spellings, so all text is kept.
    return reduce(operator.or_, map(text.startswith, sorted(starts)))


def _refuse_local_times(frame: DataFrame, column: str) -> None:
    """Spark takes a time in a text file or a folder's name in its session's zone. Each zone would give a key."""
    zone = str(frame.sparkSession.conf.get("spark.sql.session.timeZone"))
    for file in () if re.fullmatch(_UTC, zone) else _stamps(frame):
        if f"/{column}=".lower() in file.lower() or not file.endswith((".parquet", ".orc", ".avro")):
            way = "Read it as text or as a date, or set spark.sql.session.timeZone to UTC."
            raise InputError(f'Spark may read partition column "{column}" in the time zone {zone}. {way}')


def watch(frame: DataFrame) -> Callable[[], None]:
    """A check that the frame still reads the files that it reads now. A file under two names is refused."""

    def check() -> None:
        if before and _stamps(frame) != before:
            raise RunError("The table's files changed during the run. Run again when nothing writes to it.")

    before, names = _stamps(frame), dict[Any, str]()
    for file, stamp in before.items():
        if stamp and names.setdefault(stamp, file) != file:
            raise InputError(f"{masked(names[stamp])} and {masked(file)} are one file. Remove the link.")
    return check


def _stamps(frame: DataFrame) -> dict[str, Any]:
    """Each file, with its identity, size and time if it is local."""
    stamps: dict[str, Any] = {}
    with suppress(Exception):  # A platform may keep them to itself.
        # The new `select` makes Spark look the table up again.
        stamps = dict.fromkeys(map(unquote, frame.select("*").inputFiles()))
    for file in (file for file in stamps if file.startswith("file:")):
        with suppress(OSError):
            found = os.stat(file.removeprefix("file:"))
            stamps[file] = found.st_dev, found.st_ino or file, found.st_size, found.st_mtime_ns
    return stamps


class _FrameBackend(SparkBackend):
    """The JVM reads, counts and samples the rows, and hands over only the columns that are asked for."""

    def __init__(self, table: Frame) -> None:
        super().__init__(table.frame.sparkSession, None, table.check_unchanged or watch(table.frame))
        self._table, column = table, table.selection.partition_by
        in_text = table.selection.partition is not None and table.schema.field(column).type == pa.string()
        self._partition_by, unit = column if in_text else None, table.selection.unit
        # A whole number has one spelling, so the JVM can tell its person.
        self.samples_by = unit if unit and pa.types.is_integer(table.schema.field(unit).type) else None

    @cached_property
    def _rows(self) -> int:
        return guarded(self._table.frame.count)

    def count(self) -> int:
        return super().count() if self._partition_by else self._rows

    def _input(self, columns: Names, rate: float, seed: int) -> Input:
        table, column, key = self._table, self._partition_by, self._table.selection.partition or ""
        names, frame = list(dict.fromkeys([*columns, *filter(None, [column])])), table.by_place()
        if rate < 1 and self.samples_by:
            draw = f"pmod(xxhash64(c{table.places([self.samples_by])[0]}, {seed % 2**63}), {2**62})"
            frame = frame.where(f"{draw} < {int(rate * 2**62)}")
        elif rate < 1:
            frame = frame.sample(float(rate), seed % 2**63)
        frame, unpack = _packed(frame, table.places(names), names)
        width = sum(len(table.vector_names.get(name, "1")) for name in names)
        tasks = self.cores * max(2, math.ceil(self._rows * width / (_TASK_CELLS * self.cores)))

        def read(batches: Batches) -> Batches:
            for batch in unpack(batches):
                yield batch.filter(selected(batch.column(column), key, column)) if column else batch

        return frame.coalesce(tasks), read, tasks


def _packed(frame: DataFrame, places: Sequence[int], names: Names) -> tuple[DataFrame, Any]:
    """These columns in the form that crosses to Python fastest, and the function that gives them back by name."""
    fields, groups = list(frame.schema), defaultdict(list)
    for place, name in zip(places, names, strict=True):
        kind = fields[place].dataType
        groups[kind.typeName() if isinstance(kind, _PACKED) else place].append((f"c{place}", name))
    frame, unpadded = _padded(frame.select(*(f"c{place}" for place in places)))
    members = [[name for _, name in group] for group in groups.values()]
    lists = [", ".join(alias for alias, _ in group) for group in groups.values()]
    columns = [f"array({one}) as a{place}" if "," in one else one for place, one in enumerate(lists)]

    def unpack(batches: Batches) -> Batches:
        for batch in _evened(unpadded(batches)):
            arrays: dict[str, pa.Array] = {}
            for group, column in zip(members, batch.columns, strict=False):
                arrays.update(zip(group, _unpacked(column, len(group)), strict=True))
            yield pa.RecordBatch.from_pydict(arrays or {"": pa.nulls(batch.num_rows)})

    # Spark needs a column, even to count.
    extra = [] if 0 < len(places) <= _MOST_IN_ONE_METHOD else [_SPLIT_CODE]
    return frame.selectExpr(*columns, *extra, *frame.columns[len(places) :]), unpack


def _unpacked(column: pa.Array, width: int) -> list[pa.Array]:
    if width == 1:
        return [column]
    cells = column.flatten()
    values = (cells.fill_null(0) if cells.null_count else cells).to_numpy().reshape(-1, width).T.copy()
    if not cells.null_count:
        return [pa.array(one) for one in values]
    nulls = cells.is_null().to_numpy(zero_copy_only=False).reshape(-1, width).T.copy()
    return [pa.array(one, mask=mask) for one, mask in zip(values, nulls, strict=True)]


def _padded(frame: DataFrame) -> tuple[DataFrame, Callable[[Batches], Batches]]:
    """Spark 3.5 limits a batch by its rows alone. So empty rows follow a long one, and the function drops them."""
    lengths = {
        field.name: F.size(F.unwrap_udt(field.name)["values"] if _is_vector(field.dataType) else field.name)
        for field in frame.schema
        if isinstance(field.dataType, types.ArrayType) or _is_vector(field.dataType)
    }
    if not lengths or not frame.sparkSession.version.startswith("3."):
        return frame, iter
    fillers = (F.greatest(sum(lengths.values(), F.lit(0)), F.lit(0)) / _ROW_CELLS).cast("int")
    padded, real = frame.withColumn("filler", F.explode(F.sequence(F.lit(0), fillers))), F.col("filler") == 0
    columns = [F.when(real, F.col(name)).alias(name) if name in lengths else name for name in frame.columns]

    def unpadded(batches: Batches) -> Batches:
        for batch in batches:
            kept, without = batch.column("real"), batch.select(range(batch.num_columns - 1))
            yield without.filter(kept) if kept.false_count else without

    return padded.select(*columns, real.alias("real")), unpadded


def _evened(batches: Batches) -> Batches:
    """The same records in the same order, in batches that are neither tiny nor larger than our own readers'."""
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in chain(batches, [None]):
        if batch is not None:
            held.append(batch)
            size += batch.get_total_buffer_size()
        if held and (batch is None or size >= _SHORT_BYTES):
            table = pa.Table.from_batches(held).combine_chunks()
            yield from table.to_batches(max(1, len(table) * 8 * BATCH_CELLS // (size + 1)))
            held, size = [], 0


def of_stream(stream: Stream, where: str | None, selection: Selection, columns: Names) -> Frame:
    """These columns of files, or of a table in memory, as a DataFrame that holds what the local engine would read."""
    names, pieces = list(columns), [] if stream.in_memory else stream.pieces
    fields = [_spark_field(stream.schema, name) for name in names]
    schema = pa.schema([(field.name, _arrow_type(field.dataType)) for field in fields])

    def cast(batch: pa.RecordBatch) -> pa.RecordBatch:
        return pa.record_batch([_cast(batch[field.name], field.type) for field in schema], schema=schema)

    def read(tasks: Batches) -> Iterator[list[pa.Array]]:
        for task in (task for batch in tasks for task in batch.column(0).to_pylist()):
            batches = map(cast, pieces[task](names)) if pieces else [pa.ipc.read_record_batch(task, schema)]
            yield from (batch.columns for batch in batches)

    if stream.in_memory:  # The batches travel as bytes, so that no type is inferred on the way.
        rows = [(cast(batch).serialize().to_pybytes(),) for batch in stream.batches(names)]
        tasks = current().createDataFrame(rows, "data binary")
    else:
        tasks = current().range(0, len(pieces), 1, max(1, min(len(pieces), 4 + stream.size // _TASK_BYTES)))
    whole = replace(selection, partition=None)  # The stream holds only the partition.
    return of_frame(mapped(tasks, read, fields), where, whole, check_unchanged=stream.check_unchanged)


def _spark_field(schema: pa.Schema, name: str) -> StructField:
    """A file that Spark wrote says which columns are ML vectors, and which times have a zone."""
    kind = schema.field(name).type
    written = json.loads((schema.metadata or {}).get(b"org.apache.spark.sql.parquet.row.metadata", "{}"))
    for field in written.get("fields", ()) if pa.types.is_struct(kind) or pa.types.is_timestamp(kind) else ():
        if field["name"] == name:
            return StructField.fromJson(field | {"metadata": {}})
    with suppress(TypeError):
        return StructField(name, from_arrow_type(_held_as(kind), prefer_timestamp_ntz=True))
    raise InputError(f'Spark cannot hold column "{name}" ({kind}). Use `engine="local"`.')


def _held_as(kind: pa.DataType) -> pa.DataType:
    """The nearest type that every Spark has a counterpart for."""
    kind = stored_type(getattr(kind, "storage_type", kind))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_held_as(field.type)) for field in kind])
    if hasattr(kind, "value_field") and not pa.types.is_map(kind):
        return pa.list_(_held_as(kind.value_type))
    if pa.types.is_decimal(kind) and kind.precision > 38:
        return pa.float64()
    if pa.types.is_unsigned_integer(kind):
        return pa.int64() if kind.bit_width < 64 else pa.decimal128(20)
    if pa.types.is_time(kind) or pa.types.is_null(kind):
        return pa.string()
    if "binary" in str(kind):
        return pa.binary()
    return {"halffloat": pa.float32(), "date64[ms]": pa.date32()}.get(str(kind), kind)


def _cast(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    cells = getattr(cells, "storage", cells)
    with suppress(pa.ArrowNotImplementedError, pa.ArrowTypeError):
        return cells.cast(kind, safe=False)
    return pa.array(cells.to_pylist(), kind)  # Older pyarrow cannot cast all nested types.


def with_columns(
    frame: Frame, reads: Names, names: Names, score: OfBatch, replacing: bool = False, as_vector: int = 0
) -> DataFrame:
    """The frame with the columns that `score` gives, or with one column of ML vectors of the length `as_vector`.

    With `replacing`, they take the place of the columns that are read and of those that have their names.
    """
    dropped = {name.lower() for name in (*reads, *names)} if replacing else set()
    kept = [place for place, field in enumerate(frame.fields) if field.name.lower() not in dropped]
    added = [StructField(name, types.DoubleType()) for name in names]
    if as_vector:
        from pyspark.ml.linalg import VectorUDT

        added = [StructField(names[0], VectorUDT(), metadata={"ml_attr": {"num_attrs": as_vector}})]
    places, fields = frame.places(reads), [*(frame.fields[place] for place in kept), *added]
    padded, unpadded = guarded(lambda: _padded(frame.by_place()))

    def scored(batches: Batches) -> Batches:
        for batch in _evened(unpadded(batches)):
            scores = score(pa.record_batch([batch.column(place) for place in places], list(reads)))
            new = [_vectors(scores)] if as_vector else [pa.array(one, mask=np.isnan(one)) for one in scores.T]
            yield [*(batch.column(place) for place in kept), *new]

    return mapped(padded, scored, fields)


def by_unit(frame: Frame, reads: Names, unit: str, names: Names, ids: OfBatch, score: Task) -> DataFrame:
    """A row for each unit of a table in long form. `score` gets some units, with all their records."""

    def named(batches: Any) -> Batches:
        return _evened(pa.record_batch(batch.columns[: len(reads)], list(reads)) for batch in batches)

    def keyed(batches: Batches) -> Any:
        return ([*batch.columns, *map(pa.array, ids(batch).view(np.int64).T)] for batch in named(batches))

    def scored(batches: Batches) -> Any:
        """The last unit of a batch is held back, as the next batch may have more of its records."""
        held: list[pa.RecordBatch] = []
        for batch in _evened(batches):
            first, second = (column.to_numpy() for column in batch.columns[-2:])
            if done := int(((first != first[-1]) | (second != second[-1])).sum()):
                yield from (units.columns for units in score(named([*held, batch[:done]])))
                held = []
            held.append(batch[done:])
        yield from (units.columns for units in score(named(held)))

    records = frame.by_place().select(*(f"c{place}" for place in frame.places(reads)))
    halves = [StructField(name, types.LongType()) for name in ("first", "second")]  # Of a unit's key.
    records = mapped(records, keyed, [*records.schema, *halves])
    records = records.repartition("first", "second").sortWithinPartitions("first", "second")
    added = [StructField(name, types.DoubleType()) for name in names]
    return mapped(records, scored, [frame.fields[frame.places([unit])[0]], *added])


def mapped(frame: DataFrame, function: Task, fields: Sequence[Any]) -> DataFrame:
    """The frame of these `fields` that `function` makes, a list of arrays at a time. Names can break mapInArrow."""
    aliases = [f"c{place}" for place in range(len(fields))]
    schema = [StructField(c, f.dataType, True, f.metadata) for c, f in zip(aliases, fields, strict=True)]

    def task(batches: Batches) -> Batches:
        return (pa.record_batch(list(arrays), aliases) for arrays in function(batches))

    for field in fields:
        if _arrow_type(field.dataType) == _NO_ARROW_TYPE:
            raise InputError(f'Spark cannot pass column "{field.name}" to Python. Cast it or drop it.')
    return guarded(lambda: map_arrow(frame, task, types.StructType(schema)).toDF(*(f.name for f in fields)))


def _vectors(scores: np.ndarray) -> pa.Array:
    """Dense ML vectors as Spark stores them."""
    count, length = scores.shape
    values = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * length, scores.ravel())
    is_dense, sizes = pa.array(np.ones(count, np.int8)), pa.nulls(count, pa.int32())
    parts = [is_dense, sizes, pa.nulls(count, pa.list_(pa.int32())), values]
    fields = [pa.field(name, parts[place].type, name != "type") for place, name in enumerate(VECTOR_FIELDS)]
    return pa.StructArray.from_arrays(parts, fields=fields, mask=pa.array(np.isnan(scores[:, 0])))


def _is_vector(kind: types.DataType) -> bool:
    return isinstance(kind, types.UserDefinedType) and getattr(kind.sqlType(), "names", 0) == VECTOR_FIELDS


def _arrow_type(kind: types.DataType) -> pa.DataType:
    zone = {"timezone": "UTC"} if "timezone" in inspect.signature(to_arrow_type).parameters else {}
    with suppress(TypeError):
        return to_arrow_type(kind, **zone)  # type: ignore[arg-type]
    return _NO_ARROW_TYPE
