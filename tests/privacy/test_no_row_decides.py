"""Replace one row or unit of a table that is written correctly, and read both tables with the real readers.

Unless one is refused, the columns, the ignored columns, n and the values of all other rows are the same.
"""

import datetime
import gzip
import random
from collections import Counter
from decimal import Decimal
from urllib.parse import quote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dppca_spark as dp
from dppca_spark.options import Reading
from dppca_spark.tables.layout import Selection
from dppca_spark.tables.opening import open_table

# fmt: off
WORDS = ["A. Person", "declined", "a diagnosis", "a", "b", "id", "x,y", "x;y", "x\ty", "é", "sep=;", "```", "#"]
NUMBERS = ["7", "2019", "1.5", "1,5", "1.234", "1,234", "$-", "1e999", "true", "1.5 kg"]
LONG = [f"1.{'1' * 900},5", f"1,{'1' * 900};5"]
MARKS = ["", " ", "NA", '"', '""', "\\", '\\"', "\n", "\r", "\0", "\ufeff", "ÿþ", "\x1a", "Total", "," * 40]
FORGERIES = [f"{lead}\n{mark.join('1234')}\n{mark.join('567')}" for lead in ("x", '"') for mark in ",;\t "]
OBJECTS = [None, np.nan, 7, 1.5, True, 2**70, Decimal("1.5"), np.float16(1), "word", b"x", [1.0], [None], {}]
OBJECTS += [datetime.date(2020, 1, 2), 1j]
WARDS = ["psych", "1.5", "2020-01-02", "__HIVE_DEFAULT_PARTITION__", "a/b=c", "true"]
# fmt: on


def read(table, reading, selection, engine="local"):
    """What a release shows without noise, and each person's rows. None if the table is refused."""
    try:
        backend, layout = open_table(table, Reading(**reading), Selection(private=True, **selection), engine)

        def scan(batches, _):
            for batch in batches:
                ids = map(tuple, layout.ids(batch).tolist()) if layout.unit else [None] * len(batch)
                yield {"rows": list(zip(ids, layout.rows(batch).tolist(), strict=True))}

        records = backend.fold(scan, layout.reads).get("rows", [])
    except dp.DPPCAError:
        return None
    if layout.unit:
        records = [(one, [row for key, row in records if key == one]) for one in dict(records)]
    return (layout.columns, layout.facts(), len(records)), Counter(map(repr, records))


def assert_neighbors(pairs, least):
    """`least` of the pairs must be read, so that refusing everything does not pass."""
    compared = 0
    for case, one, other in pairs:
        if one and other:
            compared += 1
            assert one[0] == other[0], case
            assert (one[1] - other[1]).total() <= 1 and (other[1] - one[1]).total() <= 1, case
    assert compared >= least


def draw_selection(draw, features, by_unit):
    selection = {"unit": "id"} if by_unit else {}
    selection |= draw.choice([{}, {"on_invalid": "skip"}, {"on_invalid": "fill"}, {"on_invalid": "fill"}])
    return selection | ({"columns": tuple(features)} if draw.random() < (0.7 if by_unit else 0.3) else {})


def draw_victims(draw, count, by_unit):
    """The rows to replace, and every row's ID. A unit may hold nearly all rows."""
    size = draw.choice([1, 3, count - 2]) if by_unit else 1
    first = draw.choice([0, 0, draw.randrange(count - size + 1), count - size])
    victims = range(first, first + size)
    return victims, ["victim" if row in victims else f"u{row}" for row in range(count)]


