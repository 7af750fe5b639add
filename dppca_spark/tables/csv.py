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
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice, takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pyarrow import fs

from dppca_spark.errors import InputError
from dppca_spark.tables import survey
from dppca_spark.tables.cells import Batches, Piece, Stream, without_cells
from dppca_spark.tables.keys import matches
from dppca_spark.tables.layout import Selection
from dppca_spark.tables.listing import File, Listing

BLOCK = 4 << 20
"""Characters that are parsed at a time. The header must lie within the first so many."""
LONGEST_RECORD = 16 << 20
MOST_CELLS = 65_536
DELIMITERS = "\x01\x1f\t;|,"
"""The rarer in a name, the earlier."""
_TOP_LINES, _TOP_ROWS = 200, 100
_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"BZh\d1AY&SY": "bz2", rb"\x28\xb5\x2f\xfd": "zstd"}
_MARKED_ENCODINGS = {rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32", rb"\xff\xfe|\xfe\xff": "utf-16"}
_BY_PANDAS = "file. Read it with pandas.read_{}(), and pass the DataFrame or save it as Parquet"
_NOT_CSV = {
    rb'\s*(\[\s*)?\{\s*"': 'JSON. Pass `format="json"`',
    rb"<\?xml": 'XML. Pass `format="xml"`',
    rb"ORC[\x00-\x1f]": 'ORC. Pass `format="orc"`',
    rb"Obj\x01": 'Avro. Pass `format="avro"`',
    rb"\$FL[23]": "an SPSS " + _BY_PANDAS.format("spss"),
    rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": "a SAS " + _BY_PANDAS.format("sas"),
    rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01\0": "a Stata " + _BY_PANDAS.format("stata"),
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or a zip archive. Save or unpack it as CSV",
    rb"\xfd7zXZ|\x04\x22\x4d\x18": "compressed with xz or LZ4. Unpack it first",
    rb"PAR1[\x00-\x1f]|ARROW1\0": "Parquet or Feather. Pick one kind of file with a glob like *.csv",
    rb"[^\r\n]{0,40}[\x00\x02-\x08]": "neither CSV nor Parquet. Name its `format`, or its `encoding` (utf-16-le?)",
}
_TOTAL = re.compile(
    r"(?i)(?:^|[,;|\t])[ \"]*((grand |sub-?)?total(s|e|es|t)?|totaal|sum|summe|somme|suma|gesamt(summe)?|итого|合計|合计)"
    r"[ :\"]*(?:$|[,;|\t])"
)


class Header(NamedTuple):
    delimiter: str
    names: tuple[str, ...]
    """One for each cell of a row. A column without a name must be empty."""
    text: str = ""
    """All that stands above the rows."""


@dataclass(frozen=True)
class Dialect:
    """How the files are read. It travels to executors."""

    filesystem: fs.FileSystem
    selection: Selection
    delimiter: str | None
    encoding: str | None
    escape: str | None
    skip_rows: int | None
    names: Sequence[str] | None
    first: Header | None = None
    """The first file's header. Most other files begin with the same text."""


def open_csv(listing: Listing, reading: Any, selection: Selection) -> tuple[Stream, str]:
    """The files as columns of text, and their delimiter."""
    given = (reading.delimiter, reading.encoding, reading.escape, reading.skip_rows, reading.names)
    dialect, files = Dialect(listing.filesystem, selection, *given), (*listing.files, *listing.others)
    first = next((header for file in files for header, _ in _blocks(dialect, file)), None)
    if first is None:
        raise InputError(f"{files[0]} is empty{' below the skipped lines' if reading.skip_rows else ''}.")
    names = dict.fromkeys([*filter(None, first.names), *listing.keys], pa.string())
    # Small files are parsed together. There are still enough pieces for several cores.
    ends = np.cumsum([file.size for file in listing.files])
    groups = groupby(
        zip(ends // min(BLOCK, ends.max(initial=8) // 8 + 1), listing.files, strict=True),
        lambda pair: pair[0],
    )
    read = partial(_read, replace(dialect, first=first))
    return Stream(
        pa.schema(names), [partial(read, [file for _, file in group]) for _, group in groups]
    ), first.delimiter


def converted(table: Stream, types: survey.Types) -> Stream:
    """With float64 in the numeric columns, and null for a cell that is no number."""
    schema = pa.schema({n: pa.float64() if n in types.numeric else pa.string() for n in table.schema.names})
    return replace(
        table, schema=schema, pieces=[partial(_convert, piece, types) for piece in table.pieces], typed=False
    )


def _convert(piece: Piece, types: survey.Types, names: Sequence[str]) -> Batches:
    for batch in piece(names):
        yield pa.record_batch(list(map(types.convert, batch.schema.names, batch.columns)), batch.schema.names)


def _read(dialect: Dialect, files: Sequence[File], names: Sequence[str]) -> Batches:
    """Neighboring files with the same header and folders are joined up to a block, and then parsed."""
    waiting: list[tuple[File, str]] = []
    blocks = ((header, file, text) for file in files for header, text in _blocks(dialect, file))
    for (header, _), alike in groupby(blocks, lambda block: (block[0], block[1].folders)):
        size = 0
        for _, file, text in alike:
            waiting.append((file, text))
            if (size := size + len(text)) >= BLOCK:
                yield from _parse(dialect, header, waiting, names)
                waiting, size = [], 0
        yield from _parse(dialect, header, waiting, names)
        waiting = []


def _parse(
    dialect: Dialect, header: Header, parts: Sequence[tuple[File, str]], names: Sequence[str]
) -> Batches:
    selection, names = dialect.selection, list(names) or [header.names[0]]
    # A row of empty cells may be a person's, and dropping it would show in an exact count.
    drops = (
        selection.private_count
        or selection.unit in header.names
        or (selection.strict and not selection.private)
    )
    blank = f'\n(?:[ \t{re.escape(header.delimiter)}]|"")+(?=\n)' if drops else "\n +(?=\n)"
    # The line end in front also keeps Arrow from taking a first cell's U+FEFF for a byte-order mark.
    data = re.sub(blank, "", "".join(["\n", *(text for _, text in parts)])).encode()
    places = [name or f"\0{place}" for place, name in enumerate(header.names)]
    wanted = [place for place in places if place in {*names} or place.startswith("\0")] or places[:1]
    if not data.strip():
        return
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=places, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=b'"' in data),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted
            ),
        )
    except pa.ArrowInvalid:
        table = None  # The error quotes the row, so it is not kept.
    file = parts[0][0]
    if table is None:
        for part in parts if len(parts) > 1 else ():
            list(_parse(dialect, header, [part], names))  # This names the right file.
        raise InputError(
            f"A row of {file} does not have the header's {len(places)} cells, split at {header.delimiter!r}. Quote "
            "cells that hold the delimiter, and remove notes below the table. For another delimiter, pass "
            "`delimiter` (whitespace for aligned columns). If the first line is a title, pass `skip_rows`."
        )
    for place in (place for place in wanted if place.startswith("\0")):
        if pc.any(pc.match_substring_regex(table[place], r"\S")).as_py():
            raise InputError(
                f"Column {int(place[1:]) + 1} of {file} holds values but has no name. Name it, or pass over a title "
                "with `skip_rows`. If the file has no header, pass `names`."
            )
    for batch in table.to_batches():
        folders = {k: pa.repeat(pa.scalar(text, pa.string()), len(batch)) for k, text in file.folders.items()}
        yield pa.record_batch([batch.column(n) if n in header.names else folders[n] for n in names], names)


