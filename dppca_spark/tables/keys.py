"""How a cell names a person or a label, however it is spelled or stored.

Splitting one person into two weakens the guarantee, and so does folding two people into one. So a person's key
follows from the cell alone, and nothing is rounded.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from dppca_spark.errors import InputError, OptionError
from dppca_spark.tables.cells import MISSING_LABEL, NUMERIC, type_name, without_cells, without_views

SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))
"""All of Unicode's white space, the last of which is U+3000."""
LONGEST_LABEL = 200
"""Bytes. Longer text is no label that a fit can find, so a cell cannot make a run or a release large."""

# No float has an exponent of four digits. A cell such as 0e4621 is a hexadecimal code, and not the number 0.
_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?\z"
_WHOLE = r"^[+-]?[0-9]{1,30}(\.0{1,8})?\z"
# A float from 10^16 up, as programs and spreadsheets write it: 1.23457E+17 has lost the ID's last digits.
_ROUNDED = r"^[+-]?[0-9]\.[0-9]{5,16}[eE]\+?(0?1[6-9]|0?[2-9][0-9]|[1-9][0-9][0-9])\z"
_UUID = r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\z"
_LANES = (np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD1B54A32D192ED03))
_BYTE_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def person_keys(column: pa.Array, name: str) -> np.ndarray:
    """128 bits for each cell of the ID column: a whole number itself, and for anything else a hash of its text.

    >>> person_keys(pa.array(["7", " 07 ", "7.0"]), "id").tolist() == person_keys(pa.array([7] * 3), "id").tolist()
    True
    """
    if column.null_count:
        raise _no_id(name)
    if types.is_dictionary(column.type):
        values, places = distinct(column, name)
        return person_keys(values, name)[places]
    column = comparable(column, name)
    if types.is_floating(column.type):
        floats = column.to_numpy()
        if np.isnan(floats).any():
            raise _no_id(name)
        require_exact(floats, name)
        if (floats == np.round(floats)).all():
            column = pa.array(floats.astype(np.int64))
    if types.is_integer(column.type):
        whole = column.to_numpy()
        return np.stack([whole.astype(np.uint64), -(whole < 0).astype(np.uint64)], axis=1)
    if "binary" in str(column.type):
        return _hashed(column)
    text = pc.utf8_trim(_as_text(column, name), SPACES)
    whole = matches(text, _WHOLE)
    if not whole.all():
        text, whole = _respelled(text, whole, name)
    if not whole.any():
        return _hashed(text)
    keys = np.empty((len(text), 2), np.uint64)
    keys[~whole] = _hashed(text.filter(pa.array(~whole)))
    # A decimal is stored as a 128-bit integer, low word first, which is what an integer column's key is.
    stored = text.filter(pa.array(whole)).cast(pa.decimal128(38)).buffers()[1]
    keys[whole] = np.frombuffer(stored, np.uint64, 2 * whole.sum()).reshape(-1, 2)
    return keys


def two_people(ids: pa.Array, name: str) -> set[tuple[int, ...]]:
    """The keys of up to two different people among these IDs. A missing ID is nobody's."""
    values = distinct(ids, name)[0]
    blank = matches(values, r"^[\s\pZ]*\z") if type_name(ids.type) == "text" else np.zeros(len(values), bool)
    values = values.filter(pc.invert(pc.or_(pc.is_null(values, nan_is_null=True), pa.array(blank))))
    found = person_keys(values, name)
    return set(map(tuple, [*found[:1].tolist(), *found[(found != found[:1]).any(axis=1)][:1].tolist()]))


def require_exact(ids: np.ndarray, name: str) -> None:
    """Refuse floats so large that, in their own type, one stands for several whole numbers."""
    if (np.abs(ids) >= 2 ** (np.finfo(ids.dtype.type).nmant + 1)).any():
        raise _rounded(name)


def _respelled(text: pa.Array, whole: np.ndarray, name: str) -> tuple[pa.Array, np.ndarray]:
    """With one spelling for each UUID and each number that is not plainly `whole`, and which are whole then."""
    if not (lower := pc.ascii_lower(text)).equals(text):
        text = pc.if_else(pc.match_substring_regex(text, _UUID), lower, text)
    odd = matches(text, rf"{_NUMBER}|^\z") & ~whole
    if not odd.any():
        return text, whole
    values, places = distinct(text.filter(pa.array(odd)), name)
    if matches(values, r"^\z").any():
        raise _no_id(name)
    if matches(values, _ROUNDED).any():
        raise _rounded(name)
    spelled = pa.array(map(_number_text, values.to_pylist()), text.type)
    text = pc.replace_with_mask(text, pa.array(odd), spelled.take(places))
    return text, matches(text, _WHOLE)


def _number_text(text: str) -> str:
    """A whole number's plain digits, and for a fraction its digits and exponent: 7.50 is 75e-1."""
    mantissa, _, exponent = text.lower().lstrip("+-").partition("e")
    whole, _, fraction = mantissa.partition(".")
    digits = (whole + fraction).rstrip("0")
    power = int(exponent or 0) + len(whole) - len(digits)
    sign = "-" if text.startswith("-") else ""
    return sign + digits.lstrip("0") + ("0" * power if power >= 0 else f"e{power}") if digits else "0"


