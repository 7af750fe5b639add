"""Delimited text files as one table. Arrow parses the rows as text. Only the header is found by hand.

The header is the first line of words, and the delimiter is read from that line alone. A row that does not fit
under it gets the file refused. So it takes two such rows, with a later header above them, to show that a line
was only a title, and one row cannot turn one reading into the other. Nor can one person's many rows: a line that
holds the columns which the options name, the privacy unit's among them, is never a title.
"""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv as arrow_csv

from dppca_spark.errors import InputError
from dppca_spark.tables.cells import Batches, Stream, matches, without_cells
from dppca_spark.tables.layout import Selection
from dppca_spark.tables.listing import File, Listing
from dppca_spark.tables.survey import MISSING, NAME_ENCODING, UNDECODED, are_numbers, are_words

BLOCK = 4 << 20
"""Characters that are parsed at a time. The header must lie within the first so many."""
LONGEST_RECORD, MOST_CELLS = 16 << 20, 65_536
DELIMITERS = "\x01\x1f\t;|,"
"""The rarer in a name, the earlier."""
_TOP_LINES, _TOP_ROWS = 200, 100
"""So many lines are tried as the header, each against so many rows."""
_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"BZh\d1AY&SY": "bz2", rb"\x28\xb5\x2f\xfd": "zstd"}
_NOT_CSV = {
    rb'\s*(\[\s*)?\{\s*"|<\?xml|ORC[\x00-\x1f]|Obj\x01': "JSON, XML, ORC or Avro. Name its `format`",
    rb"\$FL[23]": "an SPSS file. Pass the DataFrame from pandas.read_spss()",
    rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": "a SAS file. Pass the DataFrame from pandas.read_sas()",
    rb"<stata_dta>|[f-s][\x01\x02]\x01\0": "a Stata file. Pass the DataFrame from pandas.read_stata()",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0|\xfd7zXZ": "a workbook, or a zip or xz archive. Save or unpack it as CSV",
    rb"[^\r\n]{0,40}[\x00\x02-\x08]": "binary. Pick one kind of file, or name its `encoding` or `format`",
}
_TOTAL = r'(?i)(?:^|[,;|\t])[ "]*((grand )?totals?|sum|summe|gesamt|合計)[ :"]*(?:$|[,;|\t])'


class Header(NamedTuple):
    delimiter: str
    names: tuple[str, ...]
    """One for each cell of a row. A column without a name must be empty."""
    text: str
    """All that stands above the rows."""


@dataclass(frozen=True)
class Dialect:
    """How the files are read. It travels to executors."""

    selection: Selection
    delimiter: str | None
    encoding: str | None
    escape: str | None
    skip_rows: int | None
    names: Sequence[str] | None
    decimal: str | None = None
    first: Header | None = None
    """The first file's header. Most other files begin with the same text."""


def open_csv(listing: Listing, reading: Any, selection: Selection) -> tuple[Stream, str]:
    """The files as columns of text, and their delimiter."""
    given = (reading.delimiter, reading.encoding, reading.escape, reading.skip_rows, reading.names)
    dialect, files = Dialect(selection, *given, reading.decimal), listing.files + listing.others
    first = next((header for file in files for header, _ in _blocks(dialect, file)), None)
    if first is None:
        raise InputError(f"{files[0]} is empty{' below the skipped lines' if reading.skip_rows else ''}.")
    # Small files are read together. There are still enough pieces for several cores.
    dialect, own = replace(dialect, first=first), listing.files
    step = 1 + len(own) // (8 + listing.size // BLOCK)
    pieces = [partial(_read, dialect, own[start : start + step]) for start in range(0, len(own), step)]
    schema = pa.schema(dict.fromkeys([*filter(None, first.names), *files[0].folders], pa.string()))
    return Stream(schema, pieces, size=listing.size, typed=False), first.delimiter


