"""CSV as people save it gives the clean file's result, or a refusal that names the cause."""

import bz2
import csv
import gzip
import re
import traceback

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp

pytestmark = pytest.mark.filterwarnings("ignore::dppca_spark.errors.DPPCAWarning")

MARKER = "s3cr3t"
CLEAN = "name,pay,größe,on\nZoë,52000,1.72,true\nAl,980,-0.5,false\nLi,1250000,1.655,true\n"
ROWS = CLEAN.partition("\n")[2]
TABLE = {"pay": [52000.0, 980.0, 1250000.0], "größe": [1.72, -0.5, 1.655], "on": [1.0, 0.0, 1.0]}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
NUMBERS = {"a": [1.5, 3, 5], "b": [2, 4, 6]}
READING = ("delimiter", "encoding", "decimal", "skip_rows", "names", "escape")


@pytest.fixture
def read(tmp_path):
    """The numeric columns of a file, as a fit chooses them and as its scoring reads them."""

    def read(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        release = dp.fit(path, k=1, method="covariance", engine="local", **options)
        reading = {key: value for key, value in options.items() if key in READING}
        return release.transform(path, engine="local", **reading).select(release.columns).to_pydict()

    return read


SAVED = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "decomposed header": CLEAN.replace("ö", "o\u0308"),
    "gzip": gzip.compress(CLEAN[:30].encode()) + gzip.compress(CLEAN[30:].encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("52000", "52.000").replace("1250000", "1.250.000"),
    "thousands commas": CLEAN.replace("52000", '"52,000"').replace("1250000", '"1,250,000"'),
    "all quoted": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "padded quotes": '"' + CLEAN.strip().replace(",", '" , "').replace("\n", '"\n"') + '"',
    "padded cells": CLEAN.replace(",", ",  "),
    "bare quotes": CLEAN.replace("Zoë", '5" disk').replace("Al", '"Big" Al').replace("Li", '"x\ny, z"'),
    "sep line": "sep=;\n" + EUROPEAN,
    "title": 'Payroll,,,\n,,,\n"A 5"" note",,,\nYear,2024,,\n' + CLEAN,
    "title with a comma": "Payroll, 2024\n\n" + EUROPEAN,
    "title of words with a comma": "Payroll, by person\n" + CLEAN,
    "comments": "# Exported: 2025-01-17\n# a, b, c, d, e, 2024\n" + "# note\n" * 60 + CLEAN,
    "group names": "Who,Values,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\nAl", "\n\n   \n,,,\nAl") + ",,,\n,\n\n",
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "trailing delimiters below the header": "name,pay,größe,on\n" + ROWS.replace("\n", ",\n"),
    "trailing delimiter in the header": "name,pay,größe,on,\n" + ROWS,
    "bare commas above semicolons": ",,,\n" + EUROPEAN,
    "hive": CLEAN.replace(",", "\x01"),
    "tabs after the commas": CLEAN.replace(",", ",\t"),
    "end-of-file mark": CLEAN + "\x1a",
    "saved index": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "semicolon in brackets in a name": CLEAN.replace("name", "sex (1=m; 2=f)"),
    "semicolon in a name": CLEAN.replace("name", "sex: 1=m; 2=f"),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_table(read, way):
    assert read(SAVED[way]) == TABLE


REFUSED = {
    "no header": (f"{MARKER},1,2\nb,3,4\nc,5,6\n", "no header"),
    "no header and missing cells": (f"{MARKER},NA\nb,3\nc,5\n", "no header"),
    "no header, and a later row of words": (f"1,2\n3,4\n{MARKER},x\n5,6\n7,8\n", "no header"),
    "years, and a row of words": (f"who,2019,2020\n{MARKER},x,y\nb,5,6\n", "no header"),
    "header one short": (f"a,b\n{MARKER},1,2\nr2,3,4\n", "no name"),
    "title as wide as the table": ("Sales, May 2024\n\na,b\n1,2\n3,4\n", "skip_rows"),
    "row of units": ("a,b,c\n-,cm,cm\n" + "1,2.5,7\n" * 40, "units.*skip_rows=2"),
    "three header lines": (f"a,b\nWhy?,{MARKER}\nkey:a,key:b\n" + "1,2\n" * 40, "skip_rows=3"),
    "spaces for a delimiter": ("a b\n1 234\n2 345\n", "delimiter"),
    "repeated name": ("a,b, a\n1,2,3\n4,5,6\n", "repeats a name"),
    "long row": (CLEAN.replace("Al,", f"Al,{MARKER},"), "4 cells"),
    "value without a name": ("a,b,\n" + "1,2,\n" * 200 + f"1,2,{MARKER}\n", "Column 3 .* no name"),
    "open quote": (f'a,b\n1,x\n2,"{MARKER}\n3,y\n', "not closed"),
    "two open quotes": (f'a,b\n1,x\n2,"{MARKER}\n3,"y\n4,z\n', "not closed"),
    "backslashed cell that poses as rows": (f'a,b\n1,x\n2,"\\"\n3,{MARKER}\n4,z"\n', "escape"),
    "stray word": (CLEAN.replace("980", MARKER), '"pay" holds both'),
    "one value": ("a,b\n1,\n2,7\n3,\n", '"b" holds hardly any'),
    "amounts": ("a,b\n1,2.5 kg\n2,$2k\n", '"b" holds amounts'),
    "no rows": ("a,b\n", "no rows"),
    "totals row": (CLEAN + "Total,1302980,2.875,2\n", "last row"),
    "repeated header": (CLEAN.encode("utf-8-sig") * 2, "repeats its header"),
    "decimals or thousands": ("a;b\n1.234;1,5\n5.678;2\n", '"a".*decimal'),
    "both decimal marks": ("a;b\n1.5;1,5\n2.5;2,5\n", '"b".*decimal'),
    "decimal commas between commas": ('a,b\n1,"1,5"\n2,"2,5"\n', '"b".*decimal'),
    "cut gzip": (gzip.compress(CLEAN.encode() * 50)[:-20], "to its end"),
    "latin-1": (f"{CLEAN}é{MARKER},1,2,true\n".encode("latin-1"), "encoding"),
    "workbook": (b"PK\x03\x04" + MARKER.encode(), "workbook"),
    "json": (f'{{"a": "{MARKER}", "b": 1}}\n', "JSON"),
    "spss": (b"$FL2@(#) IBM SPSS STATISTICS " + MARKER.encode(), "SPSS.*read_spss"),
    "sas": (bytes(12) + b"\xc2\xea\x81\x60\xb3\x14", "SAS.*read_sas"),
    "no bytes": ("", "is empty"),
    "blank lines": ("\n \n", "is empty"),
    "long line": ("a,b\n1,2\n" + "," * 25_000_000 + "\n3,4\n", "16 MB"),
    "many cells": ("a,b\n1,2" + "," * 100_000 + "\n3,4\n", "65,536 cells"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_unclear_file_is_refused_with_its_cause_and_without_a_cell(read, fault, capfd):
    content, cause = REFUSED[fault]
    with pytest.raises(dp.InputError, match=cause) as caught:
        read(content)
    assert MARKER not in "".join([*traceback.format_exception(caught.value), *capfd.readouterr()])


@pytest.mark.parametrize("version", [114, 118])
def test_stata_file_is_named(tmp_path, version):
    pd.DataFrame(NUMBERS).to_stata(tmp_path / "t.dta", version=version)
    with pytest.raises(dp.InputError, match="Stata"):
        dp.fit(tmp_path / "t.dta", epsilon=1, engine="local")


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("1.5,2\n3,4\n5,6\n", {"names": ["a", "b"]}),
        ("x,y\n1.5,2,\n3,4,\n5,6,\n", {"names": ["a", "b"], "skip_rows": 1}),
        ("1,5;2\n3;4\n5;6\n", {"names": ["a", "b"], "delimiter": ";"}),
        ("x,y\n\na,b\n1.5,2\n3,4\n5,6\n", {"skip_rows": 2}),
        ("Sales, May\na,b\n1.5,2\n3,4\n5,6\n", {"columns": ["a", "b"]}),
        ("a;b\n1,500;2\n3;4\n5;6\n", {"decimal": "comma"}),
        ("   a   b\n 1.5   2\n   3   4\n   5   6\n", {"delimiter": "whitespace"}),
        (
            '"a" "b"\n"1" 1.5 2\n"2" 3 4\n"3" 5 6\n',
            {"delimiter": "space", "skip_rows": 1, "names": ["rownames", "a", "b"]},
        ),
        ("a:b\n1.5:2\n3:4\n5:6\n", {"delimiter": ":"}),
        ("a,b,c\n1.5,2,вес\n3,4,x\n5,6,y\n".encode("cp1251"), {"encoding": "cp1251"}),
        ('a,b,c\n1.5,2,"said \\"yes\\", so"\n3,4,"ends, \\\\"\n5,6,"\\"\n7,8,9"\n', {"escape": "backslash"}),
        ('a,b,c\n1.5,2,"C:\\"\n3,4,5" disk\n5,6,x\n', {"escape": "quote"}),
    ],
)
def test_options_settle_what_a_file_leaves_open(read, content, options):
    assert read(content, **options) == NUMBERS


def test_excels_plain_csv_is_fitted_if_its_accents_are_in_unused_columns(tmp_path):
    path = tmp_path / "t.csv"
    path.write_bytes("Müller AG\n\nname,a,b\nZoë,1.5,2\nRené,3,4\nÅ,5,6\n".encode("cp1252"))
    for options in ({}, {"columns": ["a", "b"]}):
        release = dp.fit(path, k=1, method="covariance", engine="local", **options)
        assert release.center == pytest.approx(pd.DataFrame(NUMBERS).mean().to_numpy())
    with pytest.raises(dp.InputError, match=r'"name".*encoding'):
        release.transform(path, engine="local")
    assert release.transform(path, engine="local", encoding="cp1252")["name"][0].as_py() == "Zoë"


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("€5", {}),
        ("1\xa0234", {}),
        ("–5", {"columns": ["a", "c"], "decimal": "point"}),
        ("Zoë", {"privacy_unit": "c"}),
        ("Zoë", {"categories": {"c": ["Zoë"]}}),
    ],
)
def test_bytes_that_are_not_utf8_are_refused_in_a_column_that_would_be_used(tmp_path, cell, options):
    path = tmp_path / "t.csv"
    path.write_bytes(f"a,b,c\n1,2,{cell}\n3,4,{cell}0\n5,6,{cell}1\n".encode("cp1252"))
    with pytest.raises(dp.InputError, match=r'"c".*encoding'):
        dp.fit(path, k=1, method="covariance", on_invalid="fill", engine="local", **options)


