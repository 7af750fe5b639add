"""The sum of g g' / b^2 over all pairs of rows, by matrix products.

With d = y_j - y_i and weights W, the sum of w d d' over blocks A and B is
A' diag(W 1) A + B' diag(W' 1) B - A' W B - (A' W B)'. That cancels badly for pairs that are close compared
with their distance from the centre. Those get no weight and are marked in a mask, and every marked pair is
then added exactly once: about a nearer centre, or directly.
"""

from __future__ import annotations

import numpy as np

from dppca_spark.kernel.direct import direct_sum
from dppca_spark.kernel.frame import aligned, make_frame, robust_centre, to_weights
from dppca_spark.kernel.signs import AnySign, Sign

BLOCK = 4096
_MAX_DEPTH = 8


def sum_within(rows: np.ndarray, sign: AnySign, block: int = BLOCK) -> np.ndarray:
    """Over the pairs i < j of finite rows."""
    if len(rows) <= min(block, 256):
        return _block(rows, rows, sign, ~np.tri(len(rows), dtype=bool))
    a, b = np.array_split(rows, 2)
    return sum_within(a, sign, block) + sum_within(b, sign, block) + sum_between(a, b, sign, block)


def sum_between(a: np.ndarray, b: np.ndarray, sign: AnySign, block: int = BLOCK) -> np.ndarray:
    """Over the pairs of one row from each side."""
    if len(a) < len(b):
        a, b = b, a
    if len(a) <= block:
        return _block(a, b, sign)
    first, second = np.array_split(a, 2)
    return sum_between(first, b, sign, block) + sum_between(second, b, sign, block)


def _block(
    a: np.ndarray,
    b: np.ndarray,
    sign: AnySign,
    wanted: np.ndarray | None = None,
    centre: np.ndarray | None = None,
    depth: int = 0,
) -> np.ndarray:
    """Over the wanted pairs of two blocks; all of them if there is no mask."""
    with np.errstate(all="ignore"):
        size = len(a) * len(b)
        count = size if wanted is None else np.count_nonzero(wanted)
        if not isinstance(sign, Sign) or depth == _MAX_DEPTH or count < max(512, size // 8):
            return _direct(a, b, sign, np.ones((len(a), len(b)), dtype=bool) if wanted is None else wanted)
        rows = np.concatenate([a, b])
        centre = robust_centre(rows) if centre is None else centre
        central = (rows == centre).all(axis=1)
        if central.all():
            return np.zeros((a.shape[1], a.shape[1]))
        total, marked = _products(rows, len(a), centre, sign, wanted)
        if marked is None:
            return total
        # Two rows on the centre are equal and add nothing. This is how ties go in bulk.
        marked[central[: len(a)]] &= ~central[len(a) :]
        return total + _marked(a, b, sign, marked, depth)


def _products(
    rows: np.ndarray, split: int, centre: np.ndarray, sign: Sign, wanted: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The identity on rows[:split] against rows[split:], and the mask of the pairs that it left out."""
    width, others = rows.shape[1], len(rows) - split
    frame = make_frame(rows, centre, sign)
    height, breadth = _tile_shape(width)
    marked, any_marked = np.zeros((split, others), dtype=bool), False
    row_sums, pulled = np.zeros(split), np.empty((width + 1, others))
    tiles = []
    for top in range(0, split, height):
        i = slice(top, min(top + height, split))
        left = np.ascontiguousarray(frame.left[:, i])
        tiles.append((i, left.T, left[:-1], row_sums[i]))
    room, flags = aligned(height * breadth), np.empty(height * breadth, dtype=bool)
    for start in range(0, others, breadth):
        j = slice(start, min(start + breadth, others))
        limit = frame.limit[split:][j]
        right, part, pull = (aligned(width + extra, len(limit)) for extra in (2, 1, 1))
        right[...], pull[...] = frame.right[:, split:][:, j], 0.0
        ones, highest = np.ones(len(limit)), limit.max()
        for i, left, y_and_one, row_sum in tiles:
            tile = np.matmul(left, right, out=room[: len(left) * len(limit)].reshape(len(left), -1))
            if wanted is not None:
                np.putmask(tile, ~wanted[i, j], np.inf)
            if tile.min() < highest:
                close = np.less(tile, limit, out=flags[: tile.size].reshape(tile.shape))
                if close.any():
                    np.putmask(tile, close, np.inf)
                    marked[i, j], any_marked = close, True
            delicate = to_weights(tile, frame.unit, sign)
            if delicate is not None:
                marked[i, j] |= delicate
                any_marked = True
            pull += np.matmul(y_and_one, tile, out=part)
            row_sum += tile.dot(ones)
        pulled[:, j] = pull
    y = frame.left[:width]
    # Half of the identity; its transpose is the other half.
    half = y * (np.concatenate([row_sums, pulled[width]]) / 2)
    half[:, split:] -= pulled[:width]
    half = half @ y.T
    return half + half.T, marked if any_marked else None


def _tile_shape(width: int) -> tuple[int, int]:
    """Tiles stay in the L2 cache. OpenBLAS also skips its packing step below a million multiplications."""
    if width <= 28:
        return 128, 256
    return (10**6 // (96 * (width + 2)) // 8 * 8, 96) if width <= 128 else (256, 384)


def _marked(a: np.ndarray, b: np.ndarray, sign: Sign, marked: np.ndarray, depth: int) -> np.ndarray:
    """Over the marked pairs. Where they are dense, as in a far cluster, centre again on one of their rows."""
    total = np.zeros((a.shape[1], a.shape[1]))
    counts = _row_counts(marked)
    while counts[pivot := counts.argmax()] >= 24:
        near = marked[pivot].copy()
        patch = marked.take(np.flatnonzero(near), axis=1)
        taken = _row_counts(patch)
        i = np.flatnonzero(taken)
        marked[i] &= ~near
        counts -= taken
        total += _block(a[i], b[near], sign, patch[i], a[pivot], depth + 1)
    i = np.flatnonzero(counts)
    return total + _direct(a[i], b, sign, marked[i])


def _row_counts(mask: np.ndarray) -> np.ndarray:
    return mask.view(np.uint8).sum(axis=1, dtype=np.uint16 if mask.shape[1] < 2**16 else np.int64)


def _direct(a: np.ndarray, b: np.ndarray, sign: AnySign, wanted: np.ndarray) -> np.ndarray:
    total = np.zeros((a.shape[1], a.shape[1]))
    for top in range(0, len(a), 512):
        i, j = np.divmod(np.flatnonzero(wanted[top : top + 512]), len(b))
        total += direct_sum(a, b, top + i, j, sign)
    return total
