"""`plan`: whether a table is large enough for a budget, and the noise to expect. It reads no data."""

import math
from bisect import bisect_left
from dataclasses import asdict, dataclass, replace
from decimal import ROUND_DOWN, Context
from typing import Any

import numpy as np

from dppca_spark.core.promise import Budget, Promise, epsilon_of
from dppca_spark.core.queries import COUNTS, NONNEGATIVE, PAIRS, VECTORS
from dppca_spark.errors import OptionError, whole_number
from dppca_spark.methods import directions, fit, kendall, schedule, scores, wide
from dppca_spark.options import MAX_WIDTH, MOST, Options

_SENSITIVITIES = {"count": COUNTS, "center": VECTORS, "pull": VECTORS, "drift": VECTORS}
_EPSILONS = [digits / 10**power for power in range(5, 0, -1) for digits in range(100, 1000)]
"""Those of three digits from 0.001 to 99.9, among which `angle` chooses."""
_ROWS_FOR_A_CHOICE = 1000
"""Times the weights' noise: the rows with which some dozens of columns stand out, if popularity falls as 1 / rank."""
_LEAST_FOR_MATRIX = 0.05  # On a tiny table the other steps would ask for all of the budget.
_LARGE_GAP = 0.25  # Between two eigenvalues, as a share of their sum. At least that must stand out.
_TO_PASS = 2  # A weight so many deviations above the threshold passes it 49 times in 50.
_DIGITS, _SAFE_SIDE = 4, 1 - 1e-8  # How each release's epsilon is rounded down.
_TRUSTED_DEGREES = 30  # A direction with a larger error may owe its gaps to the noise.


@dataclass(frozen=True, repr=False)
class Plan:
    """What to expect of a fit. `epsilon` is what each of the `releases` may spend."""

    rows: int
    width: int
    estimator: str | None
    epsilon: float
    delta: float
    releases: int
    total_epsilon: float
    """What all the releases cost together."""
    sigma: float
    """The noise on the matrix's diagonal. But for g-DPPCA, it is in units of the clipping norm squared."""
    least_rows: int
    """With fewer, the fit stops after its count, or its directions are mostly noise."""
    item_rows: int
    """The rows that a wide table's column or an unlisted label needs, if they have no other. Otherwise 0."""
    steps: list[dict[str, Any]]
    angle_errors: list[float]
    warnings: tuple[str, ...] = ()

    @property
    def lacks_rows(self) -> bool:
        return self.rows < self.least_rows

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"lacks_rows": self.lacks_rows}

    def summary(self, verbose: bool = False) -> str:
        """The answer, and if `verbose` the noise of each step."""
        name = "g-DPPCA" if self.estimator == "kendall" else self.estimator
        given = f"At epsilon {self.epsilon:g} and delta {self.delta:g}, {self.rows:,} rows of {self.width:,} columns"
        verdict = "too few" if self.lacks_rows else "enough"
        lines = [f"{given} are {verdict} for {name}, which needs about {self.least_rows:,}."]
        if self.lacks_rows:
            lines += ["Use more rows, a larger `epsilon` or fewer columns."]
        if self.releases > 1:
            lines.insert(0, f"Each of {self.releases:,} releases may spend epsilon {self.epsilon:g}.")
        if self.angle_errors:
            angles = ", ".join(f"{angle:.2g}" for angle in self.angle_errors)
            lines += [f"Nine times in ten, the noise turns the directions by at most {angles} degrees."]
        if self.item_rows:
            lines += [f"An item or label needs {self.item_rows:,} rows, or five times that if a row has 25."]
        lines += [f"Warning: {text}" for text in self.warnings]
        if verbose:
            lines += ["", f"{'step':16}{'share':>8}{'sigma':>12}"]
            lines += [f"{one['name']:16}{one['share']:8.1%}{one['sigma']:12.4g}" for one in self.steps]
        return "\n".join(lines)

    __repr__ = summary


def plan(rows: Any, width: Any, options: Options, releases: Any, like: Any, angle: Any) -> Plan:
    """`like` is a release of a similar table. With `angle`, the plan has the least epsilon that gives that error."""
    if not options.private or (like and like.estimator != options.estimator):
        raise OptionError("A plan is for a private fit, and `like` must be a release of its `estimator`.")
    width = like.column_choice["width"] if like and like.column_choice else width or len(options.items or ())
    sizes = _count("rows", rows), _count("width", width), _count("releases", releases)
    if options.k > max(width, 2):
        raise OptionError(f"`k` is {options.k}, but the number of columns is {width}.")
    if angle is None:
        return _planned(*sizes, options.epsilon, options, like)
    if not (like and isinstance(angle, int | float) and 0 < angle < 90):
        raise OptionError("`angle` takes degrees between 0 and 90, and a similar release as `like`.")

    def enough(epsilon: float) -> bool:
        found = _planned(*sizes, epsilon, options, like)
        return max(found.angle_errors) <= angle and not found.lacks_rows

    if not enough(_EPSILONS[-1]):
        raise OptionError("No useful `epsilon` is enough. Plan for more `rows` or a larger `angle`.")
    found = _planned(*sizes, _EPSILONS[bisect_left(_EPSILONS, True, key=enough)], options, like)
    doubt = "The directions of `like` are not firm, so they may need far more. Lower `k`."
    firm = max(like.angle_errors[: len(found.angle_errors)]) <= _TRUSTED_DEGREES
    return found if firm else replace(found, warnings=(doubt,))


