"""`plan`: whether a table is large enough for a budget, and the noise to expect. It reads no data."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from dppca_spark.core.promise import Budget, Promise, epsilon_of
from dppca_spark.core.queries import COUNTS, NONNEGATIVE, PAIRS, VECTORS
from dppca_spark.errors import OptionError
from dppca_spark.methods import fit, kendall, labels, schedule, scores, wide
from dppca_spark.methods.estimate import Estimate
from dppca_spark.options import MAX_WIDTH, Options

_SENSITIVITIES = {"count": COUNTS, "center": VECTORS, "pull": VECTORS, "drift": VECTORS}
_LEAST_EPSILON, _MOST_EPSILON = 1e-4, 100.0  # Below the least, delta alone sets the noise.
_TRUSTED_DEGREES = 30  # A direction with a larger error may owe its gaps to the noise.


@dataclass(frozen=True, repr=False)
class Plan:
    """What to expect of a fit. `epsilon` is what one release may spend, and `total_epsilon` what all cost."""

    rows: int
    width: int
    epsilon: float
    delta: float
    releases: int
    total_epsilon: float
    estimator: str
    least_rows: int
    """With fewer, the fit stops after its count, or its directions are mostly noise."""
    lacks_rows: bool
    sigma: float
    """The noise on the matrix's diagonal. For `classical` it is in units of the clipping norm squared."""
    resolvable_gap: float
    """The smallest gap between eigenvalues that stands out from that noise."""
    steps: list[dict[str, Any]]
    """As they usually go. A fit may need more or fewer."""
    pairs: dict[str, Any] | None
    max_columns: int | None
    item_rows: int | None
    """The rows that a wide table's column or an unlisted label needs, if they have no other."""
    angle_errors: list[float]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self, verbose: bool = False) -> str:
        """The answer, and if `verbose` the noise of each step."""
        lines = [*self._answer(), *(f"Warning: {text}" for text in self.warnings)]
        if verbose:
            lines += ["", f"Noise can mix eigenvalues within {self.resolvable_gap:.3g} of each other.", ""]
            lines += [f"{'step':16}{'share':>8}{'sigma':>12}"]
            lines += [f"{one['name']:16}{one['share']:8.1%}{one['sigma']:12.4g}" for one in self.steps]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.summary()

    def _answer(self) -> Iterator[str]:
        if self.releases > 1:
            yield (
                f"Each of {self.releases:,} releases may spend epsilon {self.epsilon:g}, "
                f"and together they cost {self.total_epsilon:g}."
            )
        name = "g-DPPCA" if self.estimator == "kendall" else self.estimator
        yield (
            f"At epsilon {self.epsilon:g} and delta {self.delta:g}, {self.rows:,} rows of {self.width:,} columns are "
            f"{'too few' if self.lacks_rows else 'enough'} for {name}, which needs about {self.least_rows:,}."
        )
        if self.angle_errors:
            angles = ", ".join(f"{angle:.2g}" for angle in self.angle_errors)
            yield f"Nine times in ten, the noise turns the directions by at most {angles} degrees."
        if self.max_columns:
            yield f"It chooses at most {self.max_columns:,} columns."
        if self.item_rows:
            yield f"An item or label needs {self.item_rows:,} rows to be seen, or {5 * self.item_rows:,} if each has 25."


def plan(
    rows: Any, width: Any, options: Options, releases: Any = 1, like: Any = None, angle: Any = None
) -> Plan:
    """`like` is a release of a similar table. With `angle`, the plan has the least epsilon that gives that error."""
    if not options.private or (like is not None and not like.privacy):
        raise OptionError("A plan is for a private fit. Drop `method`, and give a private release as `like`.")
    width = like.column_choice["width"] if like is not None and like.column_choice else width
    width = len(options.items) if width is None and options.items else width
    for name, value, least in (("rows", rows, 2), ("width", width, 1), ("releases", releases, 1)):
        if isinstance(value, bool) or not (
            isinstance(value, Real) and least <= value < 1e15 and value % 1 == 0
        ):
            raise OptionError(f"`{name}` must be a whole number from {least} up, not {value!r}.")
    if options.k > width and options.k != 2:
        raise OptionError(f"`k` is {options.k}, but the number of columns is {width}.")

    def at(epsilon: Any) -> Plan:
        return _planned(int(rows), int(width), options, epsilon, int(releases), like)

    if angle is None:
        return at(options.epsilon)
    if like is None or not (isinstance(angle, Real) and 0 < float(angle) < 90):
        raise OptionError(
            "`angle` takes degrees between 0 and 90, and a release of a similar table as `like`."
        )
    low, high = _LEAST_EPSILON * math.sqrt(releases), _MOST_EPSILON
    while high > 1.002 * low:
        found = at(middle := math.sqrt(low * high))
        enough = max(found.angle_errors) <= float(angle) and not found.lacks_rows
        low, high = (low, middle) if enough else (middle, high)
    if high == _MOST_EPSILON:
        raise OptionError(
            f"Even an `epsilon` of {high:g} is not enough. Plan for more `rows` or a larger `angle`."
        )
    found = at(_rounded(high, 3, math.ceil))
    if max(like.angle_errors[: len(found.angle_errors)]) < _TRUSTED_DEGREES:
        return found
    doubt = "The directions of `like` are not all firm, so they may need far more. Plan for a smaller `k`."
    return replace(found, warnings=[*found.warnings, doubt])


