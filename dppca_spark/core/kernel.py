"""The sum of g g' / b^2 over all pairs of rows, by matrix products.

With d = y_j - y_i and weights W, the sum of w d d' over blocks A and B is
A' diag(W 1) A + B' diag(W' 1) B - A' W B - (A' W B)'. That cancels badly for pairs that are close compared
with their distance from the centre. Those get no weight and are marked in a mask, and every marked pair is
then added exactly once: about a nearer centre, or directly.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dppca_spark.core.signs import AnySign, Sign

KERNEL_ERROR = 1e-10
"""Bound on the Frobenius error of the mean over pairs, in units of b^2. The sensitivity includes it twice."""
_FLOOR = 2.0**-1000
"""Below this, a squared distance may have lost digits to underflow."""
BLOCK = 8192
"""Rows in a block. A mask over two blocks' pairs then takes 64 MB."""
_MAX_DEPTH = 8
"""Close pairs are centred again at most so often, and then added directly."""
_FEW_PAIRS, _FEW_PARTNERS, _THINLY_MARKED = 1024, 16, 8
"""Adding directly is faster for so few pairs, for a row with so few marks, or where only one pair in 8 is marked."""


class Coordinates:
    """Coordinates y = (x - centre) * factor, with a power of two that keeps every square finite."""

    def __init__(self, center: np.ndarray, sign: Sign, *blocks: np.ndarray) -> None:
        largest = max(max(block.max(), -block.min()) for block in (center, *blocks))
        # The largest value goes high, so that rows 1e300 times smaller still have squares. Signs that give
        # tiny weights need some of that room for those.
        shift = min((500 if sign.name == "spherical" else 250) - math.frexp(largest)[1], 1000)
        self.sign, self.factor, self.unit = sign, 2.0**shift, math.ldexp(math.sqrt(0.5), -shift)
        self.origin = center[:, None] * self.factor
        # Rounding costs a pair about width * 1e-16 * |y|^2 / distance^2, so that last ratio is capped.
        self.closeness = max(2.0**-8, len(center) * 2.0**-15)

    def left(self, rows: np.ndarray) -> np.ndarray:
        """A column [y, 1, |y|^2] for each row. `left.T @ right` holds the squared distances."""
        left = aligned(rows.shape[1] + 2, len(rows))
        y = left[:-2]
        y[...] = rows.T
        y *= self.factor
        y -= self.origin
        left[-2] = 1.0
        np.einsum("ij,ij->j", y, y, out=left[-1])
        return left

    @staticmethod
    def right(left: np.ndarray) -> np.ndarray:
        """The columns [-2y, |y|^2, 1]."""
        right = np.multiply(left, -2.0, out=aligned(*left.shape))
        right[-2], right[-1] = left[-1], 1.0
        return right

    def limit(self, left: np.ndarray) -> np.ndarray:
        """For each row, the squared distance below which a pair with it is too close to be trusted."""
        return left[-1] * self.closeness + _FLOOR

    def to_weights(self, squares: np.ndarray) -> np.ndarray | None:
        """Turn squared distances into the weights (xi/b)^2 / distance^2, in place. Infinity becomes 0.

        Returns the pairs at a delicate distance, if there are any. They get no weight here.
        """
        if self.sign.name == "spherical":
            invert(squares)
            return None
        r = np.sqrt(squares)
        r *= self.unit
        delicate, length = self.sign.delicate(r), self.sign.length(r)
        length[delicate] = 0.0
        np.divide(length * length, squares, out=squares)
        return delicate if delicate.any() else None


