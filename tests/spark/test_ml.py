"""The MLlib stages."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel, evaluation, feature, regression, tuning

import dppca_spark as dp
from dppca_spark.ml import DPPCA, PCA, DPPCAModel, PCAModel
from tests.spark.servers import clean_environment
from tests.support import parquet_frame, spiked

ROWS = spiked(4000, 3) + 100
SAMPLES = Path(__file__).parents[1] / "samples"
LOAD = """
import json, sys
from pyspark.ml import PipelineModel
from pyspark.sql import SparkSession
spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
scored = PipelineModel.load(sys.argv[1]).transform(spark.read.parquet(sys.argv[2]))
print(json.dumps([row.scores.toArray().tolist() for row in scored.orderBy("a").collect()]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rows")


@pytest.fixture(scope="module")
def frame(spark, folder):
    return parquet_frame(spark, pd.DataFrame(ROWS, columns=list("abc")), folder)


def assembler():
    return feature.VectorAssembler(inputCols=list("abc"), outputCol="features")


def test_covariance_matches_mllibs_pca(frame):
    vectors = assembler().transform(frame)
    theirs = feature.PCA(k=2, inputCol="features", outputCol="scores").fit(vectors)
    ours = PCA(k=2, inputCol="features", outputCol="scores", method="covariance").fit(vectors)
    assert np.allclose(np.abs(ours.pc.toArray()), np.abs(theirs.pc.toArray()))
    assert np.allclose(ours.explainedVariance, theirs.explainedVariance)
    assert ours.transform(vectors).schema["scores"] == theirs.transform(vectors).schema["scores"]
    renamed = ours.setInputCol("other").transform(vectors.withColumnRenamed("features", "other")).first()
    assert np.allclose(renamed.scores, (renamed.other.toArray() - ROWS.mean(axis=0)) @ ours.pc.toArray())


def test_a_saved_pipeline_gives_the_same_centred_scores_in_a_new_process(frame, folder, tmp_path):
    stage = DPPCA(inputCol="features", outputCol="scores").setEpsilon(4).setDelta(1e-6).setK(2)
    model = Pipeline(stages=[assembler(), stage]).fit(frame)
    scores = [row.scores.toArray().tolist() for row in model.transform(frame).orderBy("a").collect()]
    assert np.abs(np.mean(scores, axis=0)).max() < 1.5
    model.save(str(tmp_path / "model"))
    command = [sys.executable, "-c", LOAD, str(tmp_path / "model"), str(folder)]
    assert (
        json.loads(subprocess.run(command, capture_output=True, check=True, env=clean_environment()).stdout)
        == scores
    )


def test_an_estimator_is_saved_with_its_options_and_skips_rows(frame, tmp_path):
    options = {"method": "kendall", "onInvalid": "skip", "scale": np.array([1.0, 2.0]), "groupSize": 32}
    DPPCA(inputCols=["a", "b"], outputCol="scores", **options).save(str(tmp_path / "stage"))
    stage = DPPCA.load(str(tmp_path / "stage"))
    assert (stage.getGroupSize(), stage.getScale()) == (32, [1, 2])
    holed = frame.selectExpr("a", "if(a > 100, b, null) as b")
    scored = stage.fit(holed, {stage.k: 1}).transform(holed)
    assert scored.where("scores is null").count() == (ROWS[:, 0] <= 100).sum()
    assert len(scored.dropna().first().scores) == 1


def test_a_model_of_format_1_still_loads(spark):
    model = DPPCAModel.load(str(SAMPLES / "model-v1"))
    scored = model.transform(spark.createDataFrame([(4.0, 1.0)], "a double, b double"))
    assert scored.first().scores.toArray() == pytest.approx([2.0])


def test_mistakes_are_refused_before_any_budget_is_spent(frame):
    with pytest.raises(dp.OptionError, match='Did you mean "groupSize"'):
        DPPCA(group_size=3)
    with pytest.raises(dp.OptionError, match='already has a column "a"'):
        DPPCA(outputCol="a", epsilon=1, delta=1e-6).fit(frame)
    with pytest.raises(dp.OptionError, match="only one of"):
        DPPCA(inputCol="a", inputCols=["b"], epsilon=1, delta=1e-6).fit(frame)
    with pytest.raises(dp.OptionError, match="is empty"):
        DPPCA(inputCols=[], epsilon=1, delta=1e-6).fit(frame)


@pytest.mark.slow
@pytest.mark.any_spark
def test_the_stage_stops_below_min_rows_and_fits_above(frame):
    stage = PCA(inputCols=list("abc"), outputCol="scores", epsilon=1, delta=1e-6, minRows=2 * len(ROWS))
    with pytest.raises(dp.NotReady, match="minRows"):
        stage.fit(frame)
    assert stage.setMinRows(len(ROWS) // 2).fit(frame).release.n == pytest.approx(len(ROWS), rel=0.1)


def test_a_model_refuses_what_it_cannot_score(frame):
    model = DPPCAModel.load(str(SAMPLES / "model-v1"))
    with pytest.raises(dp.InputError, match="Spark DataFrame"):
        model.transform(pd.DataFrame(ROWS, columns=list("abc")))
    with pytest.raises(dp.OptionError, match="k"):
        model.setK(3)
    with pytest.raises(dp.OptionError, match="different"):
        model.copy().setInputCols(["a", "a"]).transform(frame)


def test_a_pipeline_that_the_first_version_saved_gives_its_scores(spark):
    model = PipelineModel.load(str(SAMPLES / "pipeline-v1"))
    table = spark.createDataFrame([(12.0, 4.0, 15.0), (7.0, 6.0, 9.0)], "a double, b double, c double")
    scores = [row.scores.toArray() for row in model.transform(table).collect()]
    # As that version computed them.
    expected = [[1.5488530637744586, -0.9985692583661041], [-0.8809492208025961, 0.9873381598583096]]
    assert np.allclose(scores, expected, rtol=1e-14, atol=0)
    stage = model.stages[1]
    assert np.allclose(stage.explainedVariance, [0.6193248826002652, 0.3225652445346343])
    assert (stage.getOnInvalid(), stage.release.privacy["epsilon"]) == ("skip", 4)


def test_pca_takes_names_from_the_vector_and_its_model_changes_k(frame):
    vectors = assembler().transform(frame)
    model = PCA(k=1, inputCol="features", outputCol="scores", epsilon=4.0, delta=1e-6).fit(vectors)
    release = model.release
    assert (release.estimator, release.neighbors, release.columns) == ("classical", "add-remove", list("abc"))
    scored = model.setK(2).transform(vectors)
    assert np.allclose(model.pc.toArray(), np.eye(3)[:, :2], atol=0.15)
    assert np.allclose(model.explainedVariance, [9 / 14, 4 / 14], atol=0.07)
    assert scored.schema["scores"].metadata == {"ml_attr": {"num_attrs": 2}}
    row = scored.first()
    assert np.allclose(row.scores, (row.features.toArray() - release.center) @ model.pc.toArray())


def test_fill_categories_and_an_earlier_release_are_saved_with_the_stage_and_the_model(frame, tmp_path):
    messy = frame.selectExpr("a", "if(a > 97, b, null) as b", "if(c > 100, 'high', 'low') as level")
    options = {
        "categories": {"level": np.array(["high"])},
        "epsilon": 4.0,
        "delta": 1e-6,
        "standardize": True,
    }
    first = dp.fit(messy.toPandas(), **options)
    stage = PCA(inputCols=["a", "b"], outputCol="scores", startFrom=first, **options)
    stage.save(str(tmp_path / "stage"))
    stage = PCA.load(str(tmp_path / "stage"))
    assert stage.getStartFrom().to_json() == first.to_json() and stage.getCategories() == {"level": ["high"]}
    stage.fit(messy).save(str(tmp_path / "model"))
    model = PCAModel.load(str(tmp_path / "model"))
    release, row = model.release, model.transform(messy).where("b is null and level = 'high'").first()
    filled = np.array([row.a, release.center[1], 1])
    assert np.allclose(row.scores, (filled - release.center) / release.scale @ release.directions)


def test_a_series_of_scales_is_taken_by_name(spark):
    assert DPPCA(scale=pd.Series({"b": 2, "a": 1})).getScale() == {"a": 1, "b": 2}
    assert DPPCA(scale=pd.Series([2, 1])).getScale() == [2, 1]


def test_a_model_answers_to_its_estimators_params_and_refuses_an_edit(frame, tmp_path):
    stage = PCA(k=2, inputCols=list("abc"), outputCol="scores", epsilon=4.0, delta=1e-6)
    pipeline = Pipeline(stages=[stage]).fit(frame)
    pipeline.save(str(tmp_path / "model"))
    for model in (pipeline, pipeline.stages[0], PipelineModel.load(str(tmp_path / "model"))):
        scored = model.transform(frame, {stage.outputCol: "renamed", stage.k: 1})
        assert scored.schema["renamed"].metadata == {"ml_attr": {"num_attrs": 1}}
    model = pipeline.stages[0]
    assert (model.getOutputCol(), model.getK(), model.getEpsilon()) == ("scores", 2, 4)
    for array in (model.pc.toArray(), model.release.directions, model.release.center):
        with pytest.raises(ValueError, match="read-only"):
            array[0] *= -1


def test_what_the_second_version_saved_opens_whole(spark):
    table = spark.createDataFrame([(12.0, 24.0, 35.0)], "a double, b double, c double")
    pipeline = PipelineModel.load(str(SAMPLES / "pipeline-v2"))
    for name, model in (
        ("model-v2", DPPCAModel.load(str(SAMPLES / "model-v2"))),
        ("pipeline-v2/stages/1_PCAModel_403faced227f", pipeline),
    ):
        saved = json.loads((SAMPLES / name / "metadata" / "part-00000").read_text())["paramMap"]
        release = json.loads(saved["releaseJson"])
        by_hand = (np.array([12, 24, 35]) - release["center"]) @ release["directions"]
        assert np.allclose(model.transform(table).first()[saved["outputCol"]], by_hand)
    assert np.allclose(pipeline.stages[1].explainedVariance, release["variance_shares"][:2], rtol=1e-14)
    stage = PCA.load(str(SAMPLES / "estimator-v2"))
    assert (stage.getInputCol(), stage.getEpsilon(), stage.getEstimator()) == ("v", 1, "classical")


def test_a_stage_names_options_in_camel_case(frame):
    with pytest.raises(dp.OptionError, match="groupSize"):
        DPPCA(groupSize=1, method="kendall").fit(frame)
    with pytest.raises(dp.InputError, match='onInvalid="'):
        DPPCA(method="covariance").fit(frame.selectExpr("a", "if(a > 100, b, null) as b"))


def test_what_the_third_version_saved_opens_whole_and_keeps_its_defaults(spark, frame, tmp_path):
    table = spark.createDataFrame([(12.0, 24.0, 35.0, "n")], "a double, b double, c double, site string")
    scores = PipelineModel.load(str(SAMPLES / "pipeline-v3")).transform(table).first().pcs
    assert np.allclose(scores, [3.2066840498362095, 2.158979494618061])  # As that version computed them.
    DPPCA.load(str(SAMPLES / "estimator-v3")).save(str(tmp_path / "again"))
    release = DPPCA.load(str(tmp_path / "again")).fit(frame.selectExpr("*", "int(c * 1e4) as id")).release
    assert (release.estimator, release.neighbors, release.on_invalid) == ("kendall", "replace", "error")
    assert release.privacy["per_unit"] == "mean"


@pytest.mark.parametrize(("kind", "estimator"), [(PCA, "classical"), (DPPCA, "kendall")])
def test_a_new_estimator_keeps_the_new_defaults_when_it_is_saved(frame, tmp_path, kind, estimator):
    Pipeline(stages=[kind(epsilon=4.0)]).save(str(tmp_path / "stage"))
    release = Pipeline.load(str(tmp_path / "stage")).fit(frame).stages[0].release
    assert (release.estimator, release.neighbors, release.on_invalid) == (estimator, "add-remove", "fill")


def gather(*names, **settings):
    return feature.VectorAssembler(inputCols=[*names, "b"], outputCol="features", **settings)


def private(**options):
    return PCA(k=1, inputCol="features", outputCol="scores", epsilon=4.0, **options)


def test_a_stage_that_is_not_known_to_be_row_wise_is_refused_before_the_charge(frame, tmp_path):
    ledger = dp.Ledger.init(tmp_path / "book.json", 9, neighbors="replace")
    stage, imputer = private(ledger=ledger.path), feature.Imputer(inputCol="a", outputCol="x")
    tree = regression.DecisionTreeRegressor(featuresCol="v", labelCol="a", varianceCol="x", maxDepth=1)
    centering = feature.SQLTransformer(
        statement="select b, a - (select avg(a) from __THIS__) x from __THIS__"
    )
    for name, stages in {
        "Imputer": [Pipeline(stages=[Pipeline(stages=[imputer]), gather("x")]), stage],
        "ImputerModel": [Pipeline(stages=[imputer]).fit(frame), Pipeline(stages=[gather("x"), stage])],
        "DecisionTreeRegressor": [gather("c").setOutputCol("v"), tree, gather("x"), stage],
        "QuantileDiscretizer": [feature.QuantileDiscretizer(inputCol="a", outputCol="x"), gather("x"), stage],
        "SQLTransformer": [centering, gather("x"), stage],
        "VectorAssembler": [gather("a", handleInvalid="skip"), stage],  # The ledger's count is public.
    }.items():
        with pytest.raises(dp.OptionError, match=rf"{name}\b.*publicSteps=True"):
            Pipeline(stages=stages).fit(frame)
    assert ledger.summary()["releases"] == []
    model = Pipeline(stages=[imputer, gather("x"), private(publicSteps=True)]).fit(frame)
    assert model.stages[2].release.provenance["public_steps"]


def test_fixed_thresholds_are_row_wise_and_a_later_stage_does_not_count(frame):
    fixed = feature.Bucketizer(splits=[-np.inf, 100, np.inf], inputCol="a", outputCol="band")
    binary = feature.Binarizer(threshold=100, inputCol="c", outputCol="high")
    later = feature.StandardScaler(inputCol="scores", outputCol="scaled")
    model = Pipeline(stages=[fixed, binary, gather("band", "high"), private(), later]).fit(frame)
    assert np.allclose(model.stages[3].release.center, [0.5, 0.5, 100], atol=0.2)


def test_an_indexer_is_known_by_its_metadata_outside_a_pipeline(frame):
    signed = frame.selectExpr("b", "string(a > 100) as sign")
    indexer = feature.StringIndexer(inputCol="sign", outputCol="x").fit(signed)
    indexed = gather("x").transform(indexer.transform(signed))
    for fit in (private().fit, lambda table: dp.fit(table, columns=["features"], epsilon=4)):
        with pytest.raises(dp.OptionError, match="indexer"):
            fit(indexed)
    assert dp.fit(indexed, k=1, columns=["b"], epsilon=4).columns == ["b"]


@pytest.mark.parametrize("search", [tuning.CrossValidator, tuning.TrainValidationSplit])
def test_a_search_is_refused_before_the_charge(frame, tmp_path, search):
    ledger = dp.Ledger.init(tmp_path / "book.json", 99)
    stage = private(ledger=ledger.path)
    pipeline = Pipeline(
        stages=[gather("a"), stage, regression.LinearRegression(featuresCol="scores", labelCol="c")]
    )
    grid, metric = [{stage.k: 1}, {stage.k: 2}], evaluation.RegressionEvaluator(labelCol="c")
    with pytest.raises(dp.OptionError, match="publicSteps"):
        search(estimator=pipeline, estimatorParamMaps=grid, evaluator=metric).fit(frame)
    assert ledger.summary()["releases"] == []


def test_an_earlier_private_stage_is_paid_for(frame):
    first = PCA(inputCols=["a", "b"], outputCol="features", epsilon=4.0)
    earlier, later = (stage.release for stage in Pipeline(stages=[first, private()]).fit(frame).stages)
    assert [one["id"] for one in later.provenance["earlier"]] == [earlier.provenance["id"]]
    assert 4 * 2**0.5 < later.privacy["epsilon_with_earlier"] < 8


def test_a_model_refuses_a_vector_whose_columns_come_in_another_order(frame):
    model = PCA(inputCol="features", method="covariance").fit(gather("a", "c").transform(frame))
    with pytest.raises(dp.DPPCAError, match="features"):
        model.transform(gather("c", "a").transform(frame)).first()


def test_long_form_gives_a_vector_for_each_person(spark):
    random = np.random.default_rng(0)
    sales = pd.DataFrame({"id": random.integers(300, size=900), "item": random.choice(list("xyz"), 900)})
    frame, listed = spark.createDataFrame(sales), {"itemColumn": "item", "items": list("xyz")}
    model = PCA(outputCol="scores", method="covariance", privacyUnit="id", **listed).fit(frame)
    scored, bought = model.transform(frame).orderBy("id"), pd.crosstab(sales.id, sales.item).clip(upper=1)
    assert scored.columns == ["id", "scores"]
    assert np.allclose(
        [row.scores for row in scored.collect()], (bought - bought.mean()) @ model.pc.toArray()
    )