def _read(dialect: Dialect, files: Sequence[File], names: Sequence[str]) -> Batches:
    """Parsing has a fixed cost, so neighboring files with one header and folder are joined, up to a block."""

    def blocks() -> Iterator[tuple[Any, File, str]]:
        size = 0
        for file in files:
            for header, text in _blocks(dialect, file):
                yield (header, file.folders, size // BLOCK), file, text
                size += len(text)

    for (header, *_), alike in groupby(blocks(), lambda block: block[0]):
        parts = [(file, text) for _, file, text in alike if text.strip("\n")]
        tables, joined = [], "".join(text for _, text in parts)
        with suppress(InputError):
            tables = [_parse(parts[0][0], header, joined, names)] if parts else []
        # Taken one by one, the files give a refusal that names the right one.
        for table in tables or [_parse(file, header, text, names) for file, text in parts]:
            yield from table.to_batches()


def _parse(file: File, header: Header, text: str, names: Sequence[str]) -> pa.Table:
    """The named columns of some whole records."""
    data = f"\n{text}".encode()  # Arrow would take a U+FEFF at the very start for a byte-order mark.
    columns = [name or f"\0{number}" for number, name in enumerate(header.names, 1)]
    nameless = set(columns) - set(header.names)
    wanted = dict.fromkeys({*names, *nameless}.intersection(columns) or columns[:1], pa.string())
    whole = arrow_csv.ReadOptions(column_names=columns, use_threads=False, block_size=len(data) + 1)
    split = arrow_csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=b'"' in data)
    as_text = arrow_csv.ConvertOptions(check_utf8=False, column_types=wanted, include_columns=list(wanted))
    way = f"Quote cells that hold {header.delimiter!r}, remove footnotes, or pass `delimiter` or `skip_rows`"
    with without_cells(f"A row of {file} does not split into {len(columns)} cells. {way}."):
        table = arrow_csv.read_csv(pa.BufferReader(data), whole, split, as_text)
    for name in (name for name in nameless if matches(table[name].combine_chunks(), r"\S").any()):
        way = 'Name it, or pass `skip_rows` and all `names`. Call R\'s row names "rownames"'
        raise InputError(f"Column {name[1:]} of {file} holds values but has no name. {way}.")
    found = {name: table[name] if name in wanted else file.column(name, len(table)) for name in names}
    return pa.table(found or {"": pa.nulls(len(table))})


def _blocks(dialect: Dialect, file: File) -> Iterator[tuple[Header, str]]:
    """A file's header, with each block of whole records below it."""
    with without_cells(f"{file} cannot be read to its end. Check that it is whole, and its `encoding`."):
        lines, first = _lines(dialect, file), dialect.first
        top = next(lines, "")
        header = first if first and first.text and top.startswith(first.text) else _header(top, dialect, file)
        if header is None and next(lines, None):
            raise InputError(f"{file} has over 4 MB of blank or skipped lines at its top, which is the most.")
        if header is None:
            return
        for name in (set(header.names) ^ set((first or header).names)) - {""}:
            raise InputError(f'Only one of {file} and the first file has "{name}". Pick files by a glob.')
        # A comma between cells settles the decimal mark, so one file could decide how all others are read.
        commas = {one.delimiter == "," for one in (header, first or header)}
        if len(commas) > 1 and dialect.selection.private and not dialect.decimal:
            raise InputError(
                f"Only one of {file} and the first file has commas between cells. Pass `decimal`."
            )
        wary, blank = not dialect.selection.lenient, _blank_row(header, dialect.selection)
        repeated = re.escape(header.text[:-1].rpartition("\n")[2] or header.delimiter.join(header.names))
        for text in _whole_records(chain([top[len(header.text) :]], lines), header, dialect, file):
            if wary and re.search(f"\n\ufeff?{repeated}\n", f"\n{text}"):
                way = "Give joined files one by one, as a folder. With `names`, pass `skip_rows`"
                raise InputError(f"{file} repeats its header among its rows. {way}.")
            yield header, re.sub(blank, "", f"\n{text}")
        total = re.search(_TOTAL, text.rstrip().rpartition("\n")[2])
        if wary and total and text.count(total[1]) == 1:
            raise InputError(f"The last row of {file} seems to hold the totals of the others. Remove it.")


def _blank_row(header: Header, selection: Selection) -> str:
    """The lines that are dropped. A row of empty cells may be a person's, so it stays in a count that is public."""
    is_counted = not selection.private_count and selection.unit not in header.names
    if is_counted and (selection.private or not selection.strict):
        return "\n +(?=\n)" if len(header.names) > 1 and header.delimiter != " " else "\n(?=\n)"
    return f'\n(?:[ \t{re.escape(header.delimiter)}]|"")++(?=\n)'