def _hashed(cells: pa.Array) -> np.ndarray:
    """Two sums over each cell's 8-byte words, each word mixed with its place. The time is linear in the bytes."""
    _, offsets, data = (cells := cells.cast(pa.large_binary())).buffers()
    ends = np.frombuffer(offsets or bytes(8), np.int64)[cells.offset : cells.offset + len(cells) + 1]
    padded = np.concatenate([np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]], np.zeros(8, np.uint8)])
    word_at = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    sizes = np.diff(ends)
    counts = np.maximum(1, (sizes + 7) // 8)
    firsts = np.cumsum(counts) - counts
    skipped = 8 * (np.arange(counts.sum()) - np.repeat(firsts, counts))
    left = np.repeat(sizes, counts) - skipped
    words = word_at[np.repeat(ends[:-1] - ends[0], counts) + skipped] & _BYTE_MASKS[np.minimum(left, 8)]
    lanes = [_mixed(words ^ _mixed(left.astype(np.uint64) + lane)) for lane in _LANES]
    return np.stack([np.add.reduceat(lane, firsts) for lane in lanes], axis=1)


def _mixed(words: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer, in place."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    return words


def _no_id(name: str) -> InputError:
    return InputError(f'Column "{name}" holds a null or blank ID. Give every row an ID, or filter it out.')


def _rounded(name: str) -> InputError:
    return InputError(
        f'Column "{name}" holds an ID that is a float too large to be exact, so several people may share it. '
        "Keep the IDs as whole numbers or text, all the way from their source."
    )


class Labels:
    """The labels of one column. They are converted once, as a list of items may be long.

    A label that the fit `found` matches exactly the cells that were counted for it: those with that canonical text.
    """

    def __init__(self, name: str, labels: Sequence[str], found: bool = False) -> None:
        self._name, self._found, self._written = name, found, pa.array(labels, pa.large_string())
        self._converted: dict[pa.DataType, pa.Array] = {}

    def places(self, column: pa.Array) -> np.ndarray:
        """Each cell's place among the labels, or -1. One spelled exactly as the cell goes before a looser match."""
        cells, places = distinct(column, self._name)
        cells = pc.if_else(pc.is_nan(cells), None, cells) if types.is_floating(cells.type) else cells
        if types.is_null(cells.type) or 0 < len(cells) == cells.null_count:
            cells = pa.nulls(len(cells), pa.string())  # pandas stores a column without any label as floats.
        if self._found:
            matched = pc.index_in(canonical(cells, self._name), self._written)
        elif type_name(cells.type) == "text":
            cells = _as_text(cells, self._name)
            matched = pc.index_in(cells, self._written)
            if matched.null_count:
                matched = pc.coalesce(matched, pc.index_in(_loose(cells), self._typed(cells.type)))
        else:
            matched = pc.index_in(cells, self._typed(cells.type))
        return matched.fill_null(-1).to_numpy()[places]

    def _typed(self, kind: pa.DataType) -> pa.Array:
        if kind not in self._converted:
            exact = pc.if_else(pc.equal(self._written, MISSING_LABEL), None, self._written)
            loosely = type_name(kind) in (*NUMERIC, "text")
            try:
                self._converted[kind] = (_loose(exact) if loosely else exact).cast(kind)
            except pa.ArrowException:
                raise OptionError(
                    f'The labels of "{self._name}" must be values of its type, {kind}.'
                ) from None
        return self._converted[kind]


def canonical(cells: pa.Array, name: str) -> pa.Array:
    """The text under which each cell counts as a label, or null for none.

    Spellings of one label add up under it, and what is published does not show whose spelling came first.

    >>> canonical(pa.array([" north ", "TRUE", "7.0", "", "007"]), "label").to_pylist()
    ['north', 'true', '7', None, '007']
    """
    if types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, pc.add(cells, pa.scalar(0, cells.type)))  # -0 + 0 is 0.
    text = _tidied(_as_text(cells, name))
    if types.is_timestamp(cells.type):
        text = pc.replace_substring_regex(text, r"( 00:00:00)?(\.0+)?\z", "", max_replacements=1)
    none = pc.or_(pc.greater(pc.binary_length(text), LONGEST_LABEL), pc.equal(text, MISSING_LABEL))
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


def distinct(column: pa.Array, name: str) -> tuple[pa.Array, np.ndarray]:
    """The values that occur, null among them, and each cell's place among those. An unused category is not one."""
    if types.is_dictionary(column.type):
        used, places = distinct(column.indices, name)
        return comparable(column.dictionary, name).take(used), places
    encoded = pc.dictionary_encode(comparable(column, name), null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


def comparable(column: pa.Array, name: str) -> pa.Array:
    """IDs or labels in a type that Arrow can compare."""
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    if types.is_nested(column.type) or types.is_float16(column.type) or types.is_interval(column.type):
        raise InputError(f'Column "{name}" cannot hold IDs or labels. Cast it to text or whole numbers.')
    if types.is_decimal(column.type) and column.type.bit_width < 128:
        return column.cast(pa.decimal128(column.type.precision, column.type.scale))
    return without_views(column)


def _as_text(cells: pa.Array, name: str) -> pa.Array:
    with without_cells(f'Column "{name}" holds text that is not UTF-8. Clean it, or cast IDs to binary.'):
        in_utc = cells.cast(pa.timestamp(cells.type.unit)) if types.is_timestamp(cells.type) else cells
        text = in_utc.cast(pa.large_string())
        text.validate(full=True)
    return text


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)
