"""The accuracy study's tables: how to draw rows about a true centre of 0, and the directions to be found."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Source:
    name: str
    truth: np.ndarray
    draw: Callable[[np.random.Generator, int], np.ndarray]
    heavy: bool = False
    """Heavy-tailed or contaminated."""


def spiked(name: str, width: int, freedom: int | None = None, wild_share: float = 0.0) -> Source:
    """Scatter 9 and 4 along two directions and 1 along the rest. Wild rows lie 25 out along a third."""
    axes = np.linalg.qr(np.random.default_rng(width).normal(size=(width, width)))[0]

    def draw(random: np.random.Generator, n: int) -> np.ndarray:
        rows = random.normal(size=(n, width)) * np.r_[3.0, 2.0, np.ones(width - 2)]
        if freedom:
            rows /= np.sqrt(random.chisquare(freedom, (n, 1)) / freedom)
        wild = round(wild_share * n)
        rows[:wild] = random.normal(size=(wild, width)) + 25 * np.eye(width)[2]
        return rows @ axes.T

    return Source(name, axes[:, :2], draw, heavy=bool(freedom or wild_share))


def synthetic(width: int) -> list[Source]:
    return [
        spiked("Gaussian", width),
        spiked("t3", width, freedom=3),
        spiked("t1", width, freedom=1),
        spiked("contaminated", width, wild_share=0.05),
    ]


def sampled(name: str, table: np.ndarray, k: int) -> Source:
    """Rows drawn without replacement. The truth is the whole table's classical PCA, the peers' target."""
    table = table - table.mean(axis=0)
    truth = np.linalg.eigh(table.T @ table)[1][:, ::-1][:, :k]
    return Source(name, truth, lambda random, n: random.choice(table, n, replace=False))


def read_gau(folder: Path) -> np.ndarray:
    return np.loadtxt(folder / "gau.csv", delimiter=",", skiprows=1, usecols=range(20))


def real(folder: Path) -> list[Source]:
    """Adult's columns differ in units, and only its first direction has a clear gap."""
    adult = np.loadtxt(folder / "adult.csv", delimiter=",", skiprows=1)
    return [sampled("adult", adult / adult.std(axis=0), 1), sampled("gau", read_gau(folder), 2)]


def sine(found: np.ndarray, truth: np.ndarray) -> float:
    """The error of a subspace: the sine of its largest angle from the true one."""
    return float(np.linalg.norm(found - truth @ (truth.T @ found), 2))