def test_commas_in_names_do_not_mislead(read):
    assert read("w, kg;h, m\n1,5;2,5\n3,5;4,5\n") == {"w, kg": [1.5, 3.5], "h, m": [2.5, 4.5]}


@pytest.mark.parametrize(
    ("content", "skip_rows"),
    [
        (f"who,age\n{MARKER},41\nb,52\nc,63\n", 1),
        (f"{MARKER},NA\nb,52\nc,63\n", 0),
        (f"who,pay\n{MARKER},2000\nb,900\nc,4100\n", 1),
        (f"{MARKER},1985,2010\nb,1990,2012\nc,1970,\n", 0),
        ("".join(",".join(map(str, range(first, first + 12))) + "\n" for first in (0, 12, 24)), 0),
    ],
)
def test_skipping_lines_never_makes_a_row_the_header(read, content, skip_rows):
    with pytest.raises(dp.InputError, match="names") as caught:
        read(content, skip_rows=skip_rows)
    assert MARKER not in str(caught.value)


SPELLINGS = [
    ("point", 1234.5, ["1234.5", " +1234.50 ", "1,234.5", "1 234.5", "1’234.5", "1.2345E+03", "$1,234.50"]),
    ("point", 1234.5, ["USD 1,234.50", "1234.5 EUR", "Rs. 1,234.50", "1,234.5円", '="1234.5"', "'1234.5"]),
    ("comma", 1234.5, ["1234,5", "1.234,5", "1\u202f234,50 €", "1,2345e3", "１２３４，５", "R$ 1.234,50"]),
    ("point", -0.5, ["-.5", "−0.5", "(0.5)", "0.5-", "-50%", "-50 %", "($0.50)", "-$0.5", "$ (0.50)"]),
    ("point", 0.0, [" $-   ", "$ -", " -   ", " - ", " -   € ", "false", " FALSE"]),
    ("point", 1234567.0, ["1,234,567", "12,34,567", "1234567."]),
    (
        "point",
        None,
        ["", "NA", "?", "-", "nan", "inf", "1,5", "1.2.3", "0x10", "--1", "1-2", "$1.5M", "CAD1"],
    ),
    ("comma", None, ["1.5", "12.34,5", "0.123", "1,2,3", "31.01.2024", "about 3"]),
]