def _lines(dialect: Dialect, file: File) -> Iterator[str]:
    """Blocks of text that end with a line end. Where UTF-8 is only assumed, other bytes become `UNDECODED`."""
    stream = io.BufferedReader(file.filesystem.open_input_stream(file.path, compression=None))
    if compression := _by_opening(stream.peek(), _COMPRESSIONS):
        stream = io.BufferedReader(pa.CompressedInputStream(stream, compression))
    encoding = dialect.encoding or ("utf-16" if stream.peek()[:2] in (b"\xff\xfe", b"\xfe\xff") else None)
    with io.TextIOWrapper(stream, encoding or "utf-8-sig", "strict" if encoding else "replace") as text:
        if kind := not encoding and _by_opening(stream.peek().removeprefix(b"\xef\xbb\xbf"), _NOT_CSV):
            raise InputError(f"{file} seems to be {kind}.")
        block = text.read(BLOCK).removeprefix("\ufeff" if dialect.encoding else "")
        while block:
            block += (end := text.readline(LONGEST_RECORD))
            if len(end) == LONGEST_RECORD:
                raise InputError(f"{file} has a line of over 16 MB, which is the most.")
            if dialect.escape == "backslash":
                block = "\\".join(part.replace('\\"', '""') for part in block.split("\\\\"))
            if dialect.delimiter == "whitespace":
                block = "\n".join(" ".join(line.split()) for line in block.split("\n"))
            yield block if block.endswith("\n") else block.rstrip("\x1a") + "\n"
            block = text.read(BLOCK)


def _by_opening(data: bytes, patterns: dict[bytes, str]) -> str | None:
    return next((name for pattern, name in patterns.items() if re.match(pattern, data)), None)


def _whole_records(blocks: Iterator[str], header: Header, dialect: Dialect, file: File) -> Iterator[str]:
    """The blocks, cut so that none ends inside a quoted cell. Arrow would let an open quote swallow other rows."""
    gap, rest, backslashed = re.escape(header.delimiter), "", False
    opening, quoted = rf"(?<![^{gap}\n])", r'"(?:[^"]++|"")*+"'
    for block in blocks:
        text = rest + block
        if header.delimiter != " " and re.search(rf'"(?:(?<=[ {gap}\n] ")| +[{gap}\n])', text):
            text = re.sub(rf"{opening} *+({quoted}) *+(?=[{gap}\n])", r"\1", text)  # Padding around quotes.
        # A loose quote, as in 5" disk, is text. But were \" taken for a cell's end, that cell could pose as
        # rows, and its true end would be a loose quote.
        backslashed |= '\\"' in text and not dialect.escape
        loose = "" if backslashed else rf'|(?<=[^{gap}\n])"|"(?:[^"\n]++|"")*+"'
        record = rf'(?:[^"\n]++|{opening}{quoted}(?=[{gap}\n]){loose})*+\n'
        end = re.match(f"(?:{record})*+", text).end() if '"' in text else len(text)  # type: ignore[union-attr]
        if len(rest := text[end:]) > LONGEST_RECORD:
            break
        yield text[:end]
    if rest:
        way = 'Pass `escape="backslash"` if \\" is a quote there, as in Spark\'s files, or else `escape="quote"`'
        raise InputError(f"{file} has a quote that is not closed. {way if backslashed else 'Remove it'}.")


def _header(top: str, dialect: Dialect, file: File) -> Header | None:
    """The header within a file's first block, or None if that is blank."""
    delimiter, start = " " if dialect.delimiter == "whitespace" else dialect.delimiter, 0
    if sep_line := not dialect.names and re.match(r'(?i)"?sep=([\t!#-/:-@^|~])"?\n', top):
        delimiter, start = delimiter or sep_line[1], sep_line.end()
    if dialect.skip_rows:
        start = sum(map(len, islice(io.StringIO(top), min(dialect.skip_rows, len(top)))))
    if dialect.names:
        # With no header to show the delimiter, it comes from the file's name, and never from a row.
        assumed = "\t" if re.search(r"(?i)\.(tsv|tab)(\.\w+)?$", file.path) else ","
        if not delimiter and _delimiter_at(top, start) not in (None, assumed):
            raise InputError(f"{file} may have another delimiter than {assumed!r}. Pass `delimiter`.")
        header = Header(delimiter or assumed, tuple(dialect.names), top[:start])
    elif top[start:].strip(f'{DELIMITERS}" \n'):
        lines = islice(_candidates(top, start, delimiter), _TOP_LINES if dialect.skip_rows is None else 1)
        header = _first_of_words(lines, top, dialect, file)
    else:
        return None
    rows, names = _rows(top, header), header.names[: _width(header.names)]
    if len(names) == 1 and not (delimiter or dialect.names) and re.search("[ :^~]", names[0]):
        raise InputError(f"{file} has no usual delimiter. Pass `delimiter`, such as space or whitespace.")
    if UNDECODED in "".join(names) and not dialect.encoding:
        raise InputError(f"The header of {file} is not UTF-8 text. {NAME_ENCODING}")
    if len(set(names) - {""}) < sum(map(bool, names)):
        raise InputError(f"The header of {file} repeats a name. Rename one, or pass `skip_rows` and `names`.")
    # Rows may end with delimiters that the header lacks, or the other way round.
    return header._replace(names=(*names, *[""] * (len(rows[0]) - len(names) if rows else 0)))


