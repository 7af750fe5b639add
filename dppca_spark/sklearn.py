"""A scikit-learn transformer that stands in for `sklearn.decomposition.PCA`. Needs the `sklearn` extra."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import validation

from dppca_spark import errors, run, upstream
from dppca_spark.backends.failures import process_failures
from dppca_spark.methods.wide import USUAL_COLUMNS
from dppca_spark.options import FIT_OPTIONS, MAX_WIDTH, ONLY_GDPPCA, Options, column_name, reworded
from dppca_spark.release import score
from dppca_spark.result import Release
from dppca_spark.tables.outputs import Scorer, with_columns

BEFORE_1_6 = not hasattr(validation, "validate_data")  # That version renamed the checks of the input.
# scikit-learn's interface settles the first four. Long form would not give a row for each row of X.
NOT_OFFERED = ("k", "columns", "center", "scree", "item_column", "value_column", "items")
# To give one of g-DPPCA's options selects it, so here they default to None.
OFFERED = [name for name in FIT_OPTIONS if name not in NOT_OFFERED]
OPTIONS = {name: None if name in ONLY_GDPPCA else Options.model_fields[name].default for name in OFFERED}


class InputError(errors.InputError, ValueError):
    """Also a ValueError, which is what scikit-learn's callers catch."""


class OptionError(errors.OptionError, ValueError):
    """Also a ValueError, which is what scikit-learn's callers catch."""


def _spelled(name: str, value: Any) -> str | None:
    return f"`n_components{'' if value is ... else f'={value}'}`" if name == "k" else None


@contextmanager
def _in_its_terms() -> Iterator[None]:
    """Our refusals as ValueErrors, with `k` called `n_components`."""
    try:
        with reworded(_spelled), process_failures():
            yield
    except (errors.InputError, errors.OptionError) as error:
        raise (InputError if isinstance(error, errors.InputError) else OptionError)(*error.args) from None


