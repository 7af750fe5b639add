"""Kendall's sum for g-DPPCA: over all pairs, by blocks crossed with blocks, or within random groups.

Each row draws its block or its group by itself, whatever its values and its place. So an added row moves no other.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from dppca_spark.core.batch import LARGEST
from dppca_spark.core.fold import Output
from dppca_spark.core.kernel import Coordinates, aligned, direct_sum, robust_center, sum_between, sum_within
from dppca_spark.core.passes import Passes
from dppca_spark.core.people import People, complete
from dppca_spark.core.queries import PairSum
from dppca_spark.core.shuffle import HELD_BYTES, Exchange, Records, bucket_count, joined, mixed
from dppca_spark.core.signs import AnySign, Sign

_CACHED_FLOATS = 2**18
"""In the arrays of one call: they should about fill the L2 cache."""
_LARGEST_TILE = 256
"""Smaller groups are summed many to a numpy call."""


def pair_seconds(width: int) -> float:
    """About the core-seconds of one pair in the kernel."""
    return (1.4 + 0.08 * width) * 1e-9


def pair_sum(passes: Passes, query: PairSum, sign: AnySign, n: float) -> np.ndarray:
    """The sum, over the groups, of a group's rows times its mean of g g' / b^2. All pairs make one group.

    The number of groups follows from `n` alone, which is the public or noisy number of people.
    """
    width, cores = len(passes.cells.columns), passes.backend.cores
    if not query.center.shape == query.divisors.shape == (width,):
        raise ValueError("Kendall's matrix needs a center and a divisor for each column.")
    all_pairs, groups = query.group_size < 2, _group_count(query, n)

    def keyed(people: Iterator[People], random: np.random.Generator) -> Iterator[Records]:
        for some in people:
            rows = _prepared(some.rows, query)
            draws = random.integers(buckets if all_pairs else groups, size=len(rows), dtype=np.uint64)
            yield Records(np.column_stack([_hashes(rows), draws]), rows)

    def of_groups(parts: Iterator[Records], _: int) -> Output:
        for keys, rows in _whole(parts):
            yield {"pairs": group_sum(rows, (keys[:, 1] // np.uint64(buckets)).astype(np.int64), sign)}

    def of_blocks(parts: Iterator[Records], task: tuple[int, int]) -> Output:
        for keys, rows in _whole(parts):
            first, second = (rows[keys[:, 1] == block] for block in task)
            if task[0] == task[1]:
                yield {"pairs": sum_within(first, sign), "rows": len(first)}
            elif len(first) and len(second):
                yield {"pairs": sum_between(first, second, sign)}

    buckets = _block_count(n, width, cores) if all_pairs else bucket_count(n * (8 * width + 16), cores)
    exchange = Exchange("pairs", buckets, of_blocks if all_pairs else of_groups, crossed=all_pairs)
    totals = passes.fold(lambda people, random: exchange.send(keyed(people, random)), [exchange])
    total = np.zeros((width, width)) + totals.get("pairs", 0.0)
    return (total + total.T) / (max(totals.get("rows", 0) - 1, 1) if all_pairs else 2)


def pair_factor(query: PairSum, sign: AnySign, n: float) -> float:
    """What makes that sum a mean in the sign's own units. It allows for the rows that are alone in their group."""
    return sign.bound**2 / n / (1 - (1 - 1 / _group_count(query, n)) ** (n - 1))


def _group_count(query: PairSum, n: float) -> int:
    return 1 if query.group_size < 2 else max(1, round(n / query.group_size))


def _block_count(n: float, width: int, cores: int) -> int:
    """Blocks that fit in memory, and whose pairs make tasks of 1 to 60 seconds."""
    seconds = n**2 / 2 * pair_seconds(width)
    tasks = max(min(4 * cores, seconds), seconds / 60)
    return math.ceil(max(math.sqrt(2 * tasks), 8 * n * width / HELD_BYTES))


def _prepared(rows: np.ndarray, query: PairSum) -> np.ndarray:
    """The rows filled and divided, and finite whatever the query holds. One that cannot be filled is left out."""
    if (query.divisors != 1).any():
        rows = rows / query.divisors
    if not np.isfinite(rows).all():
        filled = np.where(np.isnan(rows), query.center / query.divisors, rows)
        rows = np.clip(filled[complete(filled)], -LARGEST, LARGEST)
    return np.ascontiguousarray(rows)


def _hashes(rows: np.ndarray) -> np.ndarray:
    """A hash of each row's bits, so that the checksum tells a repeated row from the one that was lost."""
    halves = rows.view(np.uint32)
    return mixed(np.einsum("ij,j->i", halves, mixed(np.arange(1, halves.shape[1] + 1, dtype=np.uint64))))


def _whole(parts: Iterator[Records]) -> list[Records]:
    held = [Records(keys, rows.astype(float, copy=False)) for keys, rows in parts]
    return [joined(held)] if held else []


def group_sum(rows: np.ndarray, groups: np.ndarray, sign: AnySign) -> np.ndarray:
    """A pair in a group of m rows has the weight 2 / (m - 1), and a row is in m - 1 pairs."""
    width, counts = rows.shape[1], np.bincount(groups)
    order, starts, total = np.argsort(groups), np.cumsum(counts) - counts, np.zeros((width, width))
    for size in np.unique(counts[counts > 1]):
        members = order[starts[counts == size, None] + np.arange(size)]
        step = max(1, _CACHED_FLOATS // (size * (size + 3 * min(width, 128))))
        for start in range(0, len(members), step):
            some = rows.take(members[start : start + step].ravel(), axis=0)
            with np.errstate(all="ignore"):
                total += _equal_groups(some, size, sign) * (2 / (size - 1))
    return total


def _equal_groups(rows: np.ndarray, size: int, sign: AnySign) -> np.ndarray:
    """Sum of g g' / b^2 over the pairs within each run of `size` rows, with the kernel's guards."""
    width, count = rows.shape[1], len(rows) // size
    if size > _LARGEST_TILE or not isinstance(sign, Sign):
        return sum((sum_within(group, sign) for group in np.split(rows, count)), np.zeros((width, width)))
    center = robust_center(rows)
    space = Coordinates(center, sign, rows)
    left = space.left(rows)
    right, limit = space.right(left), space.limit(left)

    def by_group(columns: np.ndarray) -> np.ndarray:
        return columns.reshape(-1, count, size).transpose(1, 0, 2)

    tiles = np.matmul(by_group(left).transpose(0, 2, 1), by_group(right), out=aligned(count, size, size))
    tiles.reshape(count, -1)[:, :: size + 1] = np.inf

    # Each pair stands in its tile twice, so a mask must hold it both times or not at all.
    marked = None
    if tiles.min() < limit.max() and (close := tiles < limit.reshape(count, 1, size)).any():
        marked = close | close.transpose(0, 2, 1)
        np.putmask(tiles, marked, np.inf)
    delicate = space.to_weights(tiles)
    if delicate is not None:
        delicate = delicate | delicate.transpose(0, 2, 1)
        tiles[delicate] = 0.0
        marked = delicate if marked is None else marked | delicate

    y, weighted = left[:width], right[:-1]
    np.matmul(by_group(left[:-1]), tiles, out=by_group(weighted))
    weighted[:width] -= y * weighted[width]
    product = y @ weighted[:width].T
    total = (product + product.T) / -2
    if marked is not None:
        off_center = (rows != center).any(axis=1)
        i, member = np.divmod(np.flatnonzero(marked), size)
        j = i - i % size + member
        once = (i < j) & (off_center[i] | off_center[j])
        total += direct_sum(rows, rows, i[once], j[once], sign)
    return total
