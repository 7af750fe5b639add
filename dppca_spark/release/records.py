"""The dictionaries of a release, by key. pydantic holds a file to these types when it is written and loaded."""

from typing import Annotated, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict  # pydantic takes typing's own only from Python 3.12.

Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=0)]

ABOUT_PRIVACY = {"public_only", "weak_budget"}
"""The codes of the warnings that limit the promise. Only older releases have the further ones."""
ABOUT_PRIVACY |= {"upstream_step", "fitted_step", "unit_in_partitions", "large_epsilon", "large_delta"}


class SignRecord(TypedDict):
    """The spatial sign of a g-DPPCA fit."""

    name: str
    bound: float
    radius: float | None
    inner_radius: float | None


class PairsRecord(TypedDict):
    """Which pairs of rows g-DPPCA compared: all, or those within random groups."""

    design: Literal["all", "groups"]
    group_size: NotRequired[int]


class StepRecord(TypedDict):
    """One noisy sum. `share` is its part of mu squared."""

    name: str
    sensitivity: Positive
    sigma: Positive
    share: Positive


class PromiseRecord(TypedDict):
    """Who is protected, and at what cost: a release's own charge, or for a merge what its parts cost together."""

    epsilon: Positive
    delta: Annotated[float, Field(gt=0, lt=1)]
    mu: Positive
    privacy_unit: str | None
    neighbors: Literal["replace", "add-remove"]


class PrivacyRecord(PromiseRecord):
    """The guarantee."""

    threshold_delta: NotNegative
    """The part of `delta` that is the chance of finding a label which one person alone has."""
    rho: NotNegative
    calibration: str
    per_unit: str | None
    n_sigma: NotNegative | None
    steps: Annotated[list[StepRecord], Field(min_length=1)]
    epsilon_with_earlier: NotNegative
    """The cost of this release and of all that are behind it, for one person with all of their rows.

    With partitions, unless `cost.spans_partitions`, that is a person whose rows all lie in one partition.
    """
    delta_with_earlier: Positive
    rho_with_earlier: NotNegative
    epsilon_every_partition: NotRequired[NotNegative]
    """That cost for a person with rows in every partition."""
    epsilon_part_of_an_id: NotRequired[NotNegative]
    """That cost for one partition's rows of a person who has rows in others too, where it is higher."""
    parts: NotRequired[Count]
    """How many fits a merged release pools."""
    disjoint: NotRequired[bool]
    """The cost rests on the user's declaration that the parts of a merge hold different people."""


class ScreeRecord(TypedDict):
    """The variance along each released direction."""

    variances: list[NotNegative]


class HistogramRecord(TypedDict):
    """Counts over the first two scores. `sigma` is the noise on one cell."""

    x_edges: list[float]
    y_edges: list[float]
    counts: list[list[NotNegative]]
    groups: NotRequired[dict[str, list[list[NotNegative]]]]
    sigma: NotRequired[NotNegative]


class AlignmentRecord(TypedDict):
    """How far the directions moved from those of `align_to`, and how far chance alone could move them."""

    sine: NotNegative
    degrees: NotNegative
    direction_degrees: list[float]
    noise_degrees: NotRequired[NotNegative]
    beyond_noise: NotRequired[bool]


class PartitionRecord(TypedDict):
    column: str
    value: str


class LedgerRecord(TypedDict):
    """Where the ledger stood just after this release was charged."""

    path: str
    id: str
    total_epsilon: NotNegative
    delta: NotNegative
    spent_epsilon: NotNegative
    unit_spans_partitions: NotRequired[bool]


class FoldRecord(TypedDict):
    """Format 3 let one entry stand for many ancestors, whose partitions run from its own to `last_partition`."""

    ids: list[str]
    releases: Count
    last_partition: str | None
    mu_every_partition: Positive


class EarlierRecord(PromiseRecord):
    """A release that shaped this one. Its role is start_from, align_to, upstream, part or ancestor."""

    role: str
    id: str
    partition: PartitionRecord | None
    threshold_delta: NotRequired[NotNegative]
    ledger: NotRequired[str]
    """The ID of the ledger that it was charged to."""
    unit_spans_partitions: NotRequired[bool]
    merged: NotRequired[bool]
    """It costs nothing beyond its parts, which are listed too."""
    sides: NotRequired[list[list[str]]]
    """For each merge that was declared disjoint, outermost first: a name for it, and one for this entry's side."""
    unnamed_earlier: NotRequired[bool]
    """It was aligned to a release that it does not name, as the first version's were."""
    folded: NotRequired[FoldRecord]
    in_fold: NotRequired[bool]
    """A `folded` entry of the same list already holds its cost."""
    # Of a merged part: its noisy number of people (of rows without a privacy unit), and where they came from.
    n: NotRequired[Count]
    title: NotRequired[str | None]
    source: NotRequired[str | None]
    filter: NotRequired[str | None]
    time: NotRequired[str | None]


class ProvenanceRecord(TypedDict):
    """When the release was made, from which rows, on which ledger and from which earlier releases."""

    id: str | None
    time: str | None
    """When the run started. The first version recorded neither this nor its `version`."""
    version: str | None
    title: str | None
    source: str | None
    release_id: str | None
    ledger: LedgerRecord | None
    filter: str | None
    snapshot: str | None
    partition: PartitionRecord | None
    public_steps: bool
    """The user declared that the pipeline's earlier steps learn nothing from private rows."""
    earlier: list[EarlierRecord]
    unnamed_earlier: NotRequired[bool]


class DiagnosticsRecord(TypedDict):
    """What says how far the result can be trusted. Its counts are noisy. An estimator may add keys of its own."""

    measured_shares: Count
    """How many leading `variance_shares` were measured. The others assume elliptical data."""
    noise: list[NotNegative] | None
    """The standard deviation of the noise on each eigenvalue."""
    column_noise: NotRequired[list[NotNegative]]
    scale_errors: list[NotNegative] | None
    clipped_rows: NotNegative | None
    usable_rows: NotRequired[NotNegative | None]
    codes: list[str]
    warning_columns: list[list[str]]
    span_errors: NotRequired[list[NotNegative]]
    """As `angle_errors`, for the span of the first 1, 2, ... k directions."""
    standardize: NotRequired[bool]
    public_scale: NotRequired[list[Positive | None] | None]
    """The divisors that the user gave."""
    clipping: NotRequired[dict[str, NotNegative]]
    """The clipping norm that `robust` and a wide fit lend to `start_from`."""
    unshared_pairs: NotRequired[list[Count]]
    """Of a merge: the places in the flattened matrix whose two columns no part had together."""
    upgraded_from: NotRequired[Count]
    """The format that the release was first written in, if an older one. Its `angle_errors` cover the noise only."""


class ChoiceRecord(TypedDict):
    """The wide table from which a release's columns were chosen."""

    width: Count
    places: list[Count]
    """Where the release's columns stand among the table's, from 0."""
    variance_share: Annotated[float, Field(gt=0, le=1)]
    """The noisy share of the table's variance that they hold."""
    sources: dict[str, Count | None] | None
    """The table's columns as they are stored, with the length of each array. None for long form."""
    categories: dict[str, list[str]]
    unused: list[Count]
    """For a matrix, the places of the columns that were no features. `width` and `places` do not count them."""


class LongFormRecord(TypedDict):
    """The columns of a table in long form. The release's own are named `item_column=item`."""

    unit_column: str
    item_column: str
    value_column: str | None