def _first_of_words(lines: Iterator[Header], top: str, dialect: Dialect, file: File) -> Header:
    """The line that holds the named columns, or else the first line of words that the rows fit under."""
    selection, named = dialect.selection, dialect.selection.named - file.folders.keys()
    widest, comments = 0, set[int]()
    ranks: dict[Header, tuple[bool, bool, bool]] = {}
    for line in lines:
        # A header is wider than any line with a number above it: otherwise it could be one row among rows.
        # A comment may be wider, but one just as wide could be a header of years.
        filled, width, in_words = sum(map(bool, line.names)), _width(line.names), are_words(line.names)
        if not in_words and line.names[0].startswith(("# ", "##")):
            comments.add(filled)
        elif not in_words:
            widest = max(widest, filled)
        elif filled > widest and filled not in comments:
            has_named = bool(named) and named <= set(line.names)
            fits = filled > 1 and sum(not _width(row) <= width <= len(row) for row in _rows(top, line)) < 2
            ranks[line] = has_named, fits, filled > 1
            if has_named or (fits and not named):
                break
    if not ranks:
        way = 'List them, as in `names=["age", "1990"]`, with `skip_rows` for any lines above the rows'
        raise InputError(f"{file} has no header in words, and a row must not name the columns. {way}.")
    # If the rows fit under none, reading them under the likeliest gives the refusal that names the cause.
    header = max(ranks, key=ranks.__getitem__)
    is_settled = ranks[header][0] or dialect.skip_rows is not None
    if selection.strict or not (is_settled or selection.lenient):
        _refuse_more_headers(header, _rows(top, header)[:10], file)
    return header


def _refuse_more_headers(header: Header, rows: list[list[str]], file: File) -> None:
    """Refuse lines of words above the numbers, such as a title's, units or a survey's questions."""
    above = next((place for place, row in enumerate(rows) if are_numbers(row).any()), 0)
    pairs = zip(rows[0], are_numbers(rows[above]), strict=False) if above else ()
    is_word = [cell.strip() not in MISSING for cell, is_number in pairs if is_number]
    if sum(is_word) >= max(2, len(is_word) / 2):
        way = f"Pass `skip_rows={header.text.count(chr(10)) + above}` and the columns' `names`"
        raise InputError(f"{file} has several lines of words on top, such as a title or units. {way}.")


def _candidates(top: str, start: int, given: str | None) -> Iterator[Header]:
    """Each line that is not blank, as if it were the header."""
    for _ in range(10 * _TOP_LINES):
        delimiter = given or _delimiter_at(top, start) or ","
        cells, size = next(_records(top, start, delimiter), ([], 0))
        start += size
        names = [unicodedata.normalize("NFC", cell.strip()) for cell in cells]
        if any(names):
            yield Header(delimiter, (names[0] or "_c0", *names[1:]), top[:start])
        if not size:
            return


def _delimiter_at(top: str, start: int) -> str | None:
    """By that line alone. A mark within quotes or brackets is part of a name, and one before a space may be."""
    line = top[start : start + 65_536].partition("\n")[0].rstrip(" \t")
    line = re.sub(r'(?<!\w)"[^"]*"|\([^()\t]*\)|\[[^][\t]*\]|(?<=[;|,])\t+', "", line)
    tight = re.sub(r"[;,|] ", "", line)
    return next((mark for text in (tight, line) for mark in DELIMITERS if mark in text), None)


def _records(top: str, start: int, delimiter: str) -> Iterator[tuple[list[str], int]]:
    """The records in the megabyte from `start`, each with the characters up to its end."""
    text = io.StringIO(top[start : top.rfind("\n", start, start + (1 << 20)) + 1])
    # A cell of over 128 KB is no name, and the rows are checked again when they are read.
    with suppress(csv.Error):
        for cells in csv.reader(text, delimiter=delimiter, skipinitialspace=delimiter != " "):
            if len(cells) > MOST_CELLS:
                raise InputError(f"A line of the text has over {MOST_CELLS:,} cells, which is the most.")
            yield cells, text.tell()


def _rows(top: str, header: Header) -> list[list[str]]:
    records = _records(top, len(header.text), header.delimiter)
    return list(islice((cells for cells, _ in records if _width(cells)), _TOP_ROWS))


def _width(cells: Sequence[str]) -> int:
    """The number of cells without the empty ones at the end."""
    return next((place for place in range(len(cells), 0, -1) if cells[place - 1].strip()), 0)
