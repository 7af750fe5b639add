"""spark-submit nightly_job.py TABLE: a night's commands. They share a JVM, as its catalog is in its memory."""

import sys

from pyspark.sql import SparkSession

from dppca_spark.cli import main

table = sys.argv[1]
spark = SparkSession.builder.config("spark.sql.sources.default", "delta").getOrCreate()
spark.sparkContext.setLogLevel("OFF")

total = ["--epsilon", "1", "--delta", "1e-6"]
main(["ledger", "init", "table:book", *total, "--partition-by", "day"])
night = ["--ledger", "table:book", "--partition", "2026-02-01", "--release-id", "night"]
main(["fit", table, *total, *night, "--output", "night.json"])
main(["fit", table, "--method", "covariance", "--output", "twin.json"])
main(["transform", "night.json", table, "--output", "table:scores", "--overwrite"])
