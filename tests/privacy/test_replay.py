"""Whole fits of every shape depend on one person only through noisy sums, which that person moves by at most Delta."""

import audit_variants as broken
import numpy as np
import pandas as pd
import pytest
from audit_replay import replay
from scipy import sparse

import dppca_spark as dp

BUDGET = {"epsilon": 2.0, "delta": 1e-6}
NUMBERS = {"columns": ["a", "b", "c"]}
BY_PERSON = {**NUMBERS, "privacy_unit": "id"}
LONG = {"privacy_unit": "id", "item_column": "item"}
HISTOGRAM = {"histogram": True, "bins": 4, "group_by": "kind", "groups": ["x", "y"]}
SHAPES = {
    "rows": {**NUMBERS, "standardize": True, **HISTOGRAM},
    "skipped rows": {**NUMBERS, "on_invalid": "skip"},
    "listed labels": {**NUMBERS, "categories": {"kind": ["x", "rare"]}, "missing_values": [-99]},
    "found labels": {**NUMBERS, "categories": ["kind", "item"]},
    "robust": {**NUMBERS, "estimator": "robust", "standardize": True, "scree": True, **HISTOGRAM},
    "all pairs": {**NUMBERS, "pairs": "all", "standardize": True, "scree": True},
    "groups": {**NUMBERS, "pairs": "groups", "group_size": 8, "sign": "winsor", "radius": 2},
    "chosen columns": {**NUMBERS, "max_columns": 2},
    "people": {**BY_PERSON, **HISTOGRAM},
    "people, skipping": {**BY_PERSON, "on_invalid": "skip"},
    "people, robust": {**BY_PERSON, "estimator": "robust"},
    "people, found labels": {**BY_PERSON, "categories": ["kind"]},
    "people's means": {**BY_PERSON, "per_unit": "mean", **HISTOGRAM},
    "people's means, all pairs": {**BY_PERSON, "per_unit": "mean", "pairs": "all"},
    "listed items": {**LONG, "value_column": "a", "items": range(8)},
    "chosen items": {**LONG, "items": range(5000), "max_columns": 6},
    "found items": LONG,
}
CELLS = {
    "far": [[1e300, -1e300, 5e-324], [-1.7e308, 3.0, 1e12]],
    "near": [[56.0, -4.0, 1.0], [44.0, 4.0, 1.0]],
    "missing": [[np.nan, np.inf, 0.0], [-99.0, np.nan, np.nan]],
}


def table_of(rows=6000):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"a": random.normal(50, 2, rows), "b": random.normal(size=rows)})
    table["b"] = table["b"].mask(random.random(rows) < 0.1)
    return table.assign(
        c=1.0 * (random.random(rows) < 0.05),
        kind=random.choice(["x", "y"], rows),
        item=random.integers(6, size=rows),
        id=np.arange(rows) // 2,
    )


def neighbours(table, cells, relation, rows):
    """With one more person, or with another last one. They have so many rows, and labels of their own."""

    def with_person(values, step):
        person = pd.DataFrame([values] * rows, columns=list("abc"))
        person = person.assign(
            kind=np.resize(["rare", "x", " rare"][::step], rows), item=np.arange(rows) * step, id=-1
        )
        return pd.concat([table, person], ignore_index=True)

    return with_person(cells[0], 1), table if relation == "add-remove" else with_person(cells[1], -1)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("relation", "cells"), [*(("add-remove", one) for one in CELLS), ("replace", "near"), ("replace", "far")]
)
def test_one_person_shows_only_through_the_noisy_sums(shape, relation, cells):
    rows = 5000 if "privacy_unit" in SHAPES[shape] else 1
    found = replay(
        *neighbours(table_of(), CELLS[cells], relation, rows), **BUDGET, **SHAPES[shape], neighbors=relation
    )
    assert found.first.output == found.second.output and len(found.first.names) > 1
    assert max(found.moves.values()) <= 1


@pytest.mark.parametrize("shape", ["rows", "robust", "people", "chosen items", "found labels"])
def test_the_same_holds_from_an_earlier_release(shape):
    start = dp.fit(table_of(), **BUDGET, **SHAPES[shape])
    tables = neighbours(table_of(), CELLS["far"], "add-remove", 300 if "privacy_unit" in SHAPES[shape] else 1)
    assert replay(*tables, **BUDGET, **SHAPES[shape], start_from=start).sound


@pytest.mark.parametrize("options", [NUMBERS, BY_PERSON], ids=["rows", "people"])
def test_the_same_holds_for_a_table_that_is_sampled(options):
    tables = neighbours(table_of(700_000), CELLS["near"], "replace", 50 if options is BY_PERSON else 1)
    assert replay(*tables, **BUDGET, **options, neighbors="replace").sound


@pytest.mark.parametrize("cell", [1.0, 1e300])
def test_the_same_holds_for_sparse_rows(cell):
    random = np.random.default_rng(0)
    rows = sparse.csr_array(
        (np.ones(30_000), (np.arange(30_000) // 5, random.zipf(1.5, 30_000) % 5000)), (6000, 5000)
    )
    found = replay(sparse.vstack([rows, np.full((1, 5000), cell)]).tocsr(), rows, **BUDGET, max_columns=20)
    assert found.sound


def test_the_same_holds_on_spark(spark, on_engine):
    tables = neighbours(table_of(), CELLS["near"], "add-remove", 500)
    found = replay(*map(on_engine, tables), **BUDGET, **SHAPES["people, found labels"])
    assert found.sound


def test_a_table_that_is_not_ready_shows_only_its_noisy_count():
    found = replay(
        *neighbours(table_of(), CELLS["far"], "add-remove", 1), **BUDGET, **NUMBERS, min_rows=10**6
    )
    assert found.sound and set(found.first.names) == {"count"}


@pytest.mark.parametrize("shape", ["rows", "people", "groups", "listed items"])
def test_the_sensitivity_is_no_larger_than_a_person_can_use(shape):
    tables = neighbours(table_of(), CELLS["far"], "add-remove", 500 if "privacy_unit" in SHAPES[shape] else 1)
    assert replay(*tables, **BUDGET, **SHAPES[shape]).moves["directions"] > 0.6


@pytest.mark.parametrize(
    ("variant", "shape"),
    [
        (broken.exact_count, "rows"),
        (broken.exact_center, "rows"),
        (broken.only_rows_clipped, "people"),
        (broken.labels_by_row, "people, found labels"),
    ],
)
def test_the_replay_catches_a_variant_that_is_broken_on_purpose(variant, shape):
    tables = neighbours(table_of(), CELLS["far"], "add-remove", 500 if "privacy_unit" in SHAPES[shape] else 1)
    with variant():
        assert not replay(*tables, **BUDGET, **SHAPES[shape]).sound


@pytest.mark.parametrize("shape", ["rows", "robust", "found labels", "chosen columns", "people's means"])
def test_a_rows_term_does_not_depend_on_its_place_among_the_others_by_a_single_bit(shape):
    # The sample is the whole table, so that each row is in it wherever it stands.
    table = neighbours(table_of(), CELLS["far"], "add-remove", 1)[0]
    found = replay(table, table.sample(frac=1, random_state=0), **BUDGET, **SHAPES[shape])
    assert found.sound and set(found.moves.values()) == {0.0}
