"""Errors and warnings. A message gives the cause and the way out, and never a cell.

It names an option in backticks, as Python writes it: `on_invalid="skip"`. The command line and the pipeline stages
reword that for their own users.
"""

from __future__ import annotations

import difflib
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from importlib import import_module
from numbers import Integral
from typing import Any, NamedTuple

WORDING: ContextVar[Callable[[str], str]] = ContextVar("wording", default=str)
"""How warnings are reworded for the interface that is running."""


class DPPCAError(Exception):
    """Any error of this package. `exit_status` is what the command line returns for it."""

    exit_status = 2


class OptionError(DPPCAError):
    """An option is missing, out of range or at odds with another."""


class InputError(DPPCAError):
    """A table, release file or path cannot be used as it is."""


class LedgerError(DPPCAError):
    """A ledger does not allow the run."""

    exit_status = 3


class RunError(DPPCAError):
    """The run failed, or could not show that each row counted once. Nothing was released."""

    exit_status = 1


class NotReady(RunError):
    """The table has too few rows, by its noisy count. Only that count was paid for."""


class DPPCAWarning(UserWarning):
    """A result that is usable, but that the user should act on."""


class Finding(NamedTuple):
    """A release's warning: a stable code, the text, and the columns that it is limited to, if any."""

    code: str
    text: str
    columns: tuple[str, ...] = ()


def warn(text: str) -> None:
    """Issue a DPPCAWarning from the line of the user's program that called this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("dppca_spark.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(WORDING.get()(text), DPPCAWarning, stacklevel=level)


def printable(name: str) -> str:
    """A name with its control characters spelled out, so that it cannot steer a terminal."""
    return "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in name)


def shortened(name: str, most: int = 60) -> str:
    """A printable name of at most this many characters. Its end stays, as that tells `a[1]` from `a[2]`."""
    name, tail = printable(name), most // 3
    return name if len(name) <= most else f"{name[: most - tail - 1]}…{name[-tail:]}"


def quoted(names: Sequence[str], most: int = 10) -> str:
    """Users' names as a list in a sentence. More of them would bury the advice that follows."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(f'"{shortened(name)}"' for name in names[:most]) + more


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table's lines, with names to the left and figures to the right. No row may be longer than the first."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(len(row[place]) for row in rows if place < len(row)) for place in range(len(rows[0]))]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def whole_number(name: str, value: Any, least: int = 0, most: float = math.inf) -> int:
    """The argument of this name as an int, if it is one within these limits."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        limit = "up" if most == math.inf else f"to {most}"
        raise OptionError(f"`{name}` must be a whole number from {least} {limit}, not {value!r}.")
    return int(value)


def plot_extra(module: str) -> Any:
    """A module that only plots and the page need."""
    try:
        return import_module(module)
    except ImportError:
        raise DPPCAError("Plots and the report need the plot extra: pip install matplotlib jinja2") from None


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to append that offers the known name nearest to a mistyped one, or nothing."""
    folded = {other.casefold(): other for other in known}
    near = difflib.get_close_matches(name.casefold(), folded, n=1)
    return f' Did you mean "{folded[near[0]]}"?' if near else ""
