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
from itertools import chain, groupby, islice, takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv
from pyarrow import fs

from dppca_spark.errors import InputError
from dppca_spark.tables.cells import Batches, Stream, without_cells
from dppca_spark.tables.keys import matches
from dppca_spark.tables.layout import Selection
from dppca_spark.tables.listing import File, Listing
from dppca_spark.tables.survey import MISSING, are_numbers, are_words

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
    # Small files are read together. There are still enough pieces for several cores.
    groups: dict[int, list[File]] = {}
    ends = np.cumsum([file.size for file in listing.files])
    for file, end in zip(listing.files, ends, strict=True):
        groups.setdefault(end // min(BLOCK, ends[-1] // 8 + 1), []).append(file)
    pieces = [partial(_read, replace(dialect, first=first), group) for group in groups.values()]
    schema = pa.schema(dict.fromkeys([*filter(None, first.names), *listing.keys], pa.string()))
    return Stream(schema, pieces, size=listing.size, typed=False), first.delimiter


def _read(dialect: Dialect, files: Sequence[File], names: Sequence[str]) -> Batches:
    """Neighboring files with the same header and folders are parsed as one text, of about a block."""

    def blocks() -> Iterator[tuple[Any, File, str]]:
        size = 0
        for file in files:
            for header, text in _blocks(dialect, file):
                yield (header, file.folders, size // BLOCK), file, text
                size += len(text)

    for (header, *_), alike in groupby(blocks(), lambda block: block[0]):
        parts = [(file, text) for _, file, text in alike]
        yield from _parse(dialect.selection, header, parts, list(names) or [header.names[0]])


def _parse(selection: Selection, header: Header, parts: list[tuple[File, str]], names: list[str]) -> Batches:
    # A row of empty cells may be a person's, and dropping it would show in an exact count.
    may_count = not selection.private_count and selection.unit not in header.names
    keeps = may_count and (selection.private or not selection.strict)
    spaces = "\n +(?=\n)" if len(header.names) > 1 and header.delimiter != " " else "\n(?=\n)"
    blank = spaces if keeps else f'\n(?:[ \t{re.escape(header.delimiter)}]|"")++(?=\n)'
    # The line end in front also keeps Arrow from taking a first cell's U+FEFF for a byte-order mark.
    data = re.sub(blank, "", "".join(["\n", *(text for _, text in parts)])).encode()
    unnamed = {f"\0{number}": number for number, name in enumerate(header.names, 1) if not name}
    columns = [name or f"\0{number}" for number, name in enumerate(header.names, 1)]
    wanted = dict.fromkeys({*names, *unnamed}.intersection(columns) or columns[:1], pa.string())
    whole = arrow_csv.ReadOptions(column_names=columns, use_threads=False, block_size=len(data) + 1)
    split = arrow_csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=b'"' in data)
    as_text = arrow_csv.ConvertOptions(check_utf8=False, column_types=wanted, include_columns=list(wanted))
    file, folders, batches = parts[0][0], parts[0][0].folders.items(), None
    with suppress(pa.ArrowInvalid):  # It quotes the row.
        batches = arrow_csv.read_csv(pa.BufferReader(data), whole, split, as_text).to_batches()
    if batches is None and data.strip():
        for part in parts if len(parts) > 1 else ():
            list(_parse(selection, header, [part], names))  # This names the right file.
        raise InputError(
            f"A row of {file} does not have the header's {len(columns)} cells, split at {header.delimiter!r}. "
            "Quote cells that hold the delimiter, and remove notes below the table. Or pass `delimiter`, "
            "`skip_rows` for a title, or `skip_rows` and `names` if the header lacks a name."
        )
    for batch in batches or ():
        for number in (number for name, number in unnamed.items() if matches(batch[name], r"\S").any()):
            raise InputError(
                f"Column {number} of {file} holds values but has no name. Name it, or pass over the header "
                'with `skip_rows` and list all columns with `names`. Call R\'s row names "rownames".'
            )
        keys = {key: pa.repeat(pa.scalar(text, "string"), len(batch)) for key, text in folders}
        yield pa.record_batch([batch[name] if name in wanted else keys[name] for name in names], names)


def _blocks(dialect: Dialect, file: File) -> Iterator[tuple[Header, str]]:
    """A file's header, with each block of whole records below it."""
    with without_cells(f"{file} cannot be read to its end. Check that it is whole and readable."):
        lines, first = _lines(dialect, file), dialect.first
        top = next(lines, "")
        same = first and first.text and top.startswith(first.text)
        header = first if same else _find_header(top, dialect, file)
        if header is None and next(lines, None):
            raise InputError(f"{file} has over 4 MB of blank or skipped lines at its top, which is the most.")
        if header is None:
            return
        for name in (set(header.names) ^ set(first.names)) - {""} if first and not same else ():
            raise InputError(f'Only one of {file} and the first file has "{name}". Pick files by a glob.')
        wary, text = not dialect.selection.lenient, ""
        repeated = re.escape(header.text[:-1].rpartition("\n")[2] or header.delimiter.join(header.names))
        for text in _whole_records(chain([top[len(header.text) :]], lines), header, dialect, file):
            if wary and re.search(f"\n\ufeff?{repeated}\n", f"\n{text}"):
                raise InputError(
                    f"{file} repeats its header among its rows. If it was joined with cat, give the original "
                    "files as a folder or a glob. With `names`, pass over the header with `skip_rows`."
                )
            yield header, text
        total = re.search(_TOTAL, text.rstrip().rpartition("\n")[2])
        if wary and total and text.count(total[1]) == 1:
            raise InputError(f"The last row of {file} seems to hold the totals of the others. Remove it.")


def _lines(dialect: Dialect, file: File) -> Iterator[str]:
    """Blocks of text that end with a line end."""
    stream = io.BufferedReader(dialect.filesystem.open_input_stream(file.path, compression=None))
    if compression := _by_opening(stream.peek(), _COMPRESSIONS):
        stream = io.BufferedReader(pa.CompressedInputStream(stream, compression))
    encoding = dialect.encoding or ("utf-16" if stream.peek()[:2] in (b"\xff\xfe", b"\xfe\xff") else None)
    with io.TextIOWrapper(stream, encoding or "utf-8-sig") as text:
        if kind := not encoding and _by_opening(stream.peek().removeprefix(b"\xef\xbb\xbf"), _NOT_CSV):
            raise InputError(f"{file} seems to be {kind}.")
        try:
            block = text.read(BLOCK).removeprefix("\ufeff" * bool(dialect.encoding))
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
        except UnicodeError:
            way = 'Name its encoding, such as `encoding="cp1252"` for Excel on a western Windows'
            raise InputError(f"{file} is not valid {encoding or 'UTF-8'} text. {way}.") from None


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


def _find_header(top: str, dialect: Dialect, file: File) -> Header | None:
    """The header within a file's first block, or None if that is blank."""
    delimiter, start = " " if dialect.delimiter == "whitespace" else dialect.delimiter, 0
    if sep_line := not dialect.names and re.match(r'(?i)"?sep=([\t!#-/:-@^|~])"?\n', top):
        delimiter, start = delimiter or sep_line[1], sep_line.end()
    if dialect.skip_rows:
        start = sum(map(len, islice(io.StringIO(top), min(dialect.skip_rows, len(top)))))
    if dialect.names:
        # With no header to show the delimiter, it comes from the file's name, and never from a row.
        suffix = re.search(r"(?i)\.(?:(tsv|tab)|psv)(\.\w+)?$", file.path)
        assumed = "," if not suffix else "\t" if suffix[1] else "|"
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
    if len(set(names) - {""}) < sum(map(bool, names)):
        raise InputError(f"The header of {file} repeats a name. Rename one, or pass `skip_rows` and `names`.")
    # Rows may end with delimiters that the header lacks, or the other way round.
    return header._replace(names=(*names, *[""] * (len(rows[0]) - len(names) if rows else 0)))


def _first_of_words(lines: Iterator[Header], top: str, dialect: Dialect, file: File) -> Header:
    """The line that holds the named columns, or else the first line of words that the rows fit under."""
    selection = dialect.selection
    named, widest, comments, tried = selection.named - file.folders.keys(), 0, set[int](), list[Any]()
    for line in lines:
        # A header is wider than any line with a number above it: otherwise it could be one row among rows.
        # A comment may be wider, but one just as wide could be a header of years.
        filled, width = sum(map(bool, line.names)), _width(line.names)
        if not are_words(line.names):
            is_comment = line.names[0].startswith(("# ", "##"))
            comments |= {filled} if is_comment else set()
            widest = widest if is_comment else max(widest, filled)
            continue
        if filled <= widest or filled in comments:
            continue
        fits = filled > 1 and sum(not _width(row) <= width <= len(row) for row in _rows(top, line)) < 2
        tried.append((bool(named) and named <= set(line.names), fits, filled > 1, -len(tried), line))
        if tried[-1][0] or (fits and not named):
            break
    if not tried:
        raise InputError(
            f"{file} has no header that names its columns in words, and a row must not become names in a "
            'release. List them, as in `names=["age", "1990"]`, with `skip_rows` for any lines above the rows.'
        )
    # If the rows fit under none, reading them under the likeliest gives the refusal that names the cause.
    has_named, header = max(tried)[0], Header(*max(tried)[-1])
    if not selection.lenient and (selection.strict or not (has_named or dialect.skip_rows is not None)):
        _refuse_more_headers(header, _rows(top, header)[:10], file)
    return header


def _refuse_more_headers(header: Header, rows: list[list[str]], file: File) -> None:
    """Refuse lines of words above the numbers, such as units or a survey's questions."""
    above = list(takewhile(lambda row: not are_numbers(row).any(), rows))
    if 0 < len(above) < len(rows):
        pairs = zip(above[0], are_numbers(rows[len(above)]), strict=False)
        is_word = [cell.strip() not in MISSING for cell, is_number in pairs if is_number]
        if sum(is_word) >= max(2, len(is_word) / 2):
            lines = header.text.count("\n") + len(above)
            raise InputError(
                f"{file} has more than one line of words above its numbers, such as a title or a row of units. "
                f"Pass over them all with `skip_rows={lines}`, and list the columns with `names`."
            )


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
