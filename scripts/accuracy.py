"""Subspace error against epsilon and n, for dppca-spark and its peers. Start it with accuracy.sh.

It prints Markdown tables and a verdict on each claim, and writes two pictures. The rows are seeded and the
noise is not, so the figures vary a little from run to run.
"""

from __future__ import annotations

import argparse
import math
import sys
import time
import warnings
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from accuracy_data import Source, read_gau, real, sine, spiked, synthetic
from accuracy_methods import DELTA, METHODS, RADII, RIVALS, Peers, estimates, ours
from accuracy_plots import draw

import dppca_spark as dp

EPSILONS, SIZES, EPSILON, SIZE = (0.1, 0.3, 1.0, 3.0), (250, 700, 2000, 5000), 1.0, 2000
# The peers' samplers slow down exponentially with the width, so the grid is at one where they finish.
NARROW, WIDE = 5, 20

Cell = tuple[int, float]
Errors = dict[str, dict[Cell, float]]
"""By method, then by (n, epsilon). NaN where the method ran out of time."""


def measure(source: Source, cells: Iterable[Cell], draws: int, peers: Peers) -> Errors:
    """Median errors. Every method sees the same samples.

    A peer needs a fifth of its draws within the time limit. Its sampler slows as n * epsilon grows, so after
    a miss it is spared the harder cells.
    """
    print(f"Measuring {source.name}, p = {len(source.truth)}", file=sys.stderr)
    errors: Errors = {method: {} for method in METHODS}
    for n, epsilon in sorted(cells, key=math.prod):
        random = np.random.default_rng(n)
        samples = np.array([source.draw(random, n) for _ in range(draws)])
        for method, so_far in errors.items():
            late = any(map(math.isnan, so_far.values()))
            found = [] if late else estimates(method, samples, source.truth.shape[1], epsilon, peers)
            sines = [sine(directions, source.truth) for directions in found]
            so_far[n, epsilon] = float(np.median(sines)) if 5 * len(sines) >= draws else math.nan
    return errors


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def show_errors(results: dict[str, Errors], cell: Cell, width: str) -> None:
    def row(method: str) -> list[str]:
        values = (errors[method][cell] for errors in results.values())
        return [method, *("time" if math.isnan(value) else f"{value:.3f}" for value in values)]

    show(f"n = {cell[0]:,}, epsilon = {cell[1]:g}, {width}", ["method", *results], map(row, METHODS))


def verdict(holds: bool) -> str:
    return "holds" if holds else "MISSED"


def check_rivals(heavy: dict[str, Errors]) -> None:
    def row(method: str) -> list[str]:
        pairs = [
            (errors["default"][cell], theirs, f"{name} (n {cell[0]:,}, epsilon {cell[1]:g})")
            for name, errors in heavy.items()
            for cell, theirs in errors[method].items()
            if not math.isnan(theirs)
        ]
        lost = [(mine / theirs, where) for mine, theirs, where in pairs if mine >= theirs]
        worst = "{:.2f} times on {}".format(*max(lost)) if lost else ""
        return [method, f"{len(pairs) - len(lost)} of {len(pairs)}", verdict(bool(pairs) and not lost), worst]

    show(
        "Claim: on heavy-tailed and contaminated data, the default's error is below each rival's",
        ["rival", "cells won", "claim", "worst loss"],
        (row(f"{rival}, {radius}") for radius in RADII for rival in RIVALS),
    )


def check_paper(draws: int) -> None:
    """Noise dominates where it at least doubles the error, which is three quarters of the squared error."""

    def row(width: int, n: int) -> list[str]:
        source, random = spiked("Gaussian", width), np.random.default_rng(n)
        samples = [source.draw(random, n) for _ in range(draws)]
        exact, default, paper = (
            float(np.median([sine(ours(method, rows, 2, 1.0), source.truth) for rows in samples]))
            for method in ("no noise", "default", "paper")
        )
        claim = verdict(default <= 0.6 * paper) if default >= 2 * exact else "noise does not dominate"
        return [str(width), f"{n:,}", *(f"{v:.3f}" for v in (exact, default, paper, default / paper)), claim]

    show(
        f"Claim: where noise dominates, the default's error is at most 0.6 of paper's ({draws} draws)",
        ["p", "n", "no noise", "default", "paper", "ratio", "claim"],
        (row(width, n) for width in (NARROW, WIDE) for n in (250, 500, 1000, 2000)),
    )


