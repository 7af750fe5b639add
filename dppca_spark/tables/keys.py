"""How a cell names a person, a label or a ledger's partition, however it is spelled or stored.

Splitting one person or partition into two weakens the guarantee, and so does folding two people into one. So a key
follows from its cell alone, and nothing is rounded. A day or a month stands for all the moments in it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from dppca_spark.errors import InputError, OptionError, suggestion
from dppca_spark.tables import cells
from dppca_spark.tables.cells import distinct, matches, stored_type, type_name

SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))
"""All of Unicode's white space, the last of which is U+3000."""
LONGEST_LABEL = 200
"""Bytes. Longer text is no label that a fit can find, so a cell cannot make a run or a release large."""

# No float has an exponent of four digits. A cell such as 0e4621 is a hexadecimal code, and not the number 0.
_DECIMAL = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?\z"
_WHOLE = r"^[+-]?[0-9]{1,30}(\.0{1,8})?\z"
# A float from 10^16 up, as programs and spreadsheets write it: 1.23457E+17 has lost the ID's last digits.
_ROUNDED = r"^[+-]?[0-9]\.[0-9]{5,16}[eE]\+?(0?1[6-9]|0?[2-9][0-9]|[1-9][0-9][0-9])\z"
_UUID = r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\z"
_NO_ID = 'Column "{}" holds a null or blank ID. Give every row an ID, or filter it out.'
_ROUNDED_ID = 'Column "{}" holds a float too large to be an exact ID. Export IDs as whole numbers or text.'
_LANES = (np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD1B54A32D192ED03))

# The keys of partitions. Ledgers store them, so these spellings must never change.
NUMBER = r"([-+]?)([0-9]+)(?:\.([0-9]*))?"
MOMENT = (
    r"([1-9][0-9]{3}-[0-9]{1,2}-[0-9]{1,2})"
    r"(?:[ Tt]([0-9]{1,2}:[0-9]{2})(?:(:[0-5][0-9])(?:(\.[0-9]{1,6})[0-9]*|\.)?)?"
    r"(?: ?(?:[Zz]|UTC|GMT|([-+](?:0[0-9]|1[0-7])(?:[0-5][0-9]|(?::[0-5][0-9]){0,2}))(?:\[[-+/_A-Za-z0-9]+\])?))?)?"
)
"""The date, the hour and minute, the second, its fraction to the microsecond, and the offset from UTC."""
_CLOCK = r"[ T]([0-9]{2}:[0-9]{2})(?::([0-9]{2})(?:\.([0-9]*))?)?(?:Z|\+00:00)?"
TIME_SHAPED = r"([0-9]{4})-([0-9]{1,2})-([0-9]{1,2})" + f"(?:{_CLOCK})?"
"""Text that is tidied like a time even where it is no moment, such as "0000-00-00". Stored keys rely on that."""
_MONTH = r"([1-9][0-9]{3})-(0?[1-9]|1[0-2])"
_FIRST_YEAR = 1000  # Of `MOMENT`. An offset may not lead out of it, or a key would be no moment itself.
_TICK = timedelta(microseconds=1)


def person_keys(column: pa.Array, name: str) -> np.ndarray:
    """128 bits for each cell of the ID column: a whole number itself, and for anything else a hash of its text.

    >>> person_keys(pa.array(["7", " 07 ", "7.0"]), "id").tolist() == person_keys(pa.array([7] * 3), "id").tolist()
    True
    """
    require_comparable(column.type, name)
    if types.is_dictionary(column.type):
        values, places = distinct(column)
        return person_keys(values, name)[places]
    column = cells.plain(getattr(column, "storage", column))
    if pc.any(pc.is_null(column, nan_is_null=True)).as_py():
        raise InputError(_NO_ID.format(name))
    if types.is_floating(column.type):
        floats = column.to_numpy()
        if (np.abs(floats) >= 2 ** (np.finfo(floats.dtype).nmant + 1)).any():
            raise InputError(_ROUNDED_ID.format(name))
        if (floats == np.round(floats)).all():
            column = pa.array(floats.astype(np.int64))
    if types.is_integer(column.type):
        whole = column.to_numpy()
        return np.stack([whole.astype(np.uint64), -(whole < 0).astype(np.uint64)], axis=1)
    if "binary" in str(column.type):
        return _hashed(column)
    text = pc.utf8_trim(_as_text(column, name), SPACES)
    if not (whole := matches(text, _WHOLE)).all():
        text, whole = _respelled(text, whole, name)
    keys = np.empty((len(text), 2), np.uint64)
    keys[~whole] = _hashed(text.filter(pa.array(~whole)))
    # A decimal is stored as a 128-bit integer, low word first, which is what an integer column's key is.
    stored = text.filter(pa.array(whole)).cast(pa.decimal128(38)).buffers()[1]
    keys[whole] = np.frombuffer(stored or b"", np.uint64, 2 * whole.sum()).reshape(-1, 2)
    return keys


