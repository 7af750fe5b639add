"""Write a table as CSV, as Parquet or to a catalog: whole or not at all, and never over an input or a ledger."""

from __future__ import annotations

import csv
import io
import json
import os
import posixpath
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from pyarrow import fs

from dppca_spark import files
from dppca_spark.errors import InputError, OptionError
from dppca_spark.tables import cells, memory
from dppca_spark.tables.cells import Stream
from dppca_spark.tables.keys import matches
from dppca_spark.tables.layout import Selection
from dppca_spark.tables.listing import WILDCARD, Listing, Source, is_input, list_files, parents
from dppca_spark.tables.opening import spark
from dppca_spark.tables.parquet import open_parquet

SPARK_PART = re.compile(r"\.?(part-.*\.parquet|_SUCCESS|_(started|committed)_\w+)(\.crc)?|\.DS_Store")
_FORMULA = r"^([\t\r]|\s*[-+=@＝＋－＠])"
_SIGNED_NUMBER = r"^ *[-+]([$€£]?[\d.,][\d.,' \x{a0}\x{202f}]*([eE][-+]?\d+)?[%€]?)? *$"


def check_table_output(output: str, overwrite: bool, engine: str | None, source: Any) -> str | None:
    """Refuse, before the run, an output that cannot be written. Returns the engine that can write it."""
    place = Source.of(output)
    if is_input(source) and _overlaps(place, Source.of(source)):
        raise InputError(f"The output {place} is the input, holds it or lies in it. Choose another place.")
    _check_place(place, overwrite)
    if place.openable and not place.format:
        return engine
    if engine == "local":
        raise OptionError(f'Writing to {place} needs Spark. Use `engine="spark"`.')
    return "spark"


def write_table(table: Any, output: str, overwrite: bool) -> None:
    """CSV to a .csv path, a catalog table to table:name, and Parquet otherwise."""
    place = Source.of(output)
    is_folder = _check_place(place, overwrite)
    if not isinstance(table, Stream) and memory.table_kind(table) != "spark":
        table = memory.as_stream(table, Selection(columns=()))
    if isinstance(table, Stream) and (place.format or not place.openable):
        table = spark().of_stream(table, None, Selection(), table.schema.names).frame
    if isinstance(table, Stream) and not is_folder:
        _write_file(table, table.schema.names, place.name, overwrite, _is_csv(place))
    elif isinstance(table, Stream):
        with _beside(place, replaces=True) as draft:
            _write_file(table, table.schema.names, place.beside(draft), False, _is_csv(place))
    elif _is_csv(place):
        # The driver joins Spark's parts into one file.
        with _beside(place, replaces=False) as draft:
            numbered = table.toDF(*(f"c{place}" for place in range(len(table.columns))))
            spark().write_parts(numbered, place.beside(draft))
            found = list_files(place.beside(draft))
            parts = Listing(found.filesystem, tuple(sorted(found.files, key=lambda f: (len(f.path), f.path))))
            joined = open_parquet(parts, Selection(), None, False)
            _write_file(joined, table.columns, place.name, overwrite, True)
    elif place.scheme == "file" and not place.format:
        with _beside(place, replaces=True) as draft:
            spark().write_parts(table, place.beside(draft))
    else:
        spark().write_in_place(table, place, overwrite)


def _is_csv(output: Source) -> bool:
    return output.kind == "path" and output.format is None and output.name.lower().endswith(".csv")


def _check_place(output: Source, overwrite: bool) -> bool:
    """Whether it is an existing folder. What only Spark can open is checked when Spark writes it."""
    if output.kind == "jdbc" or (_is_csv(output) and not output.openable):
        raise OptionError(f"Cannot write to {output}. Write Parquet, a local CSV file, or a table:.")
    if output.format or not output.openable:
        return False
    filesystem, path = files.locate(output.name)
    path = os.path.realpath(path) if output.scheme == "file" else path
    for above in (path, *parents(path)):
        with suppress(OSError):
            if filesystem.get_file_info(f"{above}/dppca_ledger=accounts").type == fs.FileType.Directory:
                raise InputError(f"The output {output} is a ledger or part of one. Choose another place.")
    names = files.names_in(output.name)
    if names is None:
        files.check_writable(output.name.rstrip("/"), overwrite)
    elif not overwrite:
        raise InputError(f"The output {output} exists. Pass `overwrite=True` to replace it.")
    elif not all(map(SPARK_PART.fullmatch, names)):
        raise InputError(f"The output {output} is a folder with other files in it, so it is not replaced.")
    return names is not None


