"""Numbers as people write them, and the pass over a table of text that decides which columns hold numbers.

The release shows which columns were used, and a column's reading applies to all rows. So neither may hang on one
row or person: between any two readings lies a band of counts, wider than one person, in which the table is refused.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dppca_spark.errors import InputError
from dppca_spark.tables import keys
from dppca_spark.tables.cells import Batches, Piece, Stream, distinct, matches
from dppca_spark.tables.layout import MAX_WIDTH, Selection, mentions

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N", "?", "-", ".")
UNDECODED = "\ufffd"
"""What stands for a byte that is not UTF-8."""
NAME_ENCODING = 'Name the encoding, such as `encoding="cp1252"` for Excel on a western Windows.'
STRAY = 10
"""Up to one cell in this many is "nearly none"."""

_PLAIN = r"(\d+(MARK\d*)?|MARK\d+)([eE][+-]?\d+|%)?"
_GROUPED = r"([1-9]\d{0,2}((GAP\d{3})+|([ ']\d{3})+)|[1-9]\d?(GAP\d\d)+GAP\d{3})(MARK\d*)?%?"
_SIGNED = f"^[+-]?({_PLAIN}|{_GROUPED})$"
_NUMBER = {"point": _SIGNED.replace("MARK", r"\.").replace("GAP", ",")}
_NUMBER["comma"] = _SIGNED.replace("MARK", ",").replace("GAP", r"\.")
_EITHER_WAY = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}%?$"
_CODES = (
    "USD|EUR|GBP|JPY|CNY|RMB|CHF|CAD|AUD|NZD|HKD|SGD|INR|KRW|SEK|NOK|DKK|ISK|PLN|CZK|HUF|RON|BGN|RUB|UAH|TRY|BRL|"
    "MXN|ARS|CLP|COP|ZAR|NGN|KES|EGP|AED|SAR|ILS|THB|IDR|MYR|PHP|VND|TWD|PKR|"
    r"[Kk]r\.?|zł|Kč|Ft|lei|S?Fr\.|Rs\.?|Rp|RM|TL|руб\.?|р\.|грн\.?|лв\.?"
)
# A code stands apart from its digits, since CAD1 or Rs12 may be a name.
_BEFORE = rf"(?:[A-Z]{{0,2}}\p{{Sc}}|(?:{_CODES}) )"
_AFTER = rf"(?:[A-Z]{{0,2}}\p{{Sc}}|[円元원]| (?:{_CODES}))"
_LOOKALIKES = dict(zip("０１２３４５６７８９．，－−–’\xa0\u2009\u202f", "0123456789.,---'   ", strict=True))
_REWRITES = (
    # Spreadsheets' accounting formats write zero as a dash beside the currency, or else padded just so.
    (rf"^ - $|^ -   $|^\s*(?:{_BEFORE} *-[ ?]*|-[ ?]*{_AFTER})\s*$|^\s*(?i:false)\s*$", "0"),
    (r"^\s*(?i:true)\s*$", "1"),
    (r"""^[\s\x{200e}\x{200f}]*(?:="(.*)"|'?(.*?))\s*$""", r"\1\2"),
    (rf"^([-+(]?) *{_BEFORE} *| *{_AFTER}([-)]?)$", r"\1\2"),
    (r"^\( *([\d.,].*?) *\)$|^([\d.,].*?) *-$|^- +([\d.,].*)", r"-\1\2\3"),
    (" %$", "%"),
)
_AMOUNT = r"^[-+(]?(\p{Sc} *\d[\d., ]*[^\d\s]+|\d+ [^\d\s]{1,3}|(\D{1,4} )?\d[\d,. ]*[.,]\d+ *[^\d\s]{0,5})$"
_NO_AMOUNT = r"^[\d.,]*$|(?i)\d *[ap]\.?m\.?$"
_PLAINLY_TEXT = r"[A-Za-z]{6}|[A-DF-Za-df-z]\d|\d[-/:]\d"
"""A long word, a code or a date. Passing over such cells only saves time."""


class Tally(NamedTuple):
    """How many cells of a column are of each kind. The tallies of its parts add up."""

    filled: int = 0
    numbers: int = 0
    """With either decimal mark. The next three are among them."""
    point: int = 0
    comma: int = 0
    either: int = 0
    """Such as 1.234, whose value depends on the decimal mark."""
    amounts: int = 0
    """Words such as $5k or 2.5 kg. They are not read, but a column of them is not to be taken for text."""


