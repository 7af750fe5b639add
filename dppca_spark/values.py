"""An option's value in its one normal form, whether it came from Python, a flag, a job file or a stage.

Each reader returns that form, or raises TypeError or ValueError.
"""

from __future__ import annotations

import datetime
import math
import os
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from dppca_spark import files
from dppca_spark.core.signs import SIGNS, CustomSign
from dppca_spark.errors import DPPCAError, OptionError

MAX_WIDTH = 4096  # A release grows as the square of its columns.
MAX_ITEMS = 2**20  # The widest table whose columns can be chosen among.
MOST = 10**18  # Whole numbers fit in 64 bits.
STEPS = ("scale", "directions", "center", "scree", "histogram")  # The keys of `shares`.
DELIMITERS = {"tab": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
DELIMITERS |= {"\\t": "\t", "\\x01": "\x01", "\\x1f": "\x1f"}

Kind = str | tuple[str, ...]  # A key of KINDS, or the choices.


def read(kind: Kind, value: Any, limits: tuple[float, float] | None = None) -> Any:
    """The value in its normal form. A ValueError says what was expected, and never shows a table's content."""
    expected = f"one of {', '.join(kind)}" if isinstance(kind, tuple) else KINDS[kind][0]
    try:
        result = _choice(kind, value) if isinstance(kind, tuple) else KINDS[kind][1](value)
        return _holds(result, not limits or limits[0] <= result <= limits[1])
    except DPPCAError as error:
        raise ValueError(f"cannot be used: {error}") from None
    except (TypeError, ValueError, LookupError, OverflowError, AttributeError):
        small = isinstance(value, str | float) or (isinstance(value, int) and abs(value) <= MOST)
        shown = reprlib.repr(value) if small else f"this {type(value).__name__}"
        within = f" from {limits[0]:g} to {limits[1]:g}" if limits else ""
        raise ValueError(f"must be {expected}{within}, not {shown}.") from None


def _holds(value: Any, condition: Any) -> Any:
    if not condition:
        raise ValueError
    return value


def _typed(value: Any, kind: Any) -> Any:
    return _holds(value, isinstance(value, kind) and not isinstance(value, bool) and value != "")


def _choice(choices: tuple[str, ...], value: Any) -> Any:
    custom = choices == SIGNS and isinstance(value, CustomSign)
    return _holds(value, custom or _typed(value, str) in choices)


def _text(value: Any) -> str:
    return _holds(value, _typed(value, str).strip())


def _path(value: Any) -> str:
    return _typed(os.fspath(value), str)


def _number(value: Any) -> float:
    return _holds(float(_typed(value, Real)), math.isfinite(value))


def _k(value: Any) -> float:
    return _holds(float(value) if value < 1 else int(_typed(value, Integral)), 0 < value <= MAX_WIDTH)


def column_name(value: Any) -> str:
    """pandas names a column under two header rows by a tuple, and pads one of a single level with ""."""
    padded = isinstance(value, tuple) and not any(value[1:])
    return str(_holds(value[0] if padded else value, isinstance(value, Hashable) and value is not None))


def _label(value: Any) -> str:
    """A missing label, however it is spelled, marks the missing cells."""
    missing = value is None or (not isinstance(value, str) and str(value) in ("nan", "NaT"))
    return "<NA>" if missing else str(value)


def _each(reader: Callable[[Any], Any], value: Any) -> tuple[Any, ...]:
    """A list, of which one value may stand alone. A set is refused, since the order matters."""
    _holds(value, not isinstance(value, Mapping | set | frozenset))
    return tuple(map(reader, [value] if isinstance(value, str | Real) else value))


def _distinct(reader: Callable[[Any], str], value: Any) -> tuple[str, ...]:
    listed = _each(reader, value)
    for item, count in Counter(listed).items():
        if count > 1:
            raise OptionError(f'"{item}" is there twice.')
    return listed


def _by_name(reader: Callable[[Any], Any], value: Any) -> dict[str, Any]:
    named = {column_name(name): reader(one) for name, one in value.items()}
    return _holds(named, len(named) == len(value))


def _scale(value: Any) -> Any:
    """By name from a mapping or a Series, unless the Series has pandas' default index."""
    named = isinstance(value, Mapping) or (hasattr(value, "keys") and [*value.keys()] != [*range(len(value))])
    return (_by_name if named else _each)(lambda one: _holds(_number(one), one > 0), value)


def _categories(value: Any) -> dict[str, Any]:
    """None asks for the labels to be found. TOML has no None, so a job file writes `region = true`."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(_distinct(column_name, value))
    named = _by_name(lambda one: None if one is None or one is True else _distinct(_label, one), value)
    return _holds(named, () not in named.values())


def _codes(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _by_name(lambda codes: _each(_number, codes), value)
    return _each(_number, value)


def _shares(value: Any) -> dict[str, float]:
    shares = _by_name(lambda weight: _holds(_number(weight), 1e-6 <= weight <= 1e6), dict(value))
    return _holds(shares, shares.keys() <= set(STEPS))


def _items(value: Any) -> tuple[str, ...]:
    if isinstance(value, str | os.PathLike):
        text = files.read_bytes(value, 256 * MAX_ITEMS).decode("utf-8-sig")
        value = [line for line in re.split("[\r\n]", text) if line.strip()]
    listed = _distinct(_label, value)
    return _holds(listed, 0 < len(listed) <= MAX_ITEMS)


def _delimiter(value: str) -> str:
    mark = DELIMITERS.get(value.lower(), value)
    usable = len(mark) == 1 and mark.isascii() and not mark.isalnum() and mark not in '"\r\n\0'
    return _holds(mark, usable or mark == "whitespace")


def _header(value: Any) -> tuple[str, ...]:
    given = value.split(",") if isinstance(value, str) else value
    names = _distinct(lambda name: unicodedata.normalize("NFC", _text(name).strip()), given)
    return _holds(names, names)


def _setting(value: Any) -> str:
    """A job file may give `header = true` or `fetchsize = 1000`, and Spark takes text."""
    _holds(value, isinstance(value, str | Real))
    return str(value).lower() if isinstance(value, bool) else str(value)


# For each kind of value: what an error says was expected, and the reader.
KINDS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "integer": ("a whole number", lambda value: int(_typed(value, Integral))),
    "k": (f"a whole number from 1 to {MAX_WIDTH:,}, or a share between 0 and 1", _k),
    "number": ("a finite number", _number),
    "flag": ("true or false", lambda value: _holds(bool(value), isinstance(value, bool | np.bool_))),
    "text": ("some text", _text),
    "column": ("a column's name", column_name),
    "value": (
        "text, a number or a date",
        lambda value: _text(str(_typed(value, str | Real | datetime.date))),
    ),
    "path": ("a path or URI", _path),
    "release": ("a release or its path", lambda value: value if hasattr(value, "with_k") else _path(value)),
    "names": ("a list of column names", lambda value: _distinct(column_name, value)),
    "labels": ("a list of labels", lambda value: _distinct(_label, value)),
    "items": (f"a list of 1 to {MAX_ITEMS:,} items, or the path of a UTF-8 file with one a line", _items),
    "categories": ("a list of columns, or one or more labels for each column by name", _categories),
    "codes": ("finite numbers, in a list or in lists by column", _codes),
    "scale": ("numbers above 0, in a list or by name", _scale),
    "shares": (f"weights from 1e-6 to 1e6 for some of {', '.join(STEPS)}", _shares),
    "format": ("a Spark source's name", lambda value: value if "." in _text(value) else value.lower()),
    "settings": ("a value for each key", lambda value: _by_name(_setting, value)),
    "delimiter": ("one punctuation character, tab, space or whitespace", _delimiter),
    # Encoding a letter refuses the codecs that are not for text, such as base64.
    "encoding": ("an encoding such as utf-8 or cp1252", lambda name: _holds(name, "a".encode(name))),
    "header": ("a name for each column, as in age,income", _header),
}