def some_people(ids: pa.Array, name: str, most: int) -> list[tuple[int, ...]]:
    """The keys of up to `most` different people among these IDs. A missing ID is nobody's."""
    require_comparable(ids.type, name)
    values = distinct(ids)[0]
    values = values.filter(pc.invert(pc.is_null(values, nan_is_null=True)))
    if type_name(ids.type) == "text":
        values = values.filter(pc.match_substring_regex(values, r"[^\s\pZ]"))
    return [key.tolist() for key in np.unique(person_keys(values, name).view("u8,u8"))[:most]]


def _respelled(text: pa.Array, whole: np.ndarray, name: str) -> tuple[pa.Array, np.ndarray]:
    """With one spelling for each UUID and each number that is not plainly `whole`, and which are whole then."""
    if not (lower := pc.ascii_lower(text)).equals(text):
        text = pc.if_else(pc.match_substring_regex(text, _UUID), lower, text)
    if not (odd := matches(text, rf"{_DECIMAL}|^\z") & ~whole).any():
        return text, whole
    values, places = distinct(text.filter(pa.array(odd)))
    if matches(values, r"^\z").any():
        raise InputError(_NO_ID.format(name))
    if matches(values, _ROUNDED).any():
        raise InputError(_ROUNDED_ID.format(name))
    spelled = pa.array(map(_number_text, values.to_pylist()), text.type)
    text = pc.replace_with_mask(text, pa.array(odd), spelled.take(places))
    return text, matches(text, _WHOLE)


def _number_text(text: str) -> str:
    """A number's exact digits, without an exponent, a plus sign or needless zeros."""
    whole, _, fraction = format(Decimal(text), "f").partition(".")
    digits = f"{whole}.{fraction}".rstrip("0").rstrip(".")
    return "0" if digits == "-0" else digits


def _hashed(text: pa.Array) -> np.ndarray:
    """Two sums over each cell's 8-byte words, each word mixed with its place. The time is linear in the bytes."""
    text = text.cast(pa.large_binary())
    # Each cell is filled up to whole words, in a way that shows where it ended.
    fillings = pa.array([b"\x80" + bytes(7 - used) for used in range(8)], text.type)
    filling = fillings.take(pc.binary_length(text).to_numpy() % 8)
    _, offsets, data = pc.binary_join_element_wise(text, filling, pa.scalar(b"", text.type)).buffers()
    ends = np.frombuffer(offsets or bytes(8), np.int64, len(text) + 1) // 8
    words = np.frombuffer(data or b"", np.uint64, ends[-1])
    places = (np.repeat(ends[1:], np.diff(ends)) - np.arange(len(words))).astype(np.uint64)
    lanes = [_mixed(words ^ _mixed(places + lane)) for lane in _LANES]
    return np.stack([np.add.reduceat(lane, ends[:-1]) for lane in lanes], axis=1)


