"""`pyspark.ml` stages: `PCA` stands in for MLlib's, and `DPPCA` is g-DPPCA."""

import datetime
import os
import re
from typing import Any

import numpy as np
from pyspark.ml import Estimator, Model
from pyspark.ml.linalg import DenseMatrix, DenseVector
from pyspark.ml.param import Param, Params
from pyspark.ml.param.shared import HasInputCol, HasInputCols, HasOutputCol
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsReader, DefaultParamsWritable

from dppca_spark import run, upstream
from dppca_spark.backends.failures import process_failures
from dppca_spark.errors import InputError, OptionError, suggestion
from dppca_spark.options import ABOUT, FIT_OPTIONS, Options, by_name, reworded
from dppca_spark.release import score, upgrade
from dppca_spark.result import Release
from dppca_spark.tables.layout import Layout
from dppca_spark.tables.outputs import Scorer, with_columns

# Each option of a stage, by its name in camel case.
OPTIONS = {re.sub("_(.)", lambda found: found[1].upper(), name): name for name in FIT_OPTIONS}
# What a model needs to score, or to say how it was fitted. Other options may be objects that cannot be saved.
FOR_THE_MODEL = ("inputCol", "inputCols", "onInvalid", "epsilon", "delta", "method", "standardize")


def _spelled(name: str, value: Any) -> str | None:
    camel = next((camel for camel, option in OPTIONS.items() if option == name), None)
    return camel and (f"`{camel}`" if value is ... else f"`{camel}={value!r}`".replace("'", '"'))


def _plain(value: Any) -> Any:
    """As JSON would hold it, so that the stage can be saved."""
    if isinstance(value, Release):
        return value.to_json()
    if isinstance(named := by_name(value), dict):
        return {str(key): _plain(item) for key, item in named.items()}
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    return str(value) if isinstance(value, datetime.date | os.PathLike) else value


def _require_frame(dataset: Any) -> None:
    if not type(dataset).__module__.startswith("pyspark.sql"):
        raise InputError("A stage takes a Spark DataFrame. For other tables, use dppca_spark.fit.")


class _Stage(HasInputCol, HasInputCols, HasOutputCol, DefaultParamsReadable, DefaultParamsWritable):
    """Has a Param, a getter and a setter for each option, in camel case."""

    def setParams(self, **values: Any) -> Any:
        known = [param.name for param in self.params]
        if unknown := [f'"{name}".{suggestion(name, known)}' for name in values if name not in known]:
            raise OptionError("\n".join(f"There is no parameter {one}" for one in unknown))
        return self._set(**values)

    def _given(self, name: str) -> Any:
        value = self.getOrDefault(name) if self.isDefined(name) else None
        if name in ("startFrom", "alignTo") and isinstance(value, str) and value.startswith("{\n"):
            return Release.from_json(value, name)
        return value

    def _inputs(self) -> list[str] | None:
        named = [one for one in map(self._given, ("inputCol", "inputCols", "columns")) if one is not None]
        if len(named) > 1:
            raise OptionError("Set only one of inputCol, inputCols and columns.")
        return None if not named else [named[0]] if isinstance(named[0], str) else named[0]


def _add_param(name: str) -> None:
    title = name[0].upper() + name[1:]
    if name in OPTIONS:
        setattr(_Stage, name, Param(Params._dummy(), name, ABOUT[OPTIONS[name]].help, _plain))
    setattr(_Stage, f"set{title}", lambda self, value: self.setParams(**{name: value}))
    setattr(_Stage, f"get{title}", lambda self: self._given(name))


for _name in (*OPTIONS, "inputCol", "inputCols", "outputCol"):
    _add_param(_name)


class DPPCAModel(Model, _Stage):
    """Adds the scores as a vector column. The scores of single rows are NOT private.

    `DPPCA.fit` makes it. `setK` takes more or fewer directions from the same release, at no cost. `setInputCol`,
    `setOutputCol` and `setOnInvalid` change how it scores. A saved model holds nothing of the data but the release.

    Args:
        release: Any release, so that one which `dppca_spark.fit` made can score in a pipeline.

    >>> from dppca_spark.ml import DPPCAModel
    >>> DPPCAModel(release).setOutputCol("scores").setK(1).transform(spark.createDataFrame(table[:5])).columns
    ['a', 'b', 'c', 'scores']
    """

    releaseJson: Param[str] = Param(Params._dummy(), "releaseJson", "the release, as its file holds it")

    def __init__(self, release: Release | None = None) -> None:
        super().__init__()
        if release is not None:
            self._set(releaseJson=release.to_json(), k=release.k)

    def setParams(self, **values: Any) -> Any:
        if "k" in values:
            values["k"] = self._release(values["k"]).k
        return super().setParams(**values)

    @property
    def release(self) -> Release:
        """What may be published. It is read-only."""
        return self._release(self._given("k"))

    def _release(self, k: float | None) -> Release:
        release = Release.from_json(self.getOrDefault(self.releaseJson), "The model's release")
        release = release if k is None or k == release.k else release.with_k(k)
        for array in (release.directions, release.center, release.scale):
            if array is not None:
                array.setflags(write=False)  # They are copies, so an edit would be lost without a word.
        return release

    @property
    def pc(self) -> DenseMatrix:
        """The directions, one a column. In a wide table, the columns that were not chosen have zeros."""
        release = self.release
        directions = score.at_full_width(release, release.directions)
        matrix = DenseMatrix(len(directions), directions.shape[1], directions.ravel(order="F"))
        matrix.values.setflags(write=False)
        return matrix

    @property
    def explainedVariance(self) -> DenseVector:
        """The directions' estimated shares of the variance."""
        release = self.release
        if release.variance_shares is None:
            raise OptionError('This sign gives no shares of the variance. Fit with `estimator="classical"`.')
        return DenseVector(release.variance_shares[: release.k])

    @reworded(_spelled)
    @process_failures()
    def _transform(self, dataset: Any) -> Any:
        _require_frame(dataset)
        release = self.release
        layout = score.scoring_layout(release, self._given("onInvalid"))
        used = [name for name in layout.sources if name not in layout.selection.categories]
        named = [name for name in self._inputs() or used if name not in layout.selection.categories]
        if not set(used) <= set(named):
            # As in MLlib, a model can be pointed at other columns that hold the same features.
            if len(named) != len(used) or len(set(named)) < len(named):
                raise OptionError(f"The model reads {len(used)} different columns. Name as many.")
            layout = layout.renamed(dict(zip(used, named, strict=True)))
        scorer, k, shape = score.scorer(release), release.k, "added"
        if release.long_form:  # Each person's scores are found first, and then packed as they are.
            dataset, shape = release.transform(dataset, self._given("onInvalid")), "replaced"
            layout = Layout.from_facts(score.score_names(release), {}, "skip")
            scorer = score.Linear(np.zeros(k), np.eye(k))
        return with_columns(dataset, Scorer(layout, scorer, [self.getOutputCol()] * k, as_vector=k), shape)