@pytest.mark.parametrize(("decimal", "value", "spellings"), SPELLINGS)
def test_spellings_of_a_number(tmp_path, decimal, value, spellings):
    release = dp.fit(pd.DataFrame(NUMBERS), k=1, method="covariance")
    for cells in (spellings, spellings[:1]):
        with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=";").writerows([("a", "b"), *((cell, 1) for cell in cells)])
        scored = release.transform(tmp_path / "t.csv", "fill", engine="local", decimal=decimal)
        assert scored["a"].to_pylist() == [value] * len(cells)


@pytest.mark.parametrize("cell", ["E11.9", "<=50K", "20-29", "2024-01-05", "12 Main St", "9.30 am", "3rd"])
def test_codes_dates_and_bands_are_text(read, cell):
    assert read(f"a,b,c\n1.5,2,{cell}\n3,4,{cell}\n5,6,{cell}\n") == NUMBERS


def test_floats_and_quoted_line_breaks_survive_the_cuts_between_blocks(tmp_path):
    rows = np.random.default_rng(0).normal(size=(9000, 2)) * 1e5
    table = pd.DataFrame(rows, columns=["a", "b"]).assign(note='say "a,\n' * 120)
    table.to_csv(tmp_path / "t.csv", index=False)
    scored = dp.fit(table, k=1, method="covariance").transform(tmp_path / "t.csv", engine="local")
    assert scored.drop_columns("pc1").to_pydict() == table.to_dict("list")


def test_files_in_different_dialects_and_column_orders_are_one_table(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1.5,2\n")
    (tmp_path / "2.csv").write_text("Export\nb\ta\n4\t3\n6\t5\n")
    release = dp.fit(tmp_path, k=1, method="covariance", engine="local")
    assert release.center == pytest.approx(pd.DataFrame(NUMBERS).mean().to_numpy())
    (tmp_path / "3.csv").write_text("a,b\n1,2\n1,2,3\n")
    with pytest.raises(dp.InputError, match=re.escape("3.csv")):
        dp.fit(tmp_path, k=1, method="covariance", engine="local")


@pytest.mark.parametrize("rows", ["", "1,2\n", '"1,5",2\n', "1,2\na,b\n", "x,y\n1,2\n", "1,2\nTotal,6\n"])
def test_no_cell_causes_a_refusal_with_named_columns_and_a_private_count(tmp_path, rows):
    (tmp_path / "t.csv").write_text("a,b\n" + rows)
    with pytest.raises(dp.NotReady):
        dp.fit(tmp_path / "t.csv", k=1, columns=["a", "b"], epsilon=1, engine="local")
