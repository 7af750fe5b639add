#!/usr/bin/env bash
# Sets everything up, and runs two private fits of a made-up table through spark-submit on local Spark.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh

need_java
environment .venv -e '.[spark,plot]'
python scripts/example_table.py build/example/visits.csv
fit() { spark-submit --master 'local[*]' --conf spark.log.level=ERROR jobs/fit.py --config conf/example.toml "$@"; }

echo "== Ordinary PCA of the visits"
fit
dppca-spark report build/example/release.json --output build/example/report.html --overwrite

echo "== g-DPPCA of each patient's mean visit, over all pairs of patients, block by block"
fit --estimator kendall --pairs all --per-unit mean --output build/example/g-dppca.json
dppca-spark report build/example/g-dppca.json --output build/example/g-dppca.html --overwrite