def _mixed(words: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer, in place."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    return words


class Labels:
    """The labels of one column. They are converted once, as a list of items may be long.

    A label that the fit `found` matches exactly the cells that were counted for it: those with that canonical text.
    """

    def __init__(self, name: str, labels: Sequence[str], found: bool = False) -> None:
        self._name, self._found, self._written = name, found, pa.array(labels, pa.large_string())
        self._converted: dict[pa.DataType, pa.Array] = {}

    def places(self, column: pa.Array) -> np.ndarray:
        """Each cell's place among the labels, or -1. One spelled exactly as the cell goes before a looser match."""
        require_comparable(column.type, self._name)
        values, places = distinct(column)
        values = pc.if_else(pc.is_nan(values), None, values) if types.is_floating(values.type) else values
        if types.is_null(values.type) or 0 < len(values) == values.null_count:
            values = pa.nulls(len(values), pa.string())  # pandas stores a column without any label as floats.
        if self._found:
            matched = pc.index_in(canonical(values, self._name), self._written)
        elif type_name(values.type) == "text":
            values = _as_text(values, self._name)
            loosely = pc.index_in(_loose(values), self._typed(values.type))
            matched = pc.coalesce(pc.index_in(values, self._written), loosely)
        else:
            matched = pc.index_in(values, self._typed(values.type))
        return matched.fill_null(-1).to_numpy()[places]

    def _typed(self, kind: pa.DataType) -> pa.Array:
        if kind not in self._converted:
            labels = pc.if_else(pc.equal(self._written, cells.MISSING_LABEL), None, self._written)
            labels = _loose(labels) if type_name(kind) in (*cells.NUMERIC, "text") else labels
            with suppress(pa.ArrowException):
                self._converted[kind] = labels.cast(kind)
        if kind not in self._converted:
            raise OptionError(f'The labels of "{self._name}" must be values of its type, {kind}.')
        return self._converted[kind]


def found_labels(column: pa.Array, name: str, codes: Sequence[float]) -> pa.Array:
    """Each cell's canonical text, as a dictionary. One of the `codes` for a missing value is no label."""
    values, places = distinct(column)
    text, missing = canonical(values, name), canonical(pa.array(codes, pa.float64()), name)
    return pc.if_else(pc.is_in(text, missing), None, text).cast(pa.string()).dictionary_encode().take(places)


def canonical(values: pa.Array, name: str) -> pa.Array:
    """The text under which each cell counts as a label, or null for none.

    Spellings of one label add up under it, and what is published does not show whose spelling came first.

    >>> canonical(pa.array([" north ", "TRUE", "7.0", "", "007"]), "label").to_pylist()
    ['north', 'true', '7', None, '007']
    """
    if types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, pc.add(values, pa.scalar(0, values.type)))  # -0 + 0 = 0
    text = _as_text(values, name)
    if type_name(values.type) == "float":  # One cell can make a column float, or give decimals their scale.
        odd = pa.array(matches(text, r"e\+1[0-5]\z|E|\.\d*0\z"))
        spelled = pa.array(map(_number_text, text.filter(odd).to_pylist()), text.type)
        text = pc.replace_with_mask(text, odd, spelled)
    text = _tidied(text)
    if types.is_timestamp(values.type):
        text = pc.replace_substring_regex(text, r"( 00:00:00)?(\.0+)?\z", "", max_replacements=1)
    none = pc.or_(pc.greater(pc.binary_length(text), LONGEST_LABEL), pc.equal(text, cells.MISSING_LABEL))
    return pc.if_else(none, None, text)


def _tidied(text: pa.Array) -> pa.Array:
    """Without padding, with true and false in lower case, and with 1.0 as 1, as pandas writes it beside nulls."""
    text = pc.utf8_trim(text, SPACES)
    odd = matches(text, r"^((?i:true|false)|-?\d+\.0+)\z")
    respelled = pc.replace_substring_regex(pc.utf8_lower(text.filter(pa.array(odd))), r"\.0+\z", "")
    return pc.if_else(pc.equal(text, ""), None, pc.replace_with_mask(text, pa.array(odd), respelled))


def _loose(text: pa.Array) -> pa.Array:
    """For labels that the user lists: true and false also match 1 and 0."""
    text = _tidied(text)
    for word, digit in (("true", "1"), ("false", "0")):
        text = pc.if_else(pc.equal(text, word), pa.scalar(digit, text.type), text)
    return text


def require_comparable(kind: pa.DataType, name: str) -> None:
    kind = stored_type(getattr(kind, "storage_type", kind))
    if types.is_nested(kind) or types.is_float16(kind) or types.is_interval(kind):
        raise InputError(f'Column "{name}" cannot hold IDs or labels. Cast it to text or whole numbers.')