def _blocks(dialect: Dialect, file: File) -> Iterator[tuple[Header, str]]:
    """A file's header, with each block of whole records below it."""
    with without_cells(
        f"{file} cannot be read to its end. Check that it is whole, and readable where the run is."
    ):
        lines, first = _lines(dialect, file), dialect.first
        top = next(lines, "")
        same = first and first.text and top.startswith(first.text)
        header = first if same else _find_header(top, dialect, file)
        if header is None:
            if next(lines, None):
                raise InputError(
                    f"{file} has over 4 MB of blank or skipped lines at its top, which is the most."
                )
            return
        for name in (set(header.names) ^ set(first.names)) - {""} if first and not same else ():
            raise InputError(
                f'The files differ in their columns: only one of {file} and the first has "{name}". Pick files '
                "with the same columns by a glob."
            )
        text, repeated = "", header.text.rstrip("\n").rpartition("\n")[2]
        for text in _whole_records(chain([top[len(header.text) :]], lines), header.delimiter, dialect, file):
            if (
                not dialect.selection.lenient
                and not dialect.names
                and re.search(f"(?:\n\ufeff?){re.escape(repeated)}\n", "\n" + text)
            ):
                raise InputError(
                    f"{file} repeats its header among its rows, as when files are joined with cat. Remove the "
                    "repeats, or give the original files as a folder or a glob."
                )
            yield header, text
        last = _TOTAL.search(text.rstrip().rpartition("\n")[2])
        if last and not dialect.selection.lenient and text.count(last[1]) == 1:
            raise InputError(f"The last row of {file} seems to hold the totals of the others. Remove it.")


