#!/usr/bin/env bash
# Sets everything up and runs the tests. Any arguments go to pytest.
# --quick leaves out the tests that need Java and those that are marked slow.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh

[[ " $* " == *" --quick "* ]] || need_java
environment .venv -e '.[test]'
# One BLAS thread a process, or the workers would fight over the cores.
OPENBLAS_NUM_THREADS=1 exec pytest -q --numprocesses auto --maxprocesses 4 --dist loadgroup "$@"
