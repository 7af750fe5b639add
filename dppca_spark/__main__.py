"""python -m dppca_spark"""

from dppca_spark.cli import main

main()