@dataclass(frozen=True)
class Types:
    """How each column of text is read. Given this, a cell's value depends on that cell alone."""

    numeric: Collection[str]
    decimal: str
    selection: Selection
    encoding_assumed: bool = False
    """Then a column in use is refused if it holds undecoded bytes. Excel's plain CSV has some in unused text."""

    def convert(self, name: str, cells: pa.Array) -> pa.Array:
        if name in self.numeric and (values := _plain(cells, self.decimal)) is not None:
            return values
        if self.encoding_assumed and pc.any(pc.match_substring(cells, UNDECODED)).as_py():
            raise InputError(f'Column "{name}" is not UTF-8 text. {NAME_ENCODING}')
        if name in self.numeric:
            return parse_numbers(cells, self.decimal)
        trimmed = pc.utf8_trim_whitespace(cells)
        if name == self.selection.unit != self.selection.partition_by:
            # 17,0 is 17, whatever mark the other cells have voted for. 17,000 may be a thousand times that.
            trimmed = pc.replace_substring_regex(trimmed, r"^([-+]?\d+),(00?|0000+)$", r"\1.\2")
        return pc.if_else(pc.equal(trimmed, ""), None, trimmed if name in self.selection.roles else cells)

    def applied(self, text: Stream) -> Stream:
        """With float64 in the numeric columns, and null for a cell that is no number."""
        kinds = {name: pa.float64() if name in self.numeric else pa.string() for name in text.schema.names}
        return text.mapped(self._converted, schema=pa.schema(kinds))

    def _converted(self, piece: Piece, names: Sequence[str]) -> Batches:
        for batch in piece(names):
            yield pa.record_batch([self.convert(n, batch[n]) for n in names], list(names)) if names else batch


def parse_numbers(cells: pa.Array, decimal: str) -> pa.Array:
    """Correctly rounded float64 values, with null for each cell that is no number.

    >>> parse_numbers(pa.array(["1.234,5 €", "(7)", "50%", "true", "n/a"]), "comma").to_pylist()
    [1234.5, -7.0, 0.5, 1.0, None]
    """
    values, places = distinct(cells)
    text = _undecorated(values)
    text = pc.if_else(pc.match_substring_regex(text, _NUMBER[decimal]), text, None)
    thousands = "," if decimal == "point" else "."
    for old, new in ((thousands, ""), (" ", ""), ("'", ""), (",", "."), ("%", "e-2")):
        text = pc.replace_substring(text, old, new)
    return pc.cast(pc.utf8_ltrim(text, "+"), pa.float64()).take(places)


def are_numbers(cells: Sequence[str]) -> np.ndarray:
    return _kinds(pa.array(cells, pa.string()))[1]


def are_words(names: Sequence[str]) -> bool:
    """Whether a line can be a header. Taking a row's cells for names would put them in the release."""
    return not are_numbers(names).any() and not any(name.strip() in MISSING[1:] for name in names)


def survey(
    backend: Any, names: Sequence[str], folders: Any, selection: Selection, reading: Any, delimiter: str
) -> Types:
    """How to read the text columns `names`, from one pass. `folders` are those that come from key=value folders."""
    where, decimal = reading.where, reading.decimal
    features, settled = selection.candidates(names, folders), decimal or {",": "point"}.get(delimiter)
    if len(features) > MAX_WIDTH:
        raise InputError(f"A table of text may have {MAX_WIDTH:,} columns in use. Name some with `columns`.")
    compared = [name for name in set(names) - {*features, *selection.roles} if mentions(where, name)]
    named = features if selection.columns is not None else []
    counted = compared if named and (decimal or (settled and selection.lenient)) else features + compared
    unit = selection.unit if selection.unit in names else None
    reads = [*counted, unit] if unit else counted
    totals = backend.fold(partial(_count, counted, unit, not settled), reads) if counted else {}
    tallies = {name: Tally(*totals.get(f"tally {name}", ())) for name in counted}
    if counted and not totals and not selection.private_count:
        raise InputError("The table has a header but no rows.")
    people = {name: len(set(totals.get(f"people {name}", ()))) for name in counted if unit}
    numeric = {*named, *(n for n in counted if n not in named and _is_numeric(n, tallies[n], people.get(n)))}
    voters = {name: tally for name, tally in tallies.items() if name in numeric}
    return Types(numeric, decimal or _decimal_mark(voters, settled, selection), selection)


def _count(names: Sequence[str], unit: str | None, voting: bool, batches: Batches, _: int) -> Iterator[Any]:
    """Each column's tally, and up to two of the people who have a number in it."""
    people: dict[str, set[Any]] = {name: set() for name in names}
    for batch, name in ((batch, name) for batch in batches for name in names):
        cells = batch[name].cast(pa.string())
        if not voting and (values := _plain(cells, "point")) is not None:
            is_number = values.is_valid().to_numpy(zero_copy_only=False)
            yield {f"tally {name}": np.array(Tally(filled=is_number.sum(), numbers=is_number.sum()))}
        else:
            values, places = distinct(cells)
            # An undecoded byte may be a currency or a space. Its column must not pass for text, and go unused.
            kinds = _kinds(pc.replace_substring(values, UNDECODED, ""))
            is_number = kinds[1][places]
            yield {f"tally {name}": kinds @ np.bincount(places, minlength=len(values))}
        if unit and len(people[name]) < 2:
            # 17,0 may be 17. Taking too many spellings for one person can only lead to a refusal.
            ids = pc.replace_substring_regex(batch[unit].filter(pa.array(is_number)), r",0+\s*$", "")
            people[name].update(keys.some_people(ids, unit, 2))
    yield {f"people {name}": list(found) for name, found in people.items() if found}