def _lines(dialect: Dialect, file: File) -> Iterator[str]:
    """Blocks of text that end with a line end."""
    stream = io.BufferedReader(dialect.filesystem.open_input_stream(file.path, compression=None))
    if compression := _by_opening(stream.peek(), _COMPRESSIONS):
        stream.close()
        stream = io.BufferedReader(dialect.filesystem.open_input_stream(file.path, compression=compression))
    encoding = dialect.encoding or _by_opening(stream.peek(), _MARKED_ENCODINGS)
    with io.TextIOWrapper(stream, encoding or "utf-8") as text:
        if kind := not encoding and _by_opening(stream.peek().removeprefix(b"\xef\xbb\xbf"), _NOT_CSV):
            raise InputError(f"{file} seems to be {kind}.")
        try:
            block = text.read(BLOCK).removeprefix("\ufeff")
            while block:
                block += (end := text.readline(LONGEST_RECORD))
                if len(end) == LONGEST_RECORD:
                    raise InputError(
                        f"{file} has a line of over {LONGEST_RECORD >> 20} MB, which is the most."
                    )
                if dialect.escape == "backslash":
                    block = "\\".join(part.replace('\\"', '""') for part in block.split("\\\\"))
                if dialect.delimiter == "whitespace":
                    block = "\n".join(" ".join(line.split()) for line in block.split("\n"))
                yield block if block.endswith("\n") else block.rstrip("\x1a") + "\n"
                block = text.read(BLOCK)
        except UnicodeError:
            raise InputError(
                f"{file} is not valid {encoding or 'UTF-8'} text. Name its encoding, such as "
                '`encoding="cp1252"` for a file from Excel on Windows in western Europe or the Americas.'
            ) from None


def _by_opening(data: bytes, patterns: dict[bytes, str]) -> str | None:
    return next((name for pattern, name in patterns.items() if re.match(pattern, data)), None)


def _whole_records(blocks: Iterator[str], delimiter: str, dialect: Dialect, file: File) -> Iterator[str]:
    """The blocks, cut so that none ends inside a quoted cell. Arrow would let an open quote swallow other rows."""
    gap, rest, backslashed = f"\\x{ord(delimiter):02x}", "", False
    quoted = r'"(?:[^"]|"")*'
    for block in blocks:
        text, rest = rest + block, ""
        if '"' in text:
            if delimiter != " " and (
                f'{delimiter} "' in text or '" ' in text or '  "' in text or '\n "' in text
            ):
                text = re.sub(rf'(?<![^{gap}\n]) *({quoted}+") *(?=[{gap}\n])', r"\1", text)  # Padding.
            # Were \" taken for a cell's end, that cell could pose as rows. Its true end is then a loose quote.
            backslashed |= '\\"' in text and not dialect.escape
            loose = rf'[^"{gap}\n]*' if backslashed else rf'(?:"(?:[^"\n]|"")*")?[^"{gap}\n][^{gap}\n]*|'
            cells, cell = rf'\A(?:(?:{quoted}" *|{loose})[{gap}\n])*', pa.array([text], pa.large_string())
            if not matches(cell, rf"{cells}\z")[0]:
                if not matches(cell, rf"{cells}{quoted}\z")[0]:
                    rest = text
                    break
                end = _last_record(text, delimiter)
                text, rest = text[:end], text[end:]
        if len(rest) > LONGEST_RECORD:
            break
        yield text
    if rest and backslashed:
        raise InputError(
            f"{file} seems to put a backslash before a quote within a cell, as Spark does. Pass "
            '`escape="backslash"`. If backslashes are plain text there, pass `escape="quote"`.'
        )
    if rest:
        raise InputError(
            f"{file} has a cell that opens with a quote and is not closed. Close or remove the quote."
        )


def _last_record(text: str, delimiter: str) -> int:
    """Where the last record begins, which ends inside a quoted cell."""
    gap = re.escape(delimiter)
    cell = rf'(?:"(?:[^"]++|"")*+"|(?!"))[^{gap}\n]*+'
    records = re.match(rf"(?:(?:{cell}{gap})*+{cell}\n)*+", text)
    return records.end() if records else 0


