"""The keys of a ledger's partitions, and the rows of each. A value has one key however it is spelled or stored.

A day or a month stands for all the moments in it. A ledger asks `overlap` whether two keys can share a row.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dppca_spark.errors import InputError, OptionError, suggestion
from dppca_spark.tables.cells import Batches, Piece, Stream, stored_type, type_name
from dppca_spark.tables.keys import distinct
from dppca_spark.tables.layout import Selection

NUMBER = r"([-+]?)([0-9]+)(?:\.([0-9]*))?"
MOMENT = (
    r"([1-9][0-9]{3}-[0-9]{1,2}-[0-9]{1,2})"
    r"(?:[ Tt]([0-9]{1,2}:[0-9]{2})(?:(:[0-5][0-9])(?:(\.[0-9]{1,6})[0-9]*|\.)?)?"
    r"(?: ?(?:[Zz]|UTC|GMT|([-+](?:0[0-9]|1[0-7])(?:[0-5][0-9]|(?::[0-5][0-9]){0,2}))(?:\[[-+/_A-Za-z0-9]+\])?))?)?"
)
"""The date, the hour and minute, the second, its fraction to the microsecond, and the offset from UTC."""
TIME_SHAPED = (
    r"([0-9]{4})-([0-9]{1,2})-([0-9]{1,2})"
    r"(?:[ T]([0-9]{2}:[0-9]{2})(?::([0-9]{2})(?:\.([0-9]*))?)?(?:Z|\+00:00)?)?"
)
"""Text that is tidied like a time even where it is no moment, such as "0000-00-00". Stored keys rely on that."""
_MONTH = r"([1-9][0-9]{3})-(0?[1-9]|1[0-2])"
_FIRST_YEAR = 1000  # Of `MOMENT`. An offset may not lead out of it, or a key would be no moment itself.
_TICK = timedelta(microseconds=1)


def key_of(value: Any) -> str:
    """One spelling for a value. The key of a key is itself.

    >>> key_of("007"), key_of(7.0), key_of("2026-2-1T00:00"), key_of("2026-02-01 00:00:00+01:00")
    ('7', '7', '2026-02-01', '2026-01-31 23:00:00')
    """
    if isinstance(value, float | np.floating | Decimal):
        value = format(Decimal(str(value)), "f")
    text = str(value).strip(" ")
    if number := re.fullmatch(NUMBER, text):
        size = f"{number[2].lstrip('0') or 0}.{number[3] or ''}".rstrip("0").rstrip(".")
        return f"-{size}" if number[1] == "-" and size != "0" else size
    if moment := _moment(text):
        return moment.isoformat(" ", "microseconds").rstrip("0").rstrip(".").removesuffix(" 00:00:00")
    if parts := re.fullmatch(TIME_SHAPED, text):
        year, month, day, clock, second, fraction = parts.groups()
        decimals = f".{fraction or ''}".rstrip("0").rstrip(".")
        written = f"{year}-{month:0>2}-{day:0>2} {clock or '00:00'}:{second or '00'}{decimals}"
        return written.removesuffix(" 00:00:00")
    return text.lower() if text.isascii() and text.lower() in ("true", "false") else text


def span(key: str) -> tuple[datetime, datetime] | None:
    """The moments in UTC that a key stands for, from the first up to the second: a month, a day or one moment."""
    if month := re.fullmatch(_MONTH, key):
        start = datetime(int(month[1]), int(month[2]), 1)
        return start, datetime.max if key == "9999-12" else (start + timedelta(31)).replace(day=1)
    moment = _moment(key)
    length = _TICK if " " in key else timedelta(days=1)
    return None if moment is None else (moment, moment + min(length, datetime.max - moment))


def overlap(key: str, other: str) -> bool:
    """Whether two keys can share a row.

    >>> overlap("2026-02", "2026-02-02"), overlap("2026-02-02", "2026-02-02 10:30"), overlap("2026-02", "2026-03-01")
    (True, True, False)
    """
    key, other = key_of(key), key_of(other)
    one, two = span(key), span(other)
    return one[0] < two[1] and two[0] < one[1] if one and two else key == other


def holds(key: str, value: Any) -> bool:
    """Whether the partition holds a cell. A cell that names a day is in that day and its month, and in no hour."""
    own = key_of(value)
    outer, inner = span(key), span(own)
    return outer[0] <= inner[0] and inner[1] <= outer[1] if outer and inner else key == own


def selected(cells: pa.Array, key: str, column: str) -> np.ndarray:
    """Which cells are in the partition. A null is in none. A key that the column's type cannot hold is refused."""
    key, kind = key_of(key), stored_type(cells.type)
    values, places = distinct(cells, column)
    if kind in (pa.string(), pa.null()):
        texts = values.cast(pa.large_string()).cast(pa.large_binary()).to_pylist()  # None may fail to decode.
        inside = [text is not None and holds(key, text.decode(errors="replace")) for text in texts]
        return np.array(inside, bool)[places]
    with suppress(pa.ArrowException):
        times = span(key)
        if times and (pa.types.is_timestamp(kind) or (pa.types.is_date(kind) and " " not in key)):
            # As whole numbers of the column's own unit, so that no time is rounded into another partition.
            ticks = values.to_numpy(zero_copy_only=False)
            ticks = ticks.astype("M8[us]") if ticks.dtype == "M8[ns]" else ticks
            return ((ticks >= np.datetime64(times[0])) & (ticks < np.datetime64(times[1])))[places]
        value = pa.array([key]).cast(values.type)[0]
        if type_name(kind) not in ("date", "timestamp") and key_of(value.as_py()) == key:
            return pc.equal(values, value).fill_null(False).to_numpy(zero_copy_only=False)[places]
    raise OptionError(f'`partition="{key}"` is not a value that column "{column}", of type {kind}, can hold.')


def require_column(column: str, names: Sequence[str]) -> None:
    if list(names).count(column) != 1:
        raise InputError(
            f'The ledger is partitioned by "{column}", and the table needs one column of that name.'
            f"{suggestion(column, set(names) - {column})} For key=value folders, name the folder above them."
        )


def in_partition(table: Stream, selection: Selection) -> Stream:
    """The rows of the selection's partition, if it names one."""
    column, key = selection.partition_by, selection.partition
    if column is None or key is None:
        return table
    require_column(column, table.schema.names)
    selected(pa.nulls(0, table.schema.field(column).type), key, column)
    return table.mapped(partial(_filtered, column, key), count=None)


def _filtered(column: str, key: str, piece: Piece, names: Sequence[str]) -> Batches:
    for batch in piece(list(dict.fromkeys([*names, column]))):
        kept = selected(batch.column(column), key, column)
        if kept.any():
            yield batch.filter(pa.array(kept)).select(list(names) or [column])


def _moment(text: str) -> datetime | None:
    """The moment in UTC, if the text is one. A date is its midnight, and a time without an offset is in UTC."""
    parts = re.fullmatch(MOMENT, text)
    if parts is None:
        return None
    day, clock, second, fraction, offset = parts.groups()
    written = f"{day} {clock or '0:00'}{second or ':00'}{fraction or '.0'}"
    zone = (offset or "+00").replace(":", "").ljust(5, "0")
    with suppress(ValueError, OverflowError):
        moment = datetime.strptime(written + zone, "%Y-%m-%d %H:%M:%S.%f%z").astimezone(UTC)
        return moment.replace(tzinfo=None) if moment.year >= _FIRST_YEAR else None
    return None