class _Reader(DefaultParamsReader):
    def load(self, path: str) -> Any:
        """An estimator that was saved without a format keeps the defaults of its day."""
        stage = super().load(path)
        if not stage.isDefined("savedFormat"):
            stage._setDefault(onInvalid="error", perUnit="mean")
            if not stage.isDefined("neighbors") and stage.getLedger() is None:
                stage._setDefault(neighbors="replace")
        return stage


class DPPCA(Estimator[DPPCAModel], _Stage):
    """g-DPPCA: differentially private PCA that resists outliers, which `dppca_spark.fit` calls "kendall".

    Args:
        k: The number of directions.
        inputCol, inputCols: One vector or array column, or several columns. By default, every numeric column.
        outputCol: The vector column that the model adds. The scores are centred, unless `center=False`.
        epsilon, delta: The privacy budget. Every `fit` spends it anew.
        standardize, categories: Scale and encode privately. Missing cells are handled too. A fit is refused after
            a stage that may learn from the rows, such as StandardScaler or StringIndexer, and in a CrossValidator.
        publicSteps: Declare that those stages and searches are harmless. The release says that this was declared.

    The others are those of `dppca_spark.fit`, in camel case. Each has a getter and a setter.

    `randomSplit` goes by position, so one row can move others from one part to another. That voids the guarantee.
    Split by a hash of the ID, as docs/guides/pipelines.md shows.

    >>> from dppca_spark.ml import DPPCA
    >>> frame = spark.range(20_000).selectExpr("randn(1) as a", "5 * randn(2) as b")
    >>> model = DPPCA(k=1, inputCols=["a", "b"], outputCol="scores", epsilon=1.0).fit(frame)
    >>> abs(model.pc.toArray()).round(1).tolist()
    [[0.0], [1.0]]
    """

    savedFormat: Param[int] = Param(Params._dummy(), "savedFormat", "the format that the stage was saved in")
    _model, _defaults = DPPCAModel, {"estimator": "kendall"}

    def __init__(self, **values: Any) -> None:
        super().__init__()
        self._setDefault(k=2, center=True, **self._defaults)
        self.setParams(**values)

    @classmethod
    def read(cls) -> Any:
        return _Reader(cls)

    def write(self) -> Any:
        self._setDefault(savedFormat=upgrade.FORMAT_VERSION)
        return super().write()

    @reworded(_spelled)
    @process_failures()
    def _fit(self, dataset: Any) -> DPPCAModel:
        _require_frame(dataset)
        output = self.getOutputCol()
        if output.lower() in map(str.lower, dataset.columns):
            raise OptionError(f'The table already has a column "{output}". Choose another outputCol.')
        given = {name: self._given(camel) for camel, name in OPTIONS.items()} | {"columns": self._inputs()}
        if given["method"] not in (None, "private"):
            given |= {name: None for name in ("estimator", "neighbors") if not self.isSet(name)}
        options = Options.of(given)
        model = self._model(run.fit(dataset, options, upstream=upstream.check_steps(options)))
        model._resetUid(self.uid)  # As in MLlib, so that the model answers to the estimator's Params.
        kept = {name: self._given(name) for name in FOR_THE_MODEL if self._given(name) is not None}
        return model.setParams(outputCol=output, **kept)


class PCAModel(DPPCAModel):
    """What `PCA` fits. It has the parameters and methods of `DPPCAModel`.

    >>> from dppca_spark.ml import PCAModel
    >>> PCAModel(release).setOutputCol("scores").transform(spark.createDataFrame(table[:5])).columns
    ['a', 'b', 'c', 'scores']
    """


class PCA(DPPCA):
    """MLlib's PCA, differentially private. Its parameters are those of `DPPCA`, and `k` may be a share of the variance.

    The model's `pc` and `explainedVariance` are MLlib's, up to the noise and the clipping of outliers. The scores
    are centred, and MLlib's are not.

    >>> from dppca_spark.ml import PCA
    >>> frame = spark.range(20_000).selectExpr("randn(1) as a", "5 * randn(2) as b")
    >>> PCA(k=1, inputCols=["a", "b"], outputCol="scores", epsilon=1.0).fit(frame).transform(frame).columns
    ['a', 'b', 'scores']
    """

    _model, _defaults = PCAModel, {}
