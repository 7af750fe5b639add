"""spark-submit jobs/fit.py ARGUMENTS, with the arguments of `dppca-spark fit`."""

import sys
from pathlib import Path

# In a checkout, the package need not be installed.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from dppca_spark.cli import main

main(["fit", *sys.argv[1:]])
