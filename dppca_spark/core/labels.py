"""Labels and items with no public list: weighted Gaussian thresholding (Gopi and others 2020).

A person adds 1 / sqrt(m) to each of their m distinct labels, so the totals move by a vector no longer than 1.
Totals below a floor are dropped where they are summed, and get no noise. Among the labels that pass it in both of
two neighbouring tables, this is the Gaussian mechanism. Any other has a total below the floor plus 1, and one
person has at most m of them. The threshold is so high that all of those stay hidden, but for a chance of
`threshold_delta` (as in Wilkins and others 2022).
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dppca_spark.core.fold import Output
from dppca_spark.core.passes import MOST_CELLS, Batches, Passes
from dppca_spark.core.people import Cells, People, ranks
from dppca_spark.core.queries import GRID
from dppca_spark.core.shuffle import Exchange, Records, bucket_count, mixed

MOST_LABELS = 128
"""A person with more distinct labels counts for a random choice of so many. A row has one in each column."""
_LABEL_CELLS = 4
"""A label is taken to need the room of so many numbers, to size the buckets."""
_WAITING_TOTALS = 2**20
"""Partial totals are added up whenever so many more have come, so memory follows the distinct labels."""


def most_labels(cells: Cells) -> int:
    """The most labels that one person adds to."""
    return len(cells.unlisted) if cells.unit is None else MOST_LABELS


def label_totals(passes: Passes, floor: float) -> list[tuple[str, float]]:
    """The exact totals from `floor` up, ordered by name. A name is the column's place, a colon and the label."""
    cells, most = passes.cells, most_labels(passes.cells)

    def of_rows(batches: Batches, _: np.random.Generator) -> Output:
        return exchange.send(_weighed(*_named(cells, batch)) for batch in batches)

    def read(batch: pa.RecordBatch) -> tuple[np.ndarray, pa.Table]:
        records, codes, names = _named(cells, batch)
        return records, pa.table({"name": names.take(codes)})

    def of_people(people: Iterator[People], _: np.random.Generator) -> Output:
        return exchange.send(_weighed(*_distinct(some, most)) for some in people)

    def added(parts: Iterator[Records], _: int) -> Output:
        totals = pa.table({"name": pa.array([], pa.string()), "steps": pa.array([], pa.int64())})
        distinct = 0
        for _keys, more in parts:
            totals = pa.concat_tables([totals, more])
            if len(totals) > 2 * distinct + _WAITING_TOTALS:
                totals = _by_name(totals)
                distinct = len(totals)
        totals = _by_name(totals)
        common = totals.filter(totals["steps"].to_numpy() >= floor * GRID)
        yield {"labels": list(zip(common["name"].to_pylist(), common["steps"].to_pylist(), strict=True))}

    size = _LABEL_CELLS * len(cells.unlisted)
    exchange = Exchange("labels", bucket_count(passes.records * size * 8, passes.backend.cores), added)
    if cells.unit is None:
        totals = passes.scan(of_rows, cells.reads, [exchange])
    else:
        totals = passes.by_person(read, of_people, cells.reads, size, MOST_CELLS, [exchange], counts=False)
    return sorted((name, steps / GRID) for name, steps in totals.get("labels", []))


def _named(cells: Cells, batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray, pa.Array]:
    """For each cell that has a label: its record, and its place among the names that follow."""
    cells.rows(batch)  # This pass comes before the charge, so it also checks the other cells.
    records, codes = [], []
    names: list[pa.Array] = []
    for place, labels in enumerate(map(pc.dictionary_encode, cells.labels(batch))):
        known = pc.is_valid(labels.dictionary).take(labels.indices).fill_null(False)
        records.append(np.flatnonzero(known.to_numpy(zero_copy_only=False)))
        codes.append(labels.indices.filter(known).to_numpy().astype(np.int64) + sum(map(len, names)))
        names.append(pc.binary_join_element_wise(str(place), labels.dictionary.cast(pa.string()), ":"))
    return np.concatenate(records), np.concatenate(codes), pa.concat_arrays(names)


def _distinct(people: People, most: int) -> tuple[np.ndarray, np.ndarray, pa.Array]:
    """The same for each person's distinct labels. Their records are in a random order, so the first are kept."""
    assert people.sizes is not None
    labels = pc.dictionary_encode(people.rows["name"].combine_chunks())
    codes, persons = labels.indices.to_numpy(), np.repeat(np.arange(people.number), people.sizes)
    firsts = np.sort(np.unique(persons * len(labels.dictionary) + codes, return_index=True)[1])
    firsts = firsts[ranks(np.bincount(persons[firsts])) < most]
    return persons[firsts], codes[firsts], labels.dictionary


def _weighed(persons: np.ndarray, codes: np.ndarray, names: pa.Array) -> Records:
    """Each name's total over these people, in whole steps, keyed so that equal names meet."""
    weights = np.floor(GRID / np.sqrt(np.bincount(persons)[persons]))
    steps = np.bincount(codes, weights, len(names)).astype(np.int64)
    used = np.flatnonzero(steps)
    names, steps = names.take(used), steps[used]
    hashes = mixed(np.fromiter(map(zlib.crc32, names.cast(pa.binary()).to_pylist()), np.uint64, len(used)))
    keys = np.column_stack([hashes * steps.astype(np.uint64), hashes])
    return Records(keys, pa.table({"name": names, "steps": steps}))


def _by_name(totals: pa.Table) -> pa.Table:
    added = totals.group_by("name", use_threads=False).aggregate([("steps", "sum")])
    return pa.table({"name": added["name"], "steps": added["steps_sum"]})