def draw_dialect(draw, names):
    """A function that writes rows correctly, the options to read them with, and the columns' names."""
    mark, end = draw.choice(",,;;\t| "), draw.choice(["\n", "\r\n", "\r"])
    encoding = draw.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"])
    quoting = draw.choice(["minimal", "minimal", "all", "backslash"])
    style = draw.choice(["plain", "plain", "units", "units", "years", "none", "index"])
    top = draw.choice(["", "", "", "Report", "Who" + mark * len(names), f"sep={mark}", "# By HR, 2024"])
    after_header, after_row = draw.choice([("", "")] * 3 + [(mark, mark)] * 2 + [("", mark), (mark, "")])
    pack = draw.choice([bytes, bytes, gzip.compress])
    reading = {"delimiter": mark} if mark == " " or style == "none" else {}
    reading |= {"escape": "backslash"} if quoting == "backslash" and draw.random() < 0.5 else {}
    renamed = {"units": {"a": "a, kg", "b": "b, m"}, "years": {"a": "2019", "b": "2020"}}.get(style, {})
    names = [renamed.get(name, name) for name in names]
    if style in ("years", "none"):
        reading |= {"skip_rows": int(bool(top))} | ({"names": names} if style == "none" else {})

    def cell(text):
        if quoting != "all" and not set(text) & {mark, '"', "\r", "\n"} and (text or len(names) > 1):
            return text
        if quoting == "backslash":
            return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
        return '"' + text.replace('"', '""') + '"'

    def write(rows):
        header = [[""] * (style == "index") + names] * (style != "none")
        rows = [[str(place)] * (style == "index") + row for place, row in enumerate(rows)]
        lines = [top] * bool(top) + [mark.join(map(cell, row)) + after_header for row in header]
        lines += [mark.join(map(cell, row)) + after_row for row in rows]
        return pack("".join(line + end for line in lines).encode(encoding, "replace"))

    return write, reading, names, "," if mark == ";" else "."


def text_pair(seed, path, by_unit):
    draw = random.Random(seed)
    columns = draw.choice(
        [["a"], ["a", "b"], ["a", "b"], ["note", "a", "b"], ["a", "b", "empty"], ["a", "b", ""]]
    )
    write, reading, names, point = draw_dialect(draw, columns + ["id"] * by_unit)
    count, digits = draw.choice([4, 12, 30]), draw.choice([0, 1, 2, 3])
    victims, ids = draw_victims(draw, count, by_unit)
    selection = draw_selection(
        draw, [n for n, c in zip(names, columns, strict=False) if c in ("a", "b")], by_unit
    )

    def usual(column):
        number = f"{draw.uniform(1, 99):.{digits}f}".replace(".", point)
        return {"note": "fine", "empty": "", "": ""}.get(column, number)

    rows = [[*map(usual, columns), *[ids[row]] * by_unit] for row in range(count)]
    tables = [rows]
    for pool in (WORDS, NUMBERS, LONG, MARKS + FORGERIES, WORDS + NUMBERS + MARKS):
        changed = list(rows)
        for row in victims:
            cells = [draw.choice(pool) if draw.random() < 0.9 else usual(column) for column in columns]
            # Unless invalid rows may stay, a line of empty cells is a blank line, and no row.
            if "".join(cells).strip(" \r\n\ufeff") or by_unit or set(selection) - {"columns"}:
                changed[row] = cells + ["victim"] * by_unit
        tables.append(changed)
    results = []
    for table in tables:
        path.write_bytes(write(table))
        results.append(read(str(path), reading, selection))
    for table, result in zip(tables[1:], results[1:], strict=True):
        yield (seed, write(table)[:300], reading, selection), results[0], result


@pytest.mark.parametrize("by_unit", [False, True])
def test_text_in_every_dialect(tmp_path, by_unit):
    pairs = (pair for seed in range(50) for pair in text_pair(seed, tmp_path / "t.csv", by_unit))
    assert_neighbors(pairs, least=40)


