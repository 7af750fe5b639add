from dppca_spark.cli import main

main()