def _count(name: str, value: Any) -> int:
    """1e6 is one too."""
    return whole_number(name, int(value) if isinstance(value, float) and value % 1 == 0 else value, 1, MOST)


def _planned(rows: int, width: int, releases: int, epsilon: Any, options: Options, like: Any) -> Plan:
    """What follows from the table's shape, if all releases together may spend `epsilon`."""
    started, replaces = options.start_from is not None, options.neighbors == "replace"
    items = bool(options.item_column and not options.items)
    unlisted = 0 if started else items + list((options.categories or {}).values()).count(None)
    whole = Promise(epsilon, options.delta or 0.0, None, str(options.neighbors))
    each = _divided(replace(whole, calibration=options.calibration, finds_labels=unlisted > 0), releases)
    mu = each.mu(rows if replaces else 0)
    is_wide = width > MAX_WIDTH or bool(options.max_columns) or (items and not options.bars_choice)
    if is_wide and options.bars_choice:
        raise OptionError(f"This fit has to choose its columns, but {options.bars_choice}.")

    shares = {} if replaces else {"count": schedule.COUNT}
    shares |= {"labels": wide.share_for_labels(rows, mu, unlisted, items)} if unlisted else {}
    shares |= fit.method_of(options, is_wide).steps(options, rows, width, mu, started)
    shares["directions"] = max(1 - sum(shares.values()) - scores.share(options), _LEAST_FOR_MATRIX)
    steps, sigmas = [], {}
    for name, share in (shares | scores.steps(options)).items():
        of_pairs = name == "directions" and options.estimator == "kendall"
        kind = PAIRS if of_pairs else _SENSITIVITIES.get(name, NONNEGATIVE)
        sigmas[name] = (kind.replaced if replaces else kind.added) / mu / math.sqrt(share)
        unit = options.spatial_sign.bound**2 / rows if of_pairs else 1.0  # Kendall's matrix is a mean.
        steps.append({"name": name, "sigma": sigmas[name] * unit, "share": share})

    used = min(options.max_columns or wide.USUAL_COLUMNS, width) if is_wide else width
    for_gap = sigmas["directions"] * math.sqrt(2 * used) / _LARGE_GAP
    for_choice = _ROWS_FOR_A_CHOICE * sigmas.get("weights", 0) if width > MAX_WIDTH else 0
    least = math.ceil(max(fit.least_rows(options, width, mu, started, is_wide), for_gap, for_choice))
    if_listed = sigmas.get("weights", 0) * (wide.threshold(width) + _TO_PASS)
    item = math.ceil(max(if_listed, sigmas.get("labels", 0) * wide.SURE_SIGMAS))
    noisiness = _noisiness(rows, mu, shares["directions"], options.neighbors)
    angles = _angles(like, int(options.k) or like.k, noisiness) if like else []
    asked = rows, width, options.estimator, each.epsilon, each.delta, releases, epsilon
    sigma = sigmas["directions"] * options.spatial_sign.bound**2 / rows
    return Plan(*asked, sigma, least, item, steps, angles)


def _divided(whole: Promise, releases: int) -> Promise:
    """The promise of one of so many releases, with its epsilon rounded down to a few digits."""
    if releases == 1:
        return whole
    # Each release's chance of showing a label comes out of the total delta.
    if (left := whole.delta - releases * whole.threshold_delta) <= 0:
        raise OptionError("So many `releases` that find labels would use up `delta`. List the labels.")
    each = epsilon_of(Budget(whole.epsilon, left).mu / math.sqrt(releases), whole.delta) * _SAFE_SIDE
    return replace(whole, epsilon=float(Context(_DIGITS, ROUND_DOWN).create_decimal(each)))


def _noisiness(rows: float, mu: float, share: float, neighbors: str | None) -> float:
    """What the matrix's noise is in proportion to."""
    return math.sqrt((1 + (neighbors == "replace")) / share) / mu / rows


def _angles(like: Any, k: int, noisiness: float) -> list[float]:
    """From the earlier release's eigenvalues, with its noise scaled to this plan's. Merged parts add their noise."""
    privacy, earlier = like.privacy, (like.provenance or {}).get("earlier", [])
    mus = [one["mu"] for one in earlier if one["role"] == "part"] or [privacy["mu"]]
    share = [step["share"] for step in privacy["steps"] if step["name"] == "directions"][-1]
    before = math.hypot(*(_noisiness(like.n, mu, share, privacy["neighbors"]) for mu in mus))
    values, axes = like.eigenvalues, np.eye(len(like.eigenvalues))
    noise = np.sqrt(np.array(like.diagnostics["noise"]) * noisiness / before)
    drawn = (matrix / noise.max() ** 2 for matrix in kendall.draws(np.diag(values), noise))
    return directions.angle_errors(values / noise.max() ** 2, axes, k, drawn)[0].tolist()
