# Databricks notebook source
# MAGIC %md
# MAGIC # Private principal directions
# MAGIC Install the wheel first, with `%pip install /Volumes/.../dppca_spark-0.3.0-py3-none-any.whl`.
# MAGIC The table below is made up. Put `spark.table("catalog.schema.name")` in its place.

# COMMAND ----------

from pyspark.ml import Pipeline
from pyspark.sql import SparkSession

import dppca_spark as dp
from dppca_spark.ml import PCA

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

# MAGIC %md A ledger keeps the total that is spent on this data. It is a Delta table, so it outlives the cluster.

# COMMAND ----------

ledger = "table:main.analytics.customers_ledger"
dp.Ledger.init(ledger, epsilon=3.0, exist_ok=True)

# COMMAND ----------

# MAGIC %md See what a budget buys. This reads no data and spends nothing.

# COMMAND ----------

options = {"epsilon": 1.0, "standardize": True, "histogram": True}
print(dp.plan(rows=20_000, width=3, **options))

# COMMAND ----------

# MAGIC %md The release ID makes a second run of the next cell return the same release, at no cost.

# COMMAND ----------

release = dp.fit(customers, columns=columns, ledger=ledger, release_id="overview", **options)
release  # noqa: B018

# COMMAND ----------

# MAGIC %md The release may be published, and so may points drawn from it. Scores of real rows may not.

# COMMAND ----------

points = release.sample_scores(500)
scores = release.transform(customers)

# COMMAND ----------

# MAGIC %md
# MAGIC As a pipeline stage, which on standard compute needs Databricks Runtime 17 or later.
# MAGIC This is a second release, with an ID of its own. Without one, each run of the cell would spend again.

# COMMAND ----------

budget = {"epsilon": 1.0, "ledger": ledger, "releaseId": "pipeline"}
stage = PCA(inputCols=columns, outputCol="scores", standardize=True, **budget)
model = Pipeline(stages=[stage]).fit(customers)
model.transform(customers).printSchema()