def _overlaps(output: Source, source: Source) -> bool:
    if {output.kind, source.kind} != {"path"}:
        return len({str(one).replace("`", "").lower().partition("@")[0] for one in (output, source)}) == 1
    target, origin = files.canonical(output.name), files.canonical(source.name)
    if WILDCARD.search(source.name) and source.openable:
        with suppress(InputError):
            paths = [files.canonical(source.beside(file.path)) for file in list_files(source.name).files]
            if any(path.startswith(target) for path in paths):
                return True
    return target.startswith(origin) or origin.startswith(target)


@contextmanager
def _beside(output: Source, replaces: bool) -> Iterator[str]:
    """A path in a new folder that only this user may enter. It `replaces` the output if all goes well."""
    filesystem, path = files.locate(output.name)
    local = output.scheme == "file"
    path = os.path.realpath(path) if local else path  # Write through a symbolic link, not over it.
    folder = posixpath.join(posixpath.dirname(path), f".dppca-{secrets.token_hex(8)}.tmp")
    with files.refusing("write", output.name):
        try:
            if local:
                os.mkdir(folder, 0o700)
            yield f"{folder}/draft"
            if replaces and filesystem.get_file_info(path).type != fs.FileType.NotFound:
                # Only a file can replace a file in one step. An object store's folder cannot be moved at all.
                filesystem.move(path, f"{folder}/old") if local else filesystem.delete_dir(path)
            if replaces:
                filesystem.move(f"{folder}/draft", path)
        finally:
            if os.path.exists(f"{folder}/old") and not os.path.exists(path):
                os.rename(f"{folder}/old", path)
            with suppress(OSError):
                filesystem.delete_dir(folder)


def _write_file(table: Stream, names: Sequence[str], path: str, overwrite: bool, as_csv: bool) -> None:
    with files.draft(path.rstrip("/"), overwrite) as file:
        if as_csv:
            header = io.StringIO()
            csv.writer(header, lineterminator="\n").writerow(_for_csv(pa.array(names)).to_pylist())
            file.write(header.getvalue().encode())
            for batch in table.batches(table.schema.names):
                plain = pa.record_batch(list(map(_for_csv, batch.columns)), table.schema.names)
                pyarrow.csv.write_csv(plain, file, pyarrow.csv.WriteOptions(include_header=False))
        else:
            with pq.ParquetWriter(file, table.schema) as writer:
                for batch in table.batches(table.schema.names):
                    writer.write_batch(pa.record_batch(batch.columns, schema=table.schema))
        table.check_unchanged()


def _for_csv(column: pa.Array) -> pa.Array:
    """Arrays as JSON, bytes as hexadecimal, and an apostrophe before text that a spreadsheet would run."""
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    kind = cells.type_name(column.type)
    if kind in (*cells.NUMERIC, "date", "timestamp"):
        return column.cast(pa.float32()) if pa.types.is_float16(column.type) else column
    text = column if kind == "text" else pa.array(map(_spelled, column.to_pylist()), pa.string())
    text = text.cast(pa.string())
    runs = matches(text, _FORMULA) & ~matches(text, _SIGNED_NUMBER)
    return pc.if_else(pa.array(runs), pc.binary_join_element_wise("'", text, ""), text)


def _spelled(value: Any) -> str | None:
    if isinstance(value, dict) and list(value) == cells.VECTOR_FIELDS:
        stored = dict(zip(value["indices"] or (), value["values"], strict=False))
        value = value["values"] if value["type"] else [stored.get(at, 0.0) for at in range(value["size"])]
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_spelled)
    return None if value is None else value.hex() if isinstance(value, bytes) else str(value)