def _find_header(top: str, dialect: Dialect, file: File) -> Header | None:
    """The header within a file's first block, or None if that is blank."""
    delimiter, start = " " if dialect.delimiter == "whitespace" else dialect.delimiter, 0
    if sep_line := not dialect.names and re.match(r'(?ia)"?sep=([^\w\n"\x80-\U0010ffff])"?\n', top):
        delimiter, start = delimiter or sep_line[1], sep_line.end()
    if dialect.skip_rows:
        start = sum(map(len, islice(io.StringIO(top), min(dialect.skip_rows, len(top)))))
    if dialect.names:
        return _given(dialect.names, top, start, delimiter, file)
    if not top[start:].strip(f'{DELIMITERS}" \n'):
        return None
    lines = _candidates(top, start, delimiter)
    named = dialect.selection.named - file.folders.keys()
    header = _first_of_words(lines, top, named, file) if dialect.skip_rows is None else next(lines, None)
    if header is None or (len(header.names) == 1 and not delimiter and re.search("[ :^~]", header.names[0])):
        raise InputError(
            f"{file} has no usual delimiter in its header. Pass `delimiter`, such as space, or whitespace for "
            "aligned columns, or comma if there is one column."
        )
    rows, names = _rows(top, header), header.names[: _width(header.names)]
    if not (survey.are_words(names) or _is_scale(names, rows)):
        raise InputError(
            f"The line after `skip_rows` in {file} holds numbers, and may be a row, which must not become names in "
            "a release. Pass `names` with the columns, and `skip_rows` with the lines above the rows."
        )
    if len(set(names) - {""}) < sum(map(bool, names)):
        raise InputError(f"The header of {file} repeats a name. Rename one, or pass `skip_rows` and `names`.")
    if len(rows) > 1 and all(names) and all(_width(row) == len(names) + 1 for row in rows):
        raise InputError(
            f"{file} has no header for one of its columns. If that is the first, as with R's row names, skip the "
            'header with `skip_rows=1`, and list all columns with `names`, the first as "rownames".'
        )
    trusted = dialect.skip_rows is not None or (named and named <= set(names))
    if not dialect.selection.lenient and (dialect.selection.strict or not trusted):
        _refuse_more_headers(header, rows, file)
    # Rows may end with delimiters that the header lacks, or the other way round.
    return header._replace(names=(*names, *[""] * (len(rows[0]) - len(names) if rows else 0)))


def _candidates(top: str, start: int, given: str | None) -> Iterator[Header]:
    """Each of the first lines that are not blank, as if it were the header."""
    for _ in range(_TOP_LINES):
        delimiter = given or _delimiter_at(top, start) or ","
        cells, size = next(_records(top, start, delimiter, blank=True), ([], 0))
        if not size:
            return
        start += size
        names = [unicodedata.normalize("NFC", cell.strip()) for cell in cells]
        if any(names):
            header = Header(delimiter, (names[0] or "_c0", *names[1:]), top[:start])
            # Quoted names between spaces are R's write.table, which gives no name to its column of row names.
            widths = {len(row) for row in _rows(top, header)} if delimiter == " " and not given else set()
            yield header._replace(names=("rownames", *names)) if widths == {len(names) + 1} else header


def _delimiter_at(top: str, start: int) -> str | None:
    """By that line alone. A mark within quotes or brackets is part of a name, and so is one before a space."""
    text = re.sub(r'(?<!\w)"[^"]*"', '""', top[start : start + 65_536]).partition("\n")[0].rstrip(" \t")
    line = re.sub(r"\([^()\t]*\)|\[[^][\t]*\]|(?<=[;|,])\t+", "", text)
    tight = [
        mark for mark in DELIMITERS if mark in line.replace("; ", "").replace(", ", "").replace(" | ", "")
    ]
    return next((mark for mark in (*tight, *DELIMITERS) if mark in line), " " if '"" ""' in line else None)


def _records(top: str, start: int, delimiter: str, blank: bool = False) -> Iterator[tuple[list[str], int]]:
    """The first records from `start`, each with the characters read up to its end."""
    text = io.StringIO(top[start : start + (1 << 20)].rpartition("\n")[0] + "\n" if top[start:] else "")
    try:
        for cells in islice(csv.reader(text, delimiter=delimiter, skipinitialspace=delimiter != " "), 10_000):
            if len(cells) > MOST_CELLS:
                raise InputError(f"A line of the text has over {MOST_CELLS:,} cells, which is the most.")
            if blank or any(map(str.strip, cells)):
                yield cells, text.tell()
    except csv.Error:
        return  # A cell of over 128 KB is no name, and the rows are checked again when they are read.


