# Databricks notebook source
# MAGIC %md
# MAGIC # Private principal directions
# MAGIC Install the wheel first, with `%pip install /Volumes/.../dppca_spark-0.1.0-py3-none-any.whl`.
# MAGIC The table below is made up. Put `spark.table("catalog.schema.name")` in its place.

# COMMAND ----------

from pyspark.ml import Pipeline
from pyspark.sql import SparkSession

import dppca_spark as dp
from dppca_spark.ml import DPPCA

spark = SparkSession.active()
customers = (
    spark.range(20_000)
    .selectExpr("id as customer_id", "randn(1) as activity")
    .selectExpr(
        "customer_id",
        "30 + 8 * activity + 3 * randn(2) as minutes",
        "12 + 3 * activity + 2 * randn(3) as pages",
        "4000 + 900 * randn(4) as basket",
    )
)
columns = ["minutes", "pages", "basket"]

# COMMAND ----------

# MAGIC %md See what a budget buys. This reads no data and spends nothing.

# COMMAND ----------

print(dp.plan(rows=20_000, width=3, epsilon=1.0, delta=1e-6, standardize=True, histogram=True))

# COMMAND ----------

# MAGIC %md **Each run of the next cell spends the budget again.** Pass `ledger=` and `release_id=` to keep count.

# COMMAND ----------

release = dp.fit(customers, k=2, columns=columns, epsilon=1.0, delta=1e-6, standardize=True, histogram=True)
release  # noqa: B018

# COMMAND ----------

# MAGIC %md The release may be published, and so may points drawn from it. Scores of real rows may not.

# COMMAND ----------

points = release.sample_scores(500)
scores = release.transform(customers)

# COMMAND ----------

# MAGIC %md As a pipeline stage. This is a second release, and spends a second budget.

# COMMAND ----------

stage = DPPCA(inputCols=columns, outputCol="scores", k=2, epsilon=1.0, delta=1e-6, standardize=True)
model = Pipeline(stages=[stage]).fit(customers)
model.transform(customers).printSchema()
