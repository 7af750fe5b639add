import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.feature import PCA, VectorAssembler

import dppca_spark as dp
from dppca_spark.ml import DPPCA, DPPCAModel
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
    return VectorAssembler(inputCols=list("abc"), outputCol="features")


def test_covariance_matches_mllibs_pca(frame):
    vectors = assembler().transform(frame)
    theirs = PCA(k=2, inputCol="features", outputCol="scores").fit(vectors)
    ours = DPPCA(k=2, inputCol="features", outputCol="scores", method="covariance").fit(vectors)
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


def test_a_model_refuses_what_it_cannot_score(frame):
    model = DPPCAModel.load(str(SAMPLES / "model-v1"))
    with pytest.raises(dp.InputError, match="scores a Spark DataFrame"):
        model.transform(pd.DataFrame(ROWS, columns=list("abc")))
    with pytest.raises(dp.OptionError, match="k cannot change"):
        model.copy().setK(2).transform(frame)
    with pytest.raises(dp.OptionError, match='"a" is repeated'):
        model.copy().setInputCols(["a", "a"]).transform(frame)