def robust_center(*blocks: np.ndarray) -> np.ndarray:
    """The columns' medians over a few rows. Any point is safe; a central one leaves few close pairs."""
    some = np.concatenate([block[:: len(block) // 31 + 1] for block in blocks])
    return np.sort(some, axis=0)[len(some) // 2]


def aligned(*shape: int) -> np.ndarray:
    """An empty array that starts on a cache line, which vector stores need for their full speed."""
    size = math.prod(shape)
    room = np.empty(size + 8)
    start = -room.ctypes.data % 64 // 8
    return room[start : start + size].reshape(shape)


def sum_within(rows: np.ndarray, sign: AnySign, block: int = BLOCK) -> np.ndarray:
    """Over the pairs i < j of finite rows."""
    if len(rows) <= block:
        return _block(rows, rows, sign, _later(len(rows)), within=True)
    a, b = _halves(rows, block)
    return sum_within(a, sign, block) + sum_within(b, sign, block) + sum_between(a, b, sign, block)


def sum_between(a: np.ndarray, b: np.ndarray, sign: AnySign, block: int = BLOCK) -> np.ndarray:
    """Over the pairs of one row from each side."""
    if len(a) < len(b):
        a, b = b, a
    if len(a) <= block:
        return _block(a, b, sign)
    first, second = _halves(a, block)
    return sum_between(first, b, sign, block) + sum_between(second, b, sign, block)


def _halves(rows: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Two parts that go on to split into equal blocks, as few as can be."""
    blocks = -(-len(rows) // block)
    edge = len(rows) * (blocks // 2) // blocks
    return rows[:edge], rows[edge:]


def _later(count: int) -> np.ndarray:
    """The mask i < j, as a view of one line of flags."""
    line = np.arange(2 * count) >= count
    return sliding_window_view(line, count)[:count][::-1]


def _block(
    a: np.ndarray,
    b: np.ndarray,
    sign: AnySign,
    wanted: np.ndarray | None = None,
    center: np.ndarray | None = None,
    depth: int = 0,
    within: bool = False,
) -> np.ndarray:
    """Over the wanted pairs of two blocks; all of them if there is no mask."""
    if not isinstance(sign, Sign) or depth == _MAX_DEPTH or len(a) * len(b) < _FEW_PAIRS:
        return _direct(a, b, sign, np.ones((len(a), len(b)), dtype=bool) if wanted is None else wanted)
    with np.errstate(all="ignore"):
        center = robust_center(a, b) if center is None else center
        total, marked = _products(a, b, Coordinates(center, sign, a, b), wanted, within)
    if marked is None:
        return total
    # Two rows on the centre are equal and add nothing. This is how ties go in bulk.
    marked[(a == center).all(axis=1)] &= (b != center).any(axis=1)
    return total + _marked(a, b, sign, marked, depth)


def _products(
    a: np.ndarray, b: np.ndarray, space: Coordinates, wanted: np.ndarray | None, within: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """The identity, tile by tile, and the mask of the pairs that it left out."""
    width, marked = a.shape[1], None
    height, breadth = tile_shape(width)
    lefts = [space.left(a[top : top + height]) for top in range(0, len(a), height)]
    row_sums = [np.zeros(left.shape[1]) for left in lefts]
    room = aligned(min(height, len(a)) * min(breadth, len(b)))
    half = np.zeros((width, width))  # of the identity; its transpose is the other half
    for start in range(0, len(b), breadth):
        j = slice(start, start + breadth)
        columns = space.left(b[j])
        right, limit = space.right(columns), space.limit(columns)
        ones, highest = columns[-2], limit.max()
        weighted, part = aligned(2, width + 1, len(limit))
        weighted.fill(0.0)
        # Within one block only the pairs i < j are wanted: all of those above these rows, and none below.
        masked_from, end = (start, j.stop) if within else (0, len(a))
        for top, left, row_sum in zip(range(0, end, height), lefts, row_sums, strict=False):
            if top + height > end:
                left, row_sum = left[:, : end - top], row_sum[: end - top]
            i, flat = slice(top, top + len(row_sum)), room[: len(row_sum) * len(limit)]
            tile = product(left.T, right, flat.reshape(-1, len(limit)))
            if wanted is not None and i.stop > masked_from:
                first = max(masked_from, top)
                np.putmask(tile[first - top :], ~wanted[first : i.stop, j], np.inf)
            left_out = _weigh(tile, limit if flat[flat.argmin()] < highest else None, space)
            if left_out is not None:
                marked = np.zeros((len(a), len(b)), dtype=bool) if marked is None else marked
                marked[i, j] = left_out
            weighted += product(left[:-1], tile, part)
            row_sum += tile.dot(ones)
        y = columns[:width]
        half += (y * (weighted[width] / 2) - weighted[:width]) @ y.T
    for left, row_sum in zip(lefts, row_sums, strict=True):
        scaled = left[:width] * np.sqrt(row_sum / 2)
        half += scaled @ scaled.T
    return half + half.T, marked


def _weigh(tile: np.ndarray, limit: np.ndarray | None, space: Coordinates) -> np.ndarray | None:
    """Turn squared distances into weights. Returns the close and delicate pairs, which get none."""
    close = None if limit is None else tile < limit
    if limit is None or close is None or not close.any():
        return space.to_weights(tile)
    # Raising the close distances and zeroing their weights afterwards is faster than branching on each.
    delicate = space.to_weights(np.maximum(tile, limit, out=tile))
    tile *= ~close
    return close if delicate is None else close | delicate


def _marked(a: np.ndarray, b: np.ndarray, sign: Sign, marked: np.ndarray, depth: int) -> np.ndarray:
    """Over the marked pairs. Where they are dense, as in a far cluster, centre again on one of their rows."""
    total = np.zeros((a.shape[1], a.shape[1]))
    counts = _row_counts(marked)
    while counts.max() >= _FEW_PARTNERS:
        pivot = counts.argmax()
        near = marked[pivot].copy()
        j = np.flatnonzero(near)
        i = np.flatnonzero(marked[:, j[len(j) // 2]])
        lines = marked[i]
        patch = lines.take(j, axis=1)
        lines &= ~near
        marked[i], counts[i] = lines, _row_counts(lines)
        some, others = a[i], b[j]
        if (some != a[pivot]).any() or (others != a[pivot]).any():
            sparse = np.count_nonzero(patch) < patch.size // _THINLY_MARKED
            total += _block(some, others, sign, patch, a[pivot], _MAX_DEPTH if sparse else depth + 1)
    i = np.flatnonzero(counts)
    return total + _direct(a[i], b, sign, marked[i])


def _row_counts(mask: np.ndarray) -> np.ndarray:
    return mask.view(np.uint8).sum(axis=1, dtype=np.uint16 if mask.shape[1] < 2**16 else np.int64)


def _direct(a: np.ndarray, b: np.ndarray, sign: AnySign, wanted: np.ndarray) -> np.ndarray:
    total = np.zeros((a.shape[1], a.shape[1]))
    for top in range(0, len(a), 512):
        i, j = np.divmod(np.flatnonzero(wanted[top : top + 512]), len(b))
        with np.errstate(all="ignore"):
            total += direct_sum(a, b, top + i, j, sign)
    return total


def direct_sum(a: np.ndarray, b: np.ndarray, i: np.ndarray, j: np.ndarray, sign: AnySign) -> np.ndarray:
    """Sum of g g' / b^2 over the pairs (a[i], b[j]). Each term depends on its own two rows alone."""
    width = a.shape[1]
    total = np.zeros((width, width))
    step = max(256, 2**15 // width)
    for start in range(0, len(i), step):
        g = _signs(a.take(i[start : start + step], axis=0), b.take(j[start : start + step], axis=0), sign)
        total += g.T @ g
    return total


def _signs(x: np.ndarray, y: np.ndarray, sign: AnySign) -> np.ndarray:
    d = x - y
    squares = (d * d).sum(axis=1)
    r = np.sqrt(squares / 2)
    odd = np.flatnonzero((squares < 2.0**-900) | (squares == np.inf))
    odd = odd[d[odd].any(axis=1)]
    if len(odd):
        # The squares left the float range. A power of two brings them back without rounding.
        overflowed = np.isinf(d[odd]).any(axis=1)
        part = np.where(overflowed[:, None], x[odd] / 2 - y[odd] / 2, d[odd])
        exponent = np.frexp(np.abs(part).max(axis=1))[1]
        d[odd] = part = np.ldexp(part, -exponent[:, None])
        squares[odd] = (part * part).sum(axis=1)
        r[odd] = np.ldexp(np.sqrt(squares[odd] / 2), exponent + overflowed)
    squares[squares == 0] = np.inf
    d *= (sign.length(r) / np.sqrt(squares))[:, None]
    return d


# The choices below depend on the processor. They change the speed and the order of a sum, and nothing else.


def has_avx512() -> bool:
    """Asked where the work runs, as a driver and its executors may differ. No, if numpy does not say."""
    core = sys.modules.get("numpy._core._multiarray_umath") or sys.modules.get("numpy.core._multiarray_umath")
    features: dict[str, Any] = getattr(core, "__cpu_features__", {})
    return bool(features.get("AVX512DQ"))


def tile_shape(width: int) -> tuple[int, int]:
    """Rows of each side in a tile. A breadth that is no power of two avoids cache conflicts."""
    if not has_avx512():
        return 504, 264
    return (max(120, min(280, 6250 // (width + 2) // 8 * 8)), 160) if width <= 200 else (1024, 1024)


def product(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> np.ndarray:
    """a @ b. With AVX-512, OpenBLAS does slices of under a million multiplications without repacking them."""
    most = 10**6 // b.size
    if not (12 <= most < len(a) and has_avx512()):
        return np.matmul(a, b, out=out)
    step = math.ceil(len(a) / math.ceil(len(a) / most))
    for top in range(0, len(a), step):
        np.matmul(a[top : top + step], b, out=out[top : top + step])
    return out


def invert(values: np.ndarray) -> None:
    """1 / values in place. Both calls round alike; with AVX2 alone, `divide` takes half the time."""
    if has_avx512():
        np.reciprocal(values, out=values)
    else:
        np.divide(1.0, values, out=values)