def _is_numeric(name: str, tally: Tally, people: int | None) -> bool:
    """Text has nearly no numbers or amounts. A numeric column has nearly no words, and numbers from two people.

    One person may hold most of the rows, so with a privacy unit a column of text has no number at all. Taking one
    person from a numeric column leaves another's numbers, so it cannot become text.
    """
    words = tally.filled - tally.numbers
    few_amounts = _nearly_none(tally.numbers + tally.amounts, words - tally.amounts)
    if few_amounts and (people is None or not tally.numbers):
        return False
    if (tally.numbers if people is None else people) >= 2 and _nearly_none(words, tally.numbers):
        return True
    problem = "both numbers and other text" if words else "hardly any values"
    if 2 * tally.amounts > words:
        problem = "amounts with a unit or a suffix that is not read, such as 1.5k or 2.5 kg"
    raise InputError(f'Column "{name}" holds {problem}. Clean it, `exclude` it, or name the `columns`.')


def _decimal_mark(tallies: Mapping[str, Tally], settled: str | None, selection: Selection) -> str:
    """Each mark's votes are those of its best column, so one row moves them by at most one."""
    ask, by_unit = 'Pass `decimal="point"` or `decimal="comma"`.', selection.unit is not None
    point, comma = (max((getattr(one, mark) for one in tallies.values()), default=0) for mark in _NUMBER)
    is_clear = not min(point, comma) or (not by_unit and _nearly_none(min(point, comma), max(point, comma)))
    for name, tally in tallies.items():
        if settled and tally.comma and (selection.strict or not _nearly_none(tally.comma, tally.numbers)):
            raise InputError(f'Column "{name}" seems to have decimal commas, and points are expected. {ask}')
        if not settled and not is_clear and tally.comma == comma:
            raise InputError(f'Column "{name}" seems to have decimal commas, and some cells points. {ask}')
        if not settled and tally.either and (by_unit or max(point, comma) < 2):
            raise InputError(f'In column "{name}", a point or comma could mark decimals or thousands. {ask}')
    return settled or ("comma" if comma > point else "point")


def _nearly_none(some: int, others: int) -> bool:
    return bool(some * STRAY <= some + others)


def _kinds(cells: pa.Array) -> np.ndarray:
    """For each field of a `Tally`, which cells count for it."""
    text, written = _undecorated(cells), pc.utf8_trim_whitespace(cells).fill_null("")
    point, comma = matches(text, _NUMBER["point"]), matches(text, _NUMBER["comma"])
    number, marked = point | comma, pc.is_in(written, pa.array(MISSING)).to_numpy(zero_copy_only=False)
    amounts = ~number & matches(written, _AMOUNT) & ~matches(written, _NO_AMOUNT)
    either = matches(text, _EITHER_WAY)
    return np.array([number | ~marked, number, point & ~comma, comma & ~point, either, amounts])


def _plain(cells: pa.Array, decimal: str) -> pa.Array | None:
    """The fast path: the values, if every cell is missing or a finite number that Arrow reads as it stands."""
    if decimal == "comma":
        if pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    marked = pc.is_in(cells, pa.array(MISSING, cells.type))
    cells = pc.if_else(marked, None, cells) if pc.any(marked).as_py() else cells
    try:
        cells[:32].cast(pa.float64())  # A cast that fails is slow, so a few cells go first.
        values = cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    return values if pc.all(pc.is_finite(values), min_count=0).as_py() else None


def _undecorated(cells: pa.Array) -> pa.Array:
    """Trimmed cells, with currencies, accountants' negatives and typographic characters in plain form."""
    text = pc.utf8_trim_whitespace(cells)
    odd = matches(text, r"[^-+\d.,eE]|-$") & matches(text, r"[-－−–\d０-９]|^(?i:true|false)$")
    odd &= ~matches(text, _PLAINLY_TEXT)
    if not odd.any():
        return text
    some = cells.filter(pa.array(odd))
    for old, new in _LOOKALIKES.items() if not pc.all(pc.string_is_ascii(some)).as_py() else ():
        some = pc.replace_substring(some, old, new)
    for pattern, new in _REWRITES:
        some = pc.replace_substring_regex(some, pattern, new)
    return pc.replace_with_mask(text, pa.array(odd), some)