def _as_text(values: pa.Array, name: str) -> pa.Array:
    with cells.without_cells(f'Column "{name}" holds text that is not UTF-8. Clean it first.'):
        in_utc = values.cast(pa.timestamp(values.type.unit)) if types.is_timestamp(values.type) else values
        text = in_utc.cast(pa.large_string())
        text.validate(full=True)
    return text


def key_of(value: Any) -> str:
    """One spelling for a value. The key of a key is itself.

    >>> key_of("007"), key_of(7.0), key_of("2026-2-1T00:00"), key_of("2026-02-01 00:00:00+01:00")
    ('7', '7', '2026-02-01', '2026-01-31 23:00:00')
    """
    if isinstance(value, float | np.floating | Decimal):
        value = format(Decimal(str(value)), "f")
    text = str(value).strip(" ")
    if re.fullmatch(NUMBER, text):
        return _number_text(text)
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


def selected(column: pa.Array, key: str, name: str) -> np.ndarray:
    """Which cells are in the partition. A null is in none. A key that the column's type cannot hold is refused."""
    require_comparable(column.type, name)
    key, kind = key_of(key), stored_type(column.type)
    values, places = distinct(column)
    if kind in (pa.string(), pa.null()):
        texts = values.cast(pa.large_string()).cast(pa.large_binary()).to_pylist()  # None may fail to decode.
        inside = [text is not None and holds(key, text.decode(errors="replace")) for text in texts]
        return np.array(inside, bool)[places]
    times = span(key)
    if times and (types.is_timestamp(kind) or (types.is_date(kind) and " " not in key)):
        # As whole numbers of the column's own unit, so that no time is rounded into another partition.
        ticks = values.to_numpy(zero_copy_only=False)
        ticks = ticks.astype("M8[us]") if ticks.dtype == "M8[ns]" else ticks
        return ((ticks >= np.datetime64(times[0])) & (ticks < np.datetime64(times[1])))[places]
    with suppress(pa.ArrowException):
        value = pa.array([key]).cast(values.type)[0]
        if type_name(kind) not in ("date", "timestamp") and key_of(value.as_py()) == key:
            return pc.equal(values, value).fill_null(False).to_numpy(zero_copy_only=False)[places]
    raise OptionError(f'`partition="{key}"` is not a value that column "{name}", of type {kind}, can hold.')


def require_partition(schema: pa.Schema, column: str, key: str) -> None:
    """Refuse a table without this column, or whose column's type cannot hold the key."""
    if schema.names.count(column) != 1:
        hint = suggestion(column, {*schema.names} - {column}) or " For key=value folders, name their parent."
        raise InputError(f'The table needs one column "{column}", by which the ledger is partitioned.{hint}')
    selected(pa.nulls(0, schema.field(column).type), key, column)


def in_partition(table: cells.Stream, column: str | None, key: str | None) -> cells.Stream:
    """The rows that have this key in this column, if both are given."""
    if column is None or key is None:
        return table
    require_partition(table.schema, column, key)

    def filtered(piece: cells.Piece, names: Sequence[str]) -> cells.Batches:
        for batch in piece(list(dict.fromkeys([*names, column]))):
            if (kept := selected(batch[column], key, column)).any():
                yield batch.filter(pa.array(kept)).select(list(names) or [column])

    return table.mapped(filtered, count=None)


def _moment(text: str) -> datetime | None:
    """The moment in UTC, if the text is one. A date is its midnight, and a time without an offset is in UTC."""
    if (parts := re.fullmatch(MOMENT, text)) is None:
        return None
    day, clock, second, fraction, offset = parts.groups()
    written = f"{day} {clock or '0:00'}{second or ':00'}{fraction or '.0'}"
    zone = (offset or "+00").replace(":", "").ljust(5, "0")
    with suppress(ValueError, OverflowError):
        moment = datetime.strptime(written + zone, "%Y-%m-%d %H:%M:%S.%f%z").astimezone(UTC)
        return moment.replace(tzinfo=None) if moment.year >= _FIRST_YEAR else None
    return None