def _planned(rows: int, width: int, options: Options, total: float, releases: int, like: Any) -> Plan:
    delta, replaces = options.delta or 0.0, options.neighbors == "replace"
    items = options.item_column is not None and not options.items
    unlisted = items + list((options.categories or {}).values()).count(None)
    terms: dict[str, Any] = {"calibration": options.calibration, "finds_labels": bool(unlisted)}
    promise = Promise(total, delta, neighbors=str(options.neighbors), **terms)
    if releases > 1:  # Each release's chance of showing a label comes out of the ledger's delta.
        left = delta - releases * promise.threshold_delta
        if left <= 0:
            raise OptionError("So many `releases` that find labels use up `delta`. List the labels.")
        each = epsilon_of(Budget(total, left).mu / math.sqrt(releases), delta) * (1 - 1e-8)
        promise = replace(promise, epsilon=_rounded(max(each, 1e-9), 4, math.floor))
    mu, started = promise.mu(rows if replaces else 0), options.start_from is not None
    is_wide = width > MAX_WIDTH or bool(options.max_columns)
    if is_wide and options.estimator != "classical":
        raise OptionError(
            f'Above {MAX_WIDTH:,} columns a fit has to choose some. Use `estimator="classical"`.'
        )
    chosen = min(options.max_columns or labels.USUAL_COLUMNS, width) if is_wide else None

    shares = {} if replaces else {"count": schedule.COUNT}
    shares |= {"labels": labels.share(rows, mu, unlisted, items)} if unlisted and not started else {}
    shares |= fit.method_of(options, is_wide).steps(options, rows, width, mu, started)
    shares.pop("directions", None)
    shares |= {"directions": max(1 - sum(shares.values()) - scores.share(options), 0.05)} | scores.steps(
        options
    )
    pairwise, steps = options.estimator == "kendall", {}
    for name, share in shares.items():
        of_pairs = pairwise and name == "directions"
        sensitivity = (PAIRS if of_pairs else _SENSITIVITIES.get(name, NONNEGATIVE))[0 if replaces else 1]
        sensitivity *= options.spatial_sign.bound**2 / rows if of_pairs else 1.0
        steps[name] = {
            "sensitivity": sensitivity,
            "sigma": sensitivity / mu / math.sqrt(share),
            "share": share,
        }

    sigma = steps["directions"]["sigma"] / (1 if pairwise else rows)
    gap = sigma * math.sqrt(2 * (chosen or width))
    # The eigenvalues add up to the sign's bound squared at most, so a gap of a quarter of that is a large one.
    least = max(
        fit.least_rows(options, width, mu, started, is_wide), 4 * rows * gap / options.spatial_sign.bound**2
    )
    sigmas = {"weights": wide.threshold(width) + 2, "labels": labels.SURE_SIGMAS}
    needs = [math.ceil(count * steps[name]["sigma"]) for name, count in sigmas.items() if name in steps]
    return Plan(
        rows,
        width,
        promise.epsilon,
        delta,
        releases,
        total,
        str(options.estimator),
        math.ceil(least),
        rows < least,
        sigma,
        gap,
        [{"name": name, **step} for name, step in steps.items()],
        kendall.pair_design(options, rows, width) if pairwise else None,
        chosen,
        max(needs, default=None),
        [] if like is None else _angles(like, options, sigma),
        ["The table is too small. Use more rows, a larger `epsilon` or fewer columns."]
        if rows < least
        else [],
    )


def _angles(like: Any, options: Options, sigma: float) -> list[float]:
    """From the earlier release's eigenvalues, with its noise scaled to this plan's."""
    if like.estimator != options.estimator:
        raise OptionError(f'`like` was fitted with `estimator="{like.estimator}"`. Plan for the same.')
    earlier = [step["sigma"] for step in like.privacy["steps"] if step["name"] == "directions"][-1]
    parts = like.privacy.get("parts", 1)
    earlier /= math.sqrt(parts) * (1 if like.estimator == "kendall" else like.n / parts)
    values, k = like.eigenvalues, int(options.k) or like.k
    noise, axes = np.sqrt(np.array(like.diagnostics["noise"]) * sigma / earlier), np.eye(len(values))
    errors = kendall.with_errors(
        Estimate(None, (), np.diag(values), values, axes[:, :k]), axes, noise
    ).angle_errors
    return np.asarray(errors).tolist()


def _rounded(value: float, digits: int, way: Any) -> float:
    factor = 10.0 ** (digits - 1 - math.floor(math.log10(value)))
    return way(value * factor) / factor