def _with_options(signature: inspect.Signature) -> inspect.Signature:
    *named, options = signature.parameters.values()
    keyword = options.replace(kind=options.KEYWORD_ONLY)
    return inspect.Signature([*named, *(keyword.replace(name=key, default=OPTIONS[key]) for key in OPTIONS)])


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Differentially private PCA, with the methods and attributes of scikit-learn's.

    The fitted attributes are private. The scores of single rows are NOT, nor is a model that is trained on them.

    Parameters
    ----------
    n_components : int, float or None
        A number of directions, a share of the variance below 1, or None for all.
    epsilon, delta : float
        The privacy budget. **Every `fit` spends it anew**, each fold too. A `ledger` keeps the total.
    whiten : bool
        Divide each score by its released standard deviation.
    standardize, categories
        Scale and encode privately. Missing cells are handled too. A fit is refused after a step that may learn from
        the rows, such as StandardScaler, and in a search over options.
    public_steps : bool
        Declare that those steps and searches are harmless. The release says that this was declared.

    The others are those of `dppca_spark.fit`. Every column is a feature, unless it is in `exclude` or holds IDs. An
    array's columns are named x1, x2 and so on. There is no `random_state`, as whoever knew the seed could subtract
    the noise. **A split by position voids the guarantee**: with `train_test_split` or `KFold`, one more row shifts
    all the others. Split by a hash of the ID, as docs/guides/pipelines.md shows.

    Attributes
    ----------
    release_ : Release
        What may be published. The attributes below are copies from it. `transform` follows an edit to them,
        such as a flipped sign, and the release stays as it was.
    components_, explained_variance_, explained_variance_ratio_, singular_values_, noise_variance_, mean_
        As in scikit-learn. They have an entry for each of `release_.columns`, so one for each label. For a wide X
        they have one for each of its columns, which is 0 for those that were not chosen.
    scale_ : array or None
        What the centred columns are divided by.
    n_components_, n_samples_, n_features_in_, feature_names_in_
        As in scikit-learn, except that `n_samples_` is noisy.

    Examples
    --------
    >>> from dppca_spark.sklearn import PCA
    >>> X = np.random.default_rng(0).normal(size=(20_000, 3)) * [1, 5, 2]
    >>> PCA(n_components=2, epsilon=1.0).fit_transform(X).shape
    (20000, 2)
    """

    def __init__(self, n_components: float | None = None, *, whiten: bool = False, **options: Any) -> None:
        inspect.signature(PCA).bind(**options)  # Raises Python's own error for an unknown keyword.
        self.n_components, self.whiten = n_components, whiten
        self.__dict__.update(OPTIONS | options)

    # scikit-learn, `help` and notebooks read the parameters off the signature.
    __init__.__signature__ = _with_options(inspect.signature(__init__))  # type: ignore[attr-defined]

    @_in_its_terms()
    def __sklearn_clone__(self) -> Self:
        """A search clones before it fits, and would turn a refusal in `fit` into a score of NaN."""
        upstream.check_search(self.method in (None, "private"), self.public_steps)
        return super().__sklearn_clone__()

    @_in_its_terms()
    def fit(self, X: Any, y: Any = None) -> Self:
        """Make a release from a DataFrame, an array or a sparse matrix. It spends `epsilon` anew, and ignores y.

        >>> from dppca_spark.sklearn import PCA
        >>> PCA(2, epsilon=1.0).fit(table).components_.shape
        (2, 3)
        """
        X = self._validated(X, reset=True)
        if not isinstance(self.whiten, bool | np.bool_):
            raise OptionError("`whiten` must be True or False.")
        given = {name: getattr(self, name) for name in OPTIONS} | {"center": True, "scree": True}
        asked, names = Options.of(given | {"k": self.n_components}), _names_of(X)
        columns = [name for name in names if name not in {*asked.exclude, asked.privacy_unit, asked.group_by}]
        width = sum(len((asked.categories or {}).get(name, [name]) or ()) for name in columns)
        most = asked.max_columns or (USUAL_COLUMNS if width > MAX_WIDTH else width)
        given["k"] = self.n_components or max(min(width, most), 1)
        # Columns are named, so that one of text is refused rather than left out.
        given["columns"] = columns if hasattr(X, "columns") or len(names) <= MAX_WIDTH else None
        options = Options.of(given)
        release = run.fit(X, options, upstream=upstream.check_steps(options))
        if self.n_components is None and (_rank(release) < release.k or release.found_labels):
            release = release.with_k(_rank(release))
        self._names = names
        self._copy_from(release, _float_type(X, release))
        return self

    def _copy_from(self, release: Release, dtype: np.dtype) -> None:
        assert release.scree is not None and release.variance_shares is not None
        self.release_, self.n_components_, self.n_samples_ = release, release.k, release.n
        self.components_ = np.array(score.at_full_width(release, release.directions).T, dtype, order="C")
        self.mean_ = np.array(score.at_full_width(release, release.center), dtype)
        self.scale_ = None if release.scale is None else np.array(release.scale, dtype)
        variances = self.explained_variance_ = np.array(release.scree["variances"], dtype)
        shares = self.explained_variance_ratio_ = np.array(release.variance_shares[: release.k], dtype)
        self.singular_values_ = np.sqrt(variances) * float(max(release.n - 1, 0)) ** 0.5
        others = (len(self.mean_) if release.column_choice else _rank(release)) - release.k
        total = variances.sum() / shares.sum() if shares.any() else 0.0
        self.noise_variance_ = total * max(1 - shares.sum(), 0) / others if others > 0 else 0.0

    @_in_its_terms()
    def transform(self, X: Any) -> np.ndarray:
        """The scores, which are as sensitive as the rows. With `on_invalid="skip"`, an invalid row's are NaN.

        >>> from dppca_spark.sklearn import PCA
        >>> PCA(2, epsilon=1.0).fit(table).transform(table[:5]).shape
        (5, 2)
        """
        release = self._as_edited()
        X = self._validated(X, reset=False)
        layout = score.scoring_layout(release, self.on_invalid)
        # As in scikit-learn, columns go by their place.
        if hasattr(X, "columns"):
            layout = layout.renamed(dict(zip(self._names, _names_of(X), strict=True)))
        elif not release.column_choice and list(layout.sources) != self._names:
            X = X[:, [self._names.index(name) for name in layout.sources]]
        scorer = Scorer(layout, score.scorer(release), score.score_names(release))
        scores = np.array(with_columns(X, scorer, "replaced"), float)
        if self.whiten:
            scores /= self._deviations()
        return scores.astype(np.result_type(_float_type(X, release), self.components_), copy=False)

    @_in_its_terms()
    def inverse_transform(self, X: Any) -> np.ndarray:
        """The rows that these scores stand for, with a column for each entry of `mean_`.

        >>> from dppca_spark.sklearn import PCA
        >>> PCA(2, epsilon=1.0).fit(table).inverse_transform([[0.0, 0.0]]).shape
        (1, 3)
        """
        release, scores = self._as_edited(), _numbers(X, accept_sparse=False)
        dtype = np.result_type(_float_type(scores, release), self.components_)
        if self.whiten and scores.shape[1] == release.k:
            scores = scores * self._deviations()
        return score.at_full_width(release, release.inverse_transform(scores).T).T.astype(dtype, copy=False)

    def _as_edited(self) -> Release:
        """The release with the fitted attributes in it. As in scikit-learn, users may change them."""
        validation.check_is_fitted(self, "release_")
        choice = self.release_.column_choice
        width = choice["width"] if choice else len(self.release_.columns)
        directions, center = np.array(self.components_, float).T, np.array(self.mean_, float)
        scale = np.ones(width) if self.scale_ is None else np.array(self.scale_, float)
        if directions.ndim != 2 or {directions.shape[:1], center.shape, scale.shape} != {(width,)}:
            raise InputError(f"mean_, scale_ and each row of components_ must have {width} numbers.")
        if choice:
            directions, center, scale = (each[choice["places"]] for each in (directions, center, scale))
        edits = {"directions": directions, "center": center, "scale": scale}
        return replace(self.release_, k=directions.shape[1], **edits)  # type: ignore[arg-type]

    def _deviations(self) -> np.ndarray:
        """What `whiten` divides by. Where the noise hid a variance, the largest one stands in, or else 1."""
        variances = np.array(self.explained_variance_[: len(self.components_)], float)
        return np.sqrt(np.where(variances > 0, variances, variances.max() or 1))

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _validated(self, X: Any, reset: bool) -> Any:
        """X as a table. Its columns' number and names are noted if `reset`, and else compared with the fit's."""
        if type(X).__module__.startswith("pyspark.sql"):
            raise InputError("For a Spark DataFrame, use dppca_spark.ml.PCA or dppca_spark.fit.")
        X = X if hasattr(X, "columns") else _numbers(X, accept_sparse="csr")
        if BEFORE_1_6:
            return self._validate_data(X, reset=reset, cast_to_ndarray=False)
        return validation.validate_data(self, X, reset=reset, skip_check_array=True)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "release_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.non_deterministic = self.method == "private"
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.on_invalid != "error" and bool(self.on_invalid or self.epsilon)
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _rank(release: Release) -> int:
    """How many directions the table can have. A noisy count is too rough to limit them."""
    width = len(release.columns)
    return width if release.privacy and release.privacy["n_sigma"] else min(release.n, width)


def _names_of(X: Any) -> list[str]:
    if not hasattr(X, "columns"):
        return [f"x{place + 1}" for place in range(X.shape[1])]
    return X.column_names if hasattr(type(X), "column_names") else list(map(column_name, X.columns))


def _float_type(X: Any, release: Release) -> np.dtype:
    """float32 if that is the type of all the numbers that are read, as in scikit-learn. Sums are in float64."""
    if not hasattr(X, "columns"):
        return np.dtype(np.float32 if X.dtype == np.float32 else np.float64)
    types, features = X.schema.types if hasattr(type(X), "column_names") else X.dtypes, set(release.columns)
    used = {str(kind).lower() for name, kind in zip(_names_of(X), types, strict=True) if name in features}
    return np.dtype(np.float32 if used and used <= {"float32", "float", "float[pyarrow]"} else np.float64)


def _numbers(X: Any, accept_sparse: bool | str) -> Any:
    """scikit-learn's own check, but it keeps a mask, and quotes no cell in its error."""
    lenient = {"ensure_min_samples": 0, "ensure_min_features": 0}
    lenient["force_all_finite" if BEFORE_1_6 else "ensure_all_finite"] = False
    try:
        array = validation.check_array(X, accept_sparse, **lenient)
        return np.where(X.mask, np.nan, array) if np.ma.is_masked(X) else array
    except ValueError as error:
        cause = re.split(r"[:\n.]", str(error))[0]
    raise InputError(f"{cause}. Reshape your data to a 2-D array of numbers, or pass a DataFrame.")
