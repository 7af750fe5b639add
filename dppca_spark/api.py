"""`fit`, `plan`, `merge` and `compare`, as users call them."""

import os
from collections.abc import Iterable
from typing import Any

from dppca_spark import files, run
from dppca_spark.backends.failures import process_failures
from dppca_spark.errors import InputError, OptionError
from dppca_spark.methods import plan as planning
from dppca_spark.methods.plan import Plan
from dppca_spark.options import Options
from dppca_spark.release import compare as comparing
from dppca_spark.release import merge as merging
from dppca_spark.release.compare import Comparison
from dppca_spark.result import Release
from dppca_spark.upstream import check_steps

ReleaseOrPath = Release | str | os.PathLike[str]
Releases = ReleaseOrPath | Iterable[ReleaseOrPath]


def fit(table: Any, k: float = 2, *, engine: str | None = None, **options: Any) -> Release:
    """Release the k leading principal directions of a table, with differential privacy.

    Every call spends its `epsilon` anew. All errors are `DPPCAError`s. The everyday options are below, and
    docs/reference.md and `dppca-spark fit --help-all` have them all. None stands for an option's default.

    Args:
        table: A Spark or pandas DataFrame, anything with Arrow's stream interface, a dense or sparse matrix, or a
            path, URI or "table:name".
        k: The number of directions. Below 1, it asks for the fewest that explain this share of the variance.
        engine: "spark" or "local". By default, tables in memory and local files are read in this process.
        epsilon, delta: The privacy budget of the whole fit. Smaller is more private. `delta` is 1e-9 unless given.
        privacy_unit: The ID column, if a person has several rows. All of a person's rows are then protected together.
        standardize: Divide each column by its spread. Use it where columns have different units.
        estimator: "classical", the default, is ordinary PCA. "robust" and "kendall", which is g-DPPCA, resist outliers.
        columns, exclude: The columns to use or to leave out. By default every numeric column is used.
        categories: Columns whose labels become 0/1 columns. A list of names has their labels found privately, and
            {"region": ["north", "south"]} gives public ones.
        missing_values: Numbers that stand for a missing cell, such as [-99], or such lists by column.
        item_column, value_column: For long form, with `privacy_unit`: the column that names an item, and the one
            whose values are summed by person and item.
        ledger, release_id: The path of a `Ledger` that keeps the total spent, and a name under which a rerun is free.
        partition: One value of the ledger's partition column, such as a day. Only those rows are read and charged.
        start_from: An earlier private release, or its path. Its center, scales and labels are reused, which leaves
            more of the budget for the directions.

    Returns:
        All that may be published. Its warnings are also issued as `DPPCAWarning`.

    >>> rows = np.random.default_rng(0).normal(size=(20_000, 3)) * [1, 5, 2]
    >>> release = dp.fit(rows, epsilon=1.0)
    >>> release.loadings.abs().round(1)
        pc1  pc2
    x1  0.0  0.0
    x2  1.0  0.0
    x3  0.0  1.0
    >>> release.transform(rows).shape
    (20000, 2)
    """
    chosen = Options.of({"k": k, **options})
    return run.fit(table, chosen, engine, check_steps(chosen))


def plan(
    rows: float,
    width: int | None = None,
    *,
    releases: int = 1,
    like: ReleaseOrPath | None = None,
    angle: float | None = None,
    **options: Any,
) -> Plan:
    """Forecast the noise of a private fit. It reads no data and spends nothing.

    Args:
        rows: About how many rows the table has. With a `privacy_unit`, how many people.
        width: The number of columns. By default, that of `like`.
        releases: How many releases share the budget. The plan's `epsilon` is then what each of them may spend.
        like: A release of a similar table, or its path. The plan then has the `angle_errors` to expect.
        angle: With `like` and in place of `epsilon`: the largest angle error to allow, in degrees. The plan's
            `epsilon` is then the least that gives it.
        **options: Those of `fit`, such as `epsilon` and `estimator`.

    What each night may spend, if a year of nightly releases is to cost epsilon 3:

    >>> round(dp.plan(rows=10**6, width=20, epsilon=3.0, delta=1e-6, releases=365).epsilon, 2)
    0.12
    """
    if angle is not None:
        if options.get("epsilon") is not None:
            raise OptionError("`angle` asks for the least `epsilon` that gives it. Give one of the two.")
        options["epsilon"] = 1.0  # Where the search starts.
    if similar := None if like is None else run.loaded(like):
        width = width or len(similar.columns)
        given = {name: one for name, one in options.items() if one is not None}
        alike = {name: getattr(similar, name) for name in ("k", "estimator", "neighbors")}
        alike["standardize"] = similar.scale is not None and "scale" not in given
        alike["max_columns"] = len(similar.columns) if similar.column_choice else None
        alike["per_unit"] = similar.privacy and similar.privacy.get("per_unit")
        options = alike | given
    if options.get("per_unit") and not options.get("privacy_unit"):
        options["privacy_unit"] = "person"  # No table is read, so the column needs no real name.
    return planning.plan(rows, width, Options.of(options).resolved(), releases, similar, angle)


@process_failures()
def merge(
    releases: Releases, title: str | None = None, *, disjoint: bool = False, force: bool = False
) -> Release:
    """Pool several releases into one, as if their tables were stacked. It costs no budget.

    Args:
        releases: Each is a release, its path or URI, or a folder, which stands for the .json files in it. They must
            have the same estimator, privacy unit and neighbours, and should hold different rows.
        title: What the merged data is, for the release and the report.
        disjoint: Declares that no person is in two parts, as at different sites. The cost is then the largest part's.
        force: Merge even where a column's scale differs a thousandfold between parts, which suggests other units.

    >>> months = np.random.default_rng(0).normal(size=(2, 10_000, 3)) * [1, 5, 2]
    >>> both = dp.merge([dp.fit(rows, epsilon=1.0) for rows in months], title="January and February")
    >>> round(both.n, -3)
    20000
    """
    listed = [releases] if isinstance(releases, str) or not isinstance(releases, Iterable) else releases
    given = (part for one in listed for part in _unfolded(one))
    parts = (part if isinstance(part, Release) else (f'"{part}"', run.loaded(part)) for part in given)
    return run.warned_of(Release.of(merging.merge(parts, title, disjoint, force)))


def compare(before: ReleaseOrPath, after: ReleaseOrPath) -> Comparison:
    """What changed between two `classical` releases, beyond their noise and chance. It costs no budget.

    >>> moved = dp.fit(table.assign(a=table["a"] + 50), epsilon=1.0)
    >>> dp.compare(release, moved).changed_columns
    ['a']
    """
    return comparing.compare(run.loaded(before), run.loaded(after))


def _unfolded(release: ReleaseOrPath) -> list[ReleaseOrPath]:
    names = files.names_in(release) if isinstance(release, str | os.PathLike) else None
    if names is None:
        return [release]
    found = [name for name in names if name.endswith(".json") and not name.startswith(".")]
    if not found:
        raise InputError(f'The folder "{release}" holds no .json file. Check the path.')
    return [f"{str(release).rstrip('/')}/{name}" for name in found]
