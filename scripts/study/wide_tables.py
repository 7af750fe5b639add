"""The wide tables of the study, the benchmark and the tests, as scipy's sparse matrices."""

from __future__ import annotations

import base64
import gzip
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

_OFF_TASTE, _SECOND_TASTE = 0.3, 0.3
"""The chance that a purchase follows popularity alone, and otherwise that it follows the buyer's second taste."""
_USUAL_BASKET, _BASKET_SPREAD = 20, 0.8
"""The number of a person's purchases is log-normal, with this median and this deviation of its logarithm."""


def dictionary(folder: Path = Path("/usr/share/dictd")) -> Any:
    """The entries of the GCIDE dictionary, from Debian's dict-gcide, by the TF-IDF of their words.

    The text is public, so here the vocabulary and the IDF weights may come from it.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer

    def decoded(digits: str) -> int:
        return int.from_bytes(base64.b64decode(digits.rjust(8, "A")), "big")

    text, entries = gzip.decompress((folder / "gcide.dict.dz").read_bytes()).decode("latin1"), {}
    for line in (folder / "gcide.index").read_text("latin1").splitlines():
        _, offset, length, *_ = line.split("\t")
        start = decoded(offset)
        entries[start, length] = text[
            start : start + decoded(length)
        ]  # Several headwords may share an entry.
    words = TfidfVectorizer(token_pattern="[a-z]{2,}", stop_words="english", dtype=np.float32)
    return words.fit_transform(entries[key] for key in sorted(entries))


def purchases(
    people: int = 1_000_000,
    items: int = 100_000,
    exponent: float = 1.0,
    tastes: int = 60,
    size: int | None = None,
    seed: int = 0,
) -> Any:
    """Made-up people by items, with a 1 for each item that a person has bought.

    Popularity falls as an item's rank to the power -`exponent`. Each of so many `tastes` is a ranked list of `size`
    items, by default a twentieth of all, and each person has two tastes.
    """
    random, size = np.random.default_rng(seed), size or items // 20
    lists = np.stack(
        [random.choice(items, size, replace=False, p=_by_rank(items, exponent / 2)) for _ in range(tastes)]
    ).astype(np.int32)
    baskets = np.ceil(_USUAL_BASKET * np.exp(_BASKET_SPREAD * random.normal(size=people))).astype(int)
    total = baskets.sum()
    first, second = (np.repeat(_ranks(random, tastes, 0.5, people), baskets) for _ in range(2))
    followed = np.where(random.random(total) < _SECOND_TASTE, second, first)
    bought = lists[followed, _ranks(random, size, exponent, total)]
    off_taste = np.flatnonzero(random.random(total) < _OFF_TASTE)
    bought[off_taste] = _ranks(random, items, exponent, len(off_taste))
    table = sparse.csr_matrix((np.ones(total), bought, np.append(0, np.cumsum(baskets))), (people, items))
    table.sum_duplicates()
    return table.sign()


def long_form(table: Any) -> pa.Table:
    """A record for each cell. The items are numbered from 0, as the people are."""
    cells = table.tocoo()
    return pa.table({"customer": cells.row, "product": cells.col, "amount": cells.data})


def column_variances(table: Any) -> np.ndarray:
    table = table.astype(float)
    return np.ravel(table.power(2).mean(axis=0)) - np.ravel(table.mean(axis=0)) ** 2


def variances_along(table: Any, release: Any) -> np.ndarray:
    """The true variance of each score, from the release's columns and directions alone."""
    named = [int(name.partition("=")[2]) for name in release.columns if release.long_form]
    return (table[:, named or release.column_choice["places"]] @ release.directions).var(axis=0)


def _by_rank(count: int, exponent: float) -> np.ndarray:
    chances = 1 / np.arange(1, count + 1) ** float(exponent)
    return chances / chances.sum()


def _ranks(random: np.random.Generator, count: int, exponent: float, size: int) -> np.ndarray:
    return random.choice(count, size, p=_by_rank(count, exponent)).astype(np.int32)