def _rows(top: str, header: Header) -> list[list[str]]:
    return [cells for cells, _ in islice(_records(top, len(header.text), header.delimiter), _TOP_ROWS)]


def _first_of_words(lines: Iterator[Header], top: str, named: set[str], file: File) -> Header:
    widest, comments, tried, fitting = 0, set(), [], None
    for line in lines:
        # A header is wider than any line with a number above it: otherwise it could be one row among rows.
        # A comment may be wider, but one just as wide could be a header of years.
        filled, width = sum(map(bool, line.names)), _width(line.names)
        if filled <= widest or filled in comments:
            continue
        if not survey.are_words(line.names):
            if line.names[0].startswith(("# ", "##")):
                comments.add(filled)
            else:
                widest = filled
            continue
        if named and named <= set(line.names):
            return line
        tried.append(line)
        if (
            fitting is None
            and filled > 1
            and sum(not _width(r) <= width <= len(r) for r in _rows(top, line)) < 2
        ):
            fitting = line
        if fitting and not named:
            break
    if not tried:
        raise InputError(
            f'{file} has no header that names its columns in words. List them, as in `names=["age", "income"]`. '
            "For a header of years, pass `skip_rows` with the number of lines above it (0 for none)."
        )
    # If the rows fit under none, reading them under the likeliest gives the refusal that names the cause.
    return fitting or min(tried, key=lambda line: _width(line.names) == 1)


def _refuse_more_headers(header: Header, rows: list[list[str]], file: File) -> None:
    """Refuse lines of words above the numbers, such as units or a survey's questions."""
    above = list(takewhile(lambda row: not survey.are_numbers(row).any(), rows[:10]))
    if above and len(above) < len(rows):
        numeric = survey.are_numbers(rows[len(above)])
        words = sum(
            number and cell.strip() not in survey.MISSING
            for cell, number in zip(above[0], numeric, strict=False)
        )
        if words >= max(2, numeric.sum() / 2):
            lines = header.text.count("\n")
            raise InputError(
                f"{file} has more than one line of words above its numbers, such as a title or a row of units. "
                f"Pass over them all with `skip_rows={lines + len(above)}`, and list the columns with `names`. If "
                "the last of them is the header, skip one line less and leave out `names`."
            )


def _is_scale(names: Sequence[str], rows: list[list[str]]) -> bool:
    """Whether a header's numbers are years, or ten or more even steps such as wavelengths, unlike the rows'."""

    def looks_so(cells: Sequence[str]) -> bool:
        text = pa.array([cell for cell, number in zip(cells, numeric, strict=False) if number], pa.string())
        values = survey.parse_numbers(text, "point").to_numpy(zero_copy_only=False)
        even = len(values) >= 10 and np.ptp(np.diff(values)) < 1e-6 < abs(values[1] - values[0])
        return bool(even or matches(text, r"^ *(1[89]|2[01])\d\d *$").all())

    numeric = survey.are_numbers(names)
    return bool(numeric.any()) and looks_so(names) and 2 * sum(map(looks_so, rows[:20])) <= len(rows[:20]) - 1


def _given(names: Sequence[str], top: str, start: int, delimiter: str | None, file: File) -> Header:
    """With no header to show the delimiter, it comes from the option or the file's name, never from a row."""
    suffix = re.search(r"(?i)\.(tsv|tab|psv)(\.\w+)?$", file.path)
    assumed = "," if not suffix else "|" if suffix[1].lower() == "psv" else "\t"
    header = Header(delimiter or assumed, tuple(names), top[:start])
    first = next(iter(_rows(top, header)), list(names))
    if not _width(first) <= len(names) <= len(first) or (
        not delimiter and _delimiter_at(top, start) not in (None, assumed)
    ):
        raise InputError(
            f"{file} was given {len(names)} names, and its first row does not plainly have so many cells, split at "
            f"{header.delimiter!r}. Check `names`, pass `delimiter`, and pass over any title with `skip_rows`."
        )
    if [cell.strip() for cell in first[: len(names)]] == list(names) and top[start:].strip():
        raise InputError(f"{file} begins with its header. With `names`, pass over that with `skip_rows`.")
    return header._replace(names=(*names, *[""] * (len(first) - len(names))))


def _width(cells: Sequence[str]) -> int:
    """The number of cells without the empty ones at the end."""
    return next((place for place in range(len(cells), 0, -1) if cells[place - 1].strip()), 0)
