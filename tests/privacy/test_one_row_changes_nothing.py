"""One more row, also in a file of its own, gives the same names, types and people, or a refusal that costs nothing."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp

ROWS = 6000
TABLE = pd.DataFrame({"a": np.arange(ROWS) % 9, "b": np.arange(ROWS) % 7})


def shown(table, **options):
    release = dp.fit(table, epsilon=5, **options)
    return release.columns, release.types, round(release.n, -3)


@pytest.mark.parametrize(
    ("labels", "odd"), [([Decimal("0.5"), Decimal("2.5")], Decimal("0.12345")), ([4006381333931, 7], np.nan)]
)
def test_one_cell_changes_neither_the_spelling_of_found_labels_nor_a_type(labels, odd):
    table = TABLE.assign(code=labels * (ROWS // 2))
    other = pd.concat([table, pd.DataFrame({"a": [np.nan], "b": 0.5, "code": [odd]})])
    options = {"columns": ["a", "b"], "categories": ["code"]}
    assert shown(table, **options) == shown(other, **options)
    assert {f"code={label}" for label in labels} < set(shown(other, **options)[0])


def test_one_cell_of_a_list_changes_no_type():
    rows = TABLE.to_numpy().tolist()
    assert shown(rows) == shown([*rows, [1, 2.5]])


@pytest.mark.parametrize(
    ("usual", "one_row", "options"),
    [
        (None, lambda row: row.assign(c=2.5), {}),
        (1.0, lambda row: row.assign(c=2.5).set_index("c"), {}),
        (np.float32(0.1), lambda row: row.assign(c=2.5), {"categories": ["c"]}),
    ],
    ids=["gives a type", "makes an index", "widens a label"],
)
def test_a_parquet_file_of_one_row_cannot_change_the_columns(tmp_path, usual, one_row, options):
    TABLE.assign(c=usual).to_parquet(tmp_path / "0.parquet")
    one_row(TABLE[:1]).to_parquet(tmp_path / "1.parquet")
    with pytest.raises(dp.InputError, match='"c"'):
        shown(tmp_path, **options)


def test_one_decimal_comma_does_not_decide_who_is_one_person(tmp_path):
    lines = ["a;b;id", *(f"{n % 9};{n % 7};{n // 2}{',0' * (n % 2)}" for n in range(ROWS))]
    for name, more in (("first.csv", []), ("second.csv", ["1,5;2;-1"])):
        (tmp_path / name).write_text("\n".join(lines + more))
        assert shown(tmp_path / name, columns=["a", "b"], privacy_unit="id")[2] == ROWS // 2


def test_a_csv_file_of_one_row_cannot_decide_the_decimal_mark_of_the_others(tmp_path):
    (TABLE + 0.5).to_csv(tmp_path / "1.csv", sep=";", decimal=",", index=False)
    TABLE[:1].to_csv(tmp_path / "0.csv", index=False)
    with pytest.raises(dp.InputError, match="decimal"):
        shown(tmp_path, columns=["a", "b"])


def test_a_bad_amount_in_long_form_is_refused_before_the_charge(tmp_path):
    ledger = dp.Ledger.init(tmp_path / "ledger.json", epsilon=5)
    sales = TABLE.assign(id=range(ROWS), b=np.r_[np.nan, np.ones(ROWS - 1)])
    with pytest.raises(dp.InputError):
        shown(
            sales,
            privacy_unit="id",
            item_column="a",
            value_column="b",
            on_invalid="error",
            ledger=ledger.path,
        )
    assert ledger.summary()["spent_epsilon"] == 0


def test_a_table_without_cells_gives_a_release_for_what_it_cost():
    assert "mostly_missing" in dp.fit(TABLE * np.nan, epsilon=1).codes


def test_filtered_parts_cannot_be_declared_disjoint_where_a_replaced_person_can_change_sides():
    parts = [dp.fit(TABLE, epsilon=1, neighbors="replace") for _ in range(2)]
    parts[0].provenance["filter"], parts[1].provenance["filter"] = "a < 4", "a >= 4"
    with pytest.raises(dp.OptionError):
        dp.merge(parts, disjoint=True)
