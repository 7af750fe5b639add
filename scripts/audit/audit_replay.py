"""The replay: a whole fit is run again on a neighbouring table, with the same random choices and noisy answers.

If all that comes out is the same, it depends on the rows only through those answers. And no step's exact sums may
differ by more than the sensitivity that it was charged for.
"""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np

import dppca_spark as dp
from dppca_spark.core import noise, table
from dppca_spark.core.accountant import Accountant


@dataclass
class Run:
    """What one fit did, step by step, and all that it let out."""

    names: list[str] = field(default_factory=list)
    exact: list[Any] = field(default_factory=list)
    answers: list[np.ndarray] = field(default_factory=list)
    sensitivities: list[float] = field(default_factory=list)
    sigmas: list[float] = field(default_factory=list)
    output: Any = None


@dataclass(frozen=True)
class Replay:
    first: Run
    second: Run

    @property
    def moves(self) -> dict[str, float]:
        """The largest move of each step's sums, over its sensitivity."""
        moves: dict[str, float] = {}
        steps = zip(
            self.first.names, self.first.exact, self.second.exact, self.first.sensitivities, strict=False
        )
        for name, one, other, sensitivity in steps:
            moves[name] = max(moves.get(name, 0.0), _distance(one, other) / sensitivity)
        return moves

    @property
    def sound(self) -> bool:
        return self.first.output == self.second.output and all(move <= 1 for move in self.moves.values())


def replay(first: Any, second: Any, **options: Any) -> Replay:
    """Fit the first table, and then the second with the first's answers."""
    seed = noise.seed()
    original = _recorded(first, options, seed, None)
    return Replay(original, _recorded(second, options, seed, original))


def _distance(one: Any, other: Any) -> float:
    if isinstance(one, dict):  # A label that passes the floor in one table alone is the threshold's concern.
        return math.hypot(*(one[name] - other[name] for name in one.keys() & other.keys()))
    return float(np.linalg.norm(one - other)) if one.shape == other.shape else math.inf


def _recorded(source: Any, options: dict[str, Any], seed: int, original: Run | None) -> Run:
    run, release, totals = Run(), Accountant.release, table.label_totals
    labels: dict[str, float] = {}

    def recording(
        account: Accountant, name: str, sensitivity: float, share: float, moved: int, answer: Any
    ) -> Any:
        def answered(add_noise: Callable[[np.ndarray], np.ndarray], sigma: float) -> np.ndarray:
            def watched(sums: np.ndarray) -> np.ndarray:
                run.exact.append(labels if name == "labels" else sums.copy())
                return add_noise(sums)

            found, place = answer(watched, sigma), len(run.answers)
            if original and original.names[place : place + 1] == [name]:
                found = original.answers[place]
            run.names.append(name)
            run.answers.append(found.copy())
            run.sensitivities.append(account.steps[-1].sensitivity)
            run.sigmas.append(sigma)
            return found.copy()

        return release(account, name, sensitivity, share, moved, answered)

    def counted(*given: Any) -> Any:
        labels.update(found := totals(*given))
        return found

    with (
        patch.object(Accountant, "release", recording),
        patch.object(table, "label_totals", counted),
        patch.object(noise, "seed", lambda: seed),
        _messages() as messages,
    ):
        try:
            result = dp.fit(source, **options)
            content = result.to_dict()
            content["provenance"] |= {"time": None, "id": None}
            summary = result.summary(verbose=True).replace(result.provenance["time"], "")
            run.output = content, summary.replace(result.provenance["id"], "")
        except dp.NotReady as error:
            run.output = str(error)
    run.output = run.output, messages
    return run


@contextmanager
def _messages() -> Iterator[list[str]]:
    """Collects the log and the warnings. A line of progress shows only the time, which is not protected."""
    lines: list[str] = []
    log, handler = logging.getLogger("dppca_spark"), logging.Handler()
    handler.emit = lambda record: None if record.module == "progress" else lines.append(record.getMessage())
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield lines
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    lines.extend(str(one.message) for one in caught if one.category is not ResourceWarning)
