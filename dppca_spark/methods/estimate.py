"""What a fit hands on, and what an earlier release lends to it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dppca_spark.errors import Finding
from dppca_spark.methods.moments import Moments


@dataclass(frozen=True)
class Estimate:
    """All that a fit found, before it is written up as a release."""

    estimator: str | None
    """None for an exact method."""
    columns: tuple[str, ...]
    matrix: np.ndarray
    eigenvalues: np.ndarray
    """All of the matrix's, descending."""
    directions: np.ndarray
    """A column for each of the k directions."""
    variance_shares: np.ndarray | None = None
    angle_errors: np.ndarray | None = None
    """For each direction, the degrees that its error stays within in nine of ten draws. See `directions.LEVEL`."""
    center: np.ndarray | None = None
    scale: np.ndarray | None = None
    """The divisors of the columns. 0 marks a standardized column that is constant, and so has no weight."""
    scree: np.ndarray | None = None
    """The variances along the k directions."""
    histogram: dict[str, Any] | None = None
    moments: Moments | None = None
    margins: Any = None
    chosen: np.ndarray | None = None
    """If the columns were chosen from a wide table's, their places there."""
    diagnostics: dict[str, Any] = field(default_factory=dict)
    """Plain JSON values, stored with the release."""
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Start:
    """What `start_from` lends. Its columns need not be those of the new table."""

    estimator: str
    columns: tuple[str, ...]
    center: np.ndarray | None = None
    scale: np.ndarray | None = None
    moments: Moments | None = None
    margins: Any = None
    standardize: bool = False
    diagnostics: dict[str, Any] = field(default_factory=dict)