def pandas_pair(seed, by_unit):
    draw = random.Random(seed)
    victims, ids = draw_victims(draw, 12, by_unit)
    usual = draw.choice(
        [None, None, "word", 2049, Decimal("0.1"), [None], [2049.0], datetime.date(2020, 1, 1)]
    )
    selection = draw_selection(draw, ["a", "x"], by_unit)

    def frame(cell):
        cells = pd.Series([cell if row in victims else usual for row in range(12)], dtype=object)
        return pd.DataFrame({"a": np.arange(12.0), "x": cells, "id": ids})

    first = read(frame(usual), {}, selection)
    for cell in draw.sample(OBJECTS, 5):
        yield (seed, usual, cell, selection), first, read(frame(cell), {}, selection)


@pytest.mark.parametrize("by_unit", [False, True])
def test_pandas_object_columns(by_unit):
    assert_neighbors((pair for seed in range(60) for pair in pandas_pair(seed, by_unit)), least=30)


@pytest.mark.parametrize("options", [{}, {"on_invalid": "fill"}, {"where": "a >= 0"}])
def test_one_persons_many_cells_do_not_bring_a_column_into_the_release(options, tmp_path):
    cells = pd.Series([5.0] * 10 + [None] * 2, dtype=object)
    frame = pd.DataFrame({"a": np.arange(12.0), "b": 1.0, "dose": cells, "id": [*"7777777777", "8", "9"]})
    frame.loc[0, "id"] = "07"
    frame.to_csv(tmp_path / "t.csv", index=False)
    for table in (frame, tmp_path / "t.csv")[: 1 if "where" in options else 2]:
        with pytest.raises(dp.InputError, match='"dose"'):
            dp.fit(
                table, privacy_unit="id", epsilon=1, engine=None if "where" in options else "local", **options
            )


def test_one_person_has_one_vote_on_an_arrays_length():
    ids, arrays = ["7", "07", "7.0", "7e0", "7.", "1", "2", "3"], [[1.0]] * 5 + [[1.0, 2.0]] * 3
    shown, _ = read(pa.table({"id": ids, "v": arrays}), {}, {"unit": "id", "on_invalid": "skip"})
    assert shown[0] == ["v[0]", "v[1]"]


def parquet_pair(seed, hostile, folder, selection, reading, engine):
    victims, ids = draw_victims(random.Random(seed), 6, "unit" in selection)
    results = []
    for ward in ("3", hostile):
        wards = np.array([ward if row in victims else str(3 + row % 2) for row in range(6)])
        table, root = pa.table({"a": np.arange(6.0), "id": ids}), folder / f"{seed}-{len(results)}"
        for value in set(wards):
            (part := root / f"ward={quote(value, safe='')}").mkdir(parents=True)
            pq.write_table(table.filter(pa.array(wards == value)), part / "part.parquet")
        results.append(read(str(root), reading, selection, engine))
    return (seed, hostile, selection), *results


@pytest.mark.parametrize("by_unit", [False, True])
def test_partitioned_parquet(tmp_path, by_unit):
    selections = [draw_selection(random.Random(seed), ["a", "ward"], by_unit) for seed in range(20)]
    pairs = (
        parquet_pair(seed, WARDS[seed % len(WARDS)], tmp_path, selection, {}, "local")
        for seed, selection in enumerate(selections)
    )
    assert_neighbors(pairs, least=10)


@pytest.mark.parametrize("selection", [{}, {"unit": "id"}])
def test_partitioned_parquet_through_sparks_reader(spark, tmp_path, selection):
    reading = {"format": "parquet", "reader_options": {"mergeSchema": "true"}}
    assert_neighbors([parquet_pair(0, "psych", tmp_path, selection, reading, "spark")], least=1)


@pytest.mark.parametrize("estimator", ["kendall", "classical", "robust"])
def test_a_callers_numpy_settings_do_not_let_a_tiny_cell_raise(estimator):
    rows = np.random.default_rng(0).normal(size=(2000, 3))
    rows[7, 1] = 5e-324
    with np.errstate(all="raise"):
        assert dp.fit(rows, estimator=estimator, standardize=True, epsilon=4, neighbors="replace").n == 2000
