"""`Release`: a release's data, with all that can be made from it at no cost."""

import os
from typing import Any, Self

import numpy as np

from dppca_spark import files
from dppca_spark.errors import InputError, OptionError
from dppca_spark.methods.scores import draw_points
from dppca_spark.options import Reading
from dppca_spark.release import loadings, regress, score, synthetic, write_up
from dppca_spark.release.model import ReleaseData
from dppca_spark.report import page, summary
from dppca_spark.tables.layout import Layout
from dppca_spark.tables.outputs import Scorer, with_columns


class Release(ReleaseData):
    """The result of `fit` or `merge`. If it is private, then so is all that is made from it alone.

    Its attributes are the release file's keys, with numpy arrays for the numeric ones. `print(release)` gives a
    summary, and `dppca_spark.release.records` lists the keys of the dictionaries.

    >>> release.columns, release.directions.shape, release.privacy["epsilon"]
    (['a', 'b', 'c'], (3, 2), 1.0)
    """

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read the release at `path`, a local path or a URI. A damaged file is an `InputError`.

        >>> release.save("visits.json")
        >>> dp.Release.load("visits.json").estimator
        'classical'
        """
        return cls.from_json(files.read_bytes(path), f'"{path}"')

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the release, whole or not at all.

        Args:
            path: A local path or a URI.
            overwrite: Whether to replace a file that is there. The fit's table, a ledger and its stored releases
                are never replaced.

        >>> release.save("latest.json", overwrite=True)
        """
        refuse_own_table(self, path)
        with files.draft(path, overwrite) as file:
            file.writelines(self.pieces())

    def transform(
        self, table: Any, on_invalid: str | None = None, engine: str | None = None, **reading: Any
    ) -> Any:
        """The table with the scores pc1..pck added, or for an array the n by k scores.

        A table in long form gives one row for each privacy unit: its ID and its scores.

        The scores of single rows are NOT private: they are as sensitive as the rows themselves.

        Args:
            table: Whatever `fit` takes. Columns are matched by name, and an array's by position. A Spark
                DataFrame is scored lazily.
            on_invalid: As in the fit unless given. "fill" puts a missing cell at the center, "skip" gives its row
                null scores, and "error" refuses it.
            engine: "local" or "spark", for a path.
            **reading: The options of `fit` that say how a path is read, such as `format` or `delimiter`.

        >>> list(release.transform(table).columns)
        ['a', 'b', 'c', 'pc1', 'pc2']
        """
        return score.transform(self, table, on_invalid, engine, Reading.of(reading), "added")

    def inverse_transform(self, scores: Any) -> Any:
        """The rows that these scores stand for, in the columns' own units.

        Args:
            scores: An array with k columns, or a table with the columns pc1..pck.

        >>> np.allclose(release.inverse_transform(np.zeros((1, 2))), release.center)
        True
        """
        layout, rebuilt = Layout.from_facts(score.score_names(self), {}, "skip"), score.rebuilder(self)
        return with_columns(scores, Scorer(layout, rebuilt, self.columns), "replaced")

    def reconstruction_error(
        self, table: Any, on_invalid: str | None = None, engine: str | None = None, **reading: Any
    ) -> Any:
        """One number a row: its squared distance from the row that its scores stand for, in scaled units.

        It is as sensitive as the rows. The arguments are those of `transform`.

        >>> release.reconstruction_error(table.to_numpy()[:5]).shape
        (5,)
        """
        errors = score.residual(self)
        scorer = Scorer(score.scoring_layout(self, on_invalid), errors, ["reconstruction_error"])
        return with_columns(table, scorer, "series", Reading.of(reading), engine)

    def with_k(self, k: int | float) -> Self:
        """The same release with another number of directions.

        Args:
            k: That number, or below 1 the share of the variance that the fewest directions must explain.

        >>> release.with_k(3).directions.shape
        (3, 3)
        """
        return self.of(write_up.with_k(self, k))

    def with_standardize(self, standardize: bool = True) -> Self:
        """The PCA of the correlations, from the same fit. With False, that of the columns in their own units.

        It needs a `classical` release. A histogram is of the old scores, and so is left out.

        >>> np.allclose(release.with_standardize().scale, table.std(), rtol=0.1)
        True
        """
        return self.of(write_up.with_standardize(self, standardize))

    @property
    def loadings(self) -> Any:
        """The directions as a pandas DataFrame, with a row for each column.

        >>> list(release.loadings.index), list(release.loadings.columns)
        (['a', 'b', 'c'], ['pc1', 'pc2'])
        """
        return self._by_direction(self.directions)

    def loading_intervals(self, level: float = 0.9) -> tuple[Any, Any]:
        """The low and the high end for each loading, both shaped as `loadings`.

        Args:
            level: How often such an interval should hold the table's own value.

        >>> low, high = release.loading_intervals(0.9)
        >>> bool((low <= release.loadings).all(axis=None))
        True
        """
        low, high = loadings.intervals(self, level)
        return self._by_direction(low), self._by_direction(high)

    def varimax(self) -> Any:
        """`loadings`, rotated within their span so that each direction has a few large ones.

        The rotated directions are ordered by their variance. `transform` still uses the principal ones.

        >>> release.varimax().shape
        (3, 2)
        """
        return self._by_direction(loadings.varimax(self))

    @property
    def reliable_k(self) -> int:
        """The largest number of leading directions, up to `k`, whose span stands out from chance; or 0.

        >>> release.reliable_k
        2
        """
        return loadings.reliable_k(self)

    def covariance(self) -> Any:
        """The columns' covariance in their own units, as a positive semidefinite pandas DataFrame.

        Like `correlation`, `describe`, `regress` and `sample_rows`, it needs a `classical` release.

        >>> np.allclose(release.covariance(), table.cov(), atol=0.5)
        True
        """
        return loadings.covariance(self, standardized=False)

    def correlation(self) -> Any:
        """The columns' correlations, as a positive semidefinite pandas DataFrame.

        >>> np.allclose(release.correlation(), table.corr(), atol=0.1)
        True
        """
        return loadings.covariance(self, standardized=True)

    def describe(self) -> Any:
        """A pandas DataFrame with a row for each column: its share missing, mean, deviation and quartiles.

        >>> list(release.describe().index)
        ['a', 'b', 'c']
        """
        return synthetic.describe(self)

    def regress(self, target: str, k: int | None = None, predictors: Any = None) -> regress.Regression:
        """A linear model of one column on others. It is as private as the release.

        Args:
            target: The column to predict. For a 0/1 column, the predictions rank rows as a linear discriminant
                does. For a label, such as "region=north", the category's other labels are not predictors.
            k: Use only the predictors' k leading principal components. By default it is least squares on all.
            predictors: The columns to predict from. By default, all others.

        >>> model = release.regress("a")
        >>> list(model.coefficients.index), len(model.predict(table)) == len(table)
        (['b', 'c'], True)
        """
        return regress.regress(self, target, k, predictors)

    def sample_rows(self, n: int, seed: int | None = None) -> Any:
        """Synthetic rows as a pandas DataFrame, with the released correlations and each column's own distribution.

        A release without margins, as of a wide table, gives Gaussian numbers.

        Args:
            n: How many rows.
            seed: Makes the draw repeatable. It has nothing to do with the privacy noise.

        >>> release.sample_rows(1000, seed=1).shape
        (1000, 3)
        """
        return synthetic.sample_rows(self, n, seed)

    def sample_scores(self, n: int, group: str | None = None, seed: int | None = None) -> np.ndarray:
        """Synthetic (pc1, pc2) points from the released histogram.

        Args:
            n: How many points.
            group: One of the fit's `groups`, to draw from its counts alone.
            seed: Makes the draw repeatable. It has nothing to do with the privacy noise.

        >>> dp.fit(table, epsilon=1, histogram=True).sample_scores(100, seed=1).shape
        (100, 2)
        """
        if self.histogram is None:
            raise OptionError("This release has no histogram to draw from. Fit with `histogram=True`.")
        return draw_points(self.histogram, n, group, seed)

    def plot(self, kind: str = "loadings", ax: Any = None) -> Any:
        """Draw the release, and return the matplotlib figure. It needs the `plot` extra.

        Args:
            kind: "scree", "loadings", "histogram" or "biplot".
            ax: Matplotlib axes to draw in. Without them the plot gets a figure of its own, which a notebook shows.

        >>> release.plot("scree").savefig("scree.png")
        """
        return page.plot(self, kind, ax)

    def summary(self, verbose: bool = False) -> str:
        """The result, the promise and the warnings as text. `print(release)` and a notebook show the same.

        Args:
            verbose: Also give the fit's settings, and the noise of each step.

        >>> len(release.summary(verbose=True)) > len(release.summary())
        True
        """
        return summary.summary(self, verbose)

    def _by_direction(self, values: np.ndarray) -> Any:
        return loadings.frame(values, self.columns, score.score_names(self))

    def __repr__(self) -> str:
        return self.summary()


def refuse_own_table(release: ReleaseData, path: str | os.PathLike[str]) -> None:
    """Refuse to write over a table that the release, or one of its merged parts, was fitted on."""
    records: list[Any] = [release.provenance, *release.provenance["earlier"]]
    # Of a local table, the source is only the last part of its path.
    if f"/{files.canonical(path)}".endswith(tuple(f"/{one.get('source')}/" for one in records)):
        raise InputError(f'"{path}" has the name of this release\'s table. Choose another path.')
