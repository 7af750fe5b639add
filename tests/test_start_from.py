"""What a fit takes from `start_from` of how the table is read, and what a merge keeps of it."""

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp
from tests.support import spiked

ROWS = 20_000
NUMBERS = pd.DataFrame(spiked(ROWS, 3) + 10, columns=list("abc"))
CODED = NUMBERS.assign(a=NUMBERS.a.mask(np.arange(ROWS) % 10 == 0, -99))


def fit(table, **options):
    return dp.fit(table, epsilon=1, **options)


def labelled(*shares, labels=("x", "y", "z")):
    return NUMBERS.assign(g=np.random.default_rng(0).choice(labels, ROWS, p=shares))


@pytest.mark.parametrize("codes", [[-99], {"a": [-99]}])
def test_the_missing_value_codes_are_the_starts_unless_given(codes):
    start = fit(CODED, missing_values=codes)
    later = fit(CODED, start_from=start)
    assert later.missing_values == codes and later.describe()["mean"].a == pytest.approx(10, abs=0.3)
    assert fit(CODED, start_from=start, missing_values=[]).describe()["mean"].a < 5


@pytest.mark.parametrize("categories", [["g"], {"g": ["x", "y"]}])
@pytest.mark.parametrize("kind", ["memory", "csv", "parquet"])
def test_the_categories_are_the_starts_where_the_table_has_them(categories, kind, tmp_path):
    def stored(table):
        if kind == "memory":
            return table
        getattr(table, f"to_{kind}")(tmp_path / f"t.{kind}", index=False)
        return tmp_path / f"t.{kind}"

    table = labelled(0.5, 0.5, 0)
    start = fit(table, categories=categories, missing_values={"a": [-99]})
    later = fit(stored(table), start_from=start)
    assert later.columns == [*"abc", "g=x", "g=y"] and later.found_labels == start.found_labels
    assert later.margins.keys() == set("abc") and "stale_start" not in later.codes
    assert fit(stored(NUMBERS[["b", "c"]]), start_from=start).columns == ["b", "c"]


@pytest.mark.parametrize("asked", [{"categories": []}, {"exclude": ["g"]}, {"columns": list("abc")}])
def test_the_users_own_choice_of_columns_outranks_the_starts(asked):
    table = labelled(0.5, 0.5, 0)
    assert fit(table, start_from=fit(table, categories=["g"]), **asked).columns == list("abc")


def test_a_label_that_is_new_since_the_start_is_counted_and_warned_of():
    later = fit(labelled(0.4, 0.4, 0.2), start_from=fit(labelled(0.5, 0.5, 0), categories=["g"]))
    assert "stale_start" in later.codes and any(f" {share}% of" in str(later) for share in (19, 20, 21))


def test_rows_without_a_label_are_not_said_to_have_another():
    assert "or none" in str(fit(labelled(0.4, 0.3, 0.3, labels=["x", "y", None]), categories=["g"]))


@pytest.mark.parametrize("estimator", ["classical", "robust"])
@pytest.mark.parametrize("first", [None, [999], {"b": [999]}])
def test_a_merge_knows_the_codes_of_all_its_parts(first, estimator):
    parts = [(NUMBERS, first), (CODED, [-99])]
    merged = dp.merge([fit(table, missing_values=codes, estimator=estimator) for table, codes in parts])
    rows = pd.DataFrame({"a": [-99, 10], "b": [10, 999], "c": 10})
    assert merged.transform(rows, on_invalid="skip").pc1.isna().tolist() == [True, first is not None]


def test_other_neighbors_than_the_starts_are_warned_of_before_the_charge(tmp_path):
    start, ledger = fit(NUMBERS, neighbors="replace"), dp.Ledger.init(tmp_path / "book.json", 2)
    with pytest.warns(dp.DPPCAWarning, match='neighbors="replace"'), pytest.raises(dp.OptionError):
        fit(NUMBERS, start_from=start, ledger=ledger.path, k=9)
    assert ledger.summary()["spent_epsilon"] == 0
    with pytest.raises(dp.OptionError, match='neighbors="replace"'):
        dp.merge([start, fit(NUMBERS, start_from=start)])
    assert dp.merge([start, fit(NUMBERS, start_from=start, neighbors="replace")]).n == 2 * ROWS


def test_a_rerun_that_takes_from_its_start_is_free_and_says_that_it_read_no_row(tmp_path, caplog):
    table, ledger = labelled(0.5, 0.5, 0), dp.Ledger.init(tmp_path / "book.json", 1)
    options = {"start_from": fit(table, categories=["g"]), "ledger": ledger.path, "release_id": "may"}
    assert fit(table, **options).to_json() == fit(table[::2], **options).to_json()
    assert "changed rows need a new ID" in caplog.text