def check_angles(table: np.ndarray, draws: int) -> None:
    exact = dp.fit(table, method="kendall").directions[:, :1]
    releases = [dp.fit(table, epsilon=1.0, delta=DELTA) for _ in range(draws)]
    true = np.median([math.degrees(math.asin(sine(one.directions[:, :1], exact))) for one in releases])
    estimated = np.median([one.angle_errors[0] for one in releases])
    ratio = estimated / true
    show(
        f"Claim: the first direction's estimated angle error is within a factor of 1.5 (gau, {draws} draws)",
        ["median estimated", "median true", "ratio", "claim"],
        [[f"{estimated:.2f}", f"{true:.2f}", f"{ratio:.2f}", verdict(1 / 1.5 <= ratio <= 1.5)]],
    )


def draw_both(results: dict[str, Errors], folder: Path) -> None:
    for name, steps, cells, label in (
        ("epsilon", EPSILONS, [(SIZE, epsilon) for epsilon in EPSILONS], f"epsilon, at n = {SIZE:,}"),
        ("rows", SIZES, [(n, EPSILON) for n in SIZES], f"rows, at epsilon = {EPSILON:g}"),
    ):
        lines = {
            table: {method: [values[cell] for cell in cells] for method, values in errors.items()}
            for table, errors in results.items()
        }
        draw(lines, steps, label, folder / f"accuracy-{name}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="folder with adult.csv and gau.csv")
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--output", type=Path, default=Path("build/accuracy"), help="folder for the pictures")
    parser.add_argument("--seconds", type=float, default=5.0, help="a peer's CPU time for one cell's draws")
    parser.add_argument("--quick", action="store_true", help="try the script with too few draws to judge by")
    given = parser.parse_args()
    for name in ("adult.csv", "gau.csv"):
        if not (given.data / name).is_file():
            parser.error(f'"{given.data}" has no {name}. docs/accuracy.md says where it comes from.')
    given.output.mkdir(parents=True, exist_ok=True)
    draws, many, seconds = (1, 3, 0.3) if given.quick else (25, 200, given.seconds)
    warnings.simplefilter("ignore", dp.DPPCAWarning)

    cells = sorted({(SIZE, epsilon) for epsilon in EPSILONS} | {(n, EPSILON) for n in SIZES})
    narrow, wide = synthetic(NARROW) + real(given.data), synthetic(WIDE)
    with closing(Peers(given.peers, seconds)) as peers:
        results = {source.name: measure(source, cells, draws, peers) for source in narrow}
        wide_results = {source.name: measure(source, [(SIZE, EPSILON)], draws, peers) for source in wide}
        tightness = peers.ask(task="tightness", width=NARROW, draws=many)

    print(f"Medians of {draws} draws at delta = {DELTA:g}. 'time': too few finished in {seconds:g} s.")
    for cell in cells:
        show_errors(results, cell, f"p = {NARROW} (gau: 20)")
    show_errors(wide_results, (SIZE, EPSILON), f"p = {WIDE}")
    draw_both(results, given.output)
    show(
        "The peers' samplers: mean squared sine over that of the law they state",
        list(tightness),
        [[f"{ratio:.2f}" for ratio in tightness.values()]],
    )
    check_rivals(
        {f"{source.name}, p {NARROW}": results[source.name] for source in narrow if source.heavy}
        | {f"{source.name}, p {WIDE}": wide_results[source.name] for source in wide if source.heavy}
    )
    check_paper(many)
    check_angles(read_gau(given.data), many)
    print(f"\nCPU time: {time.process_time() + peers.cpu:.0f} s. The pictures are in {given.output}")


if __name__ == "__main__":
    main()
