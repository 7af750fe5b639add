# One partition a night and a merge, as a Databricks bundle. Run the job "start" before the first night.
# Either job may be run again, and then spends nothing. To fill in a night that was missed:
#   databricks bundle run nightly --params date=2026-02-01
bundle:
  name: dppca-nightly

variables:
  table:
    description: Its column load_date holds the day of each row's load, which must be complete by 03:00 UTC.
    default: main.analytics.visits
  ledger:
    description: A Delta table, so it needs no credential and outlives the job's cluster.
    default: table:main.analytics.visits_ledger
  wheel:
    description: Where you uploaded the wheel.
    default: /Volumes/main/analytics/libraries/dppca_spark-0.3.0-py3-none-any.whl
  volume:
    description: A volume with a folder "releases" in it.
    default: /Volumes/main/analytics/pca

resources:
  jobs:
    start:
      name: Private PCA, the ledger and the first release
      job_clusters: &clusters
        - job_cluster_key: cluster
          new_cluster:
            spark_version: 16.4.x-scala2.12
            node_type_id: m6id.xlarge # On AWS.
            num_workers: 2
            data_security_mode: SINGLE_USER
      tasks:
        - task_key: ledger
          job_cluster_key: cluster
          libraries: &libraries
            - whl: ${var.wheel}
          python_wheel_task:
            package_name: dppca_spark
            entry_point: dppca-spark
            parameters:
              - ledger
              - init
              - ${var.ledger}
              - --epsilon=1.5
              - --delta=1e-8
              - --partition-by=load_date
              - --exist-ok
        - task_key: fit
          depends_on: [{ task_key: ledger }]
          max_retries: 2
          job_cluster_key: cluster
          libraries: *libraries
          python_wheel_task:
            package_name: dppca_spark
            entry_point: dppca-spark
            parameters:
              - fit
              - table:${var.table}
              - --columns=minutes,pages,basket
              - --standardize
              - --epsilon=1
              - --ledger=${var.ledger}
              - --release-id=first
              - --output=${var.volume}/releases/first.json

    nightly:
      name: Private PCA, one night and the merge
      schedule:
        quartz_cron_expression: 0 0 3 * * ?
        timezone_id: UTC
      parameters:
        - name: date
          default: "{{job.start_time.iso_date}}"
      job_clusters: *clusters
      tasks:
        - task_key: fit
          max_retries: 2
          job_cluster_key: cluster
          libraries: *libraries
          python_wheel_task:
            package_name: dppca_spark
            entry_point: dppca-spark
            parameters:
              - fit
              - table:${var.table}
              - --columns=minutes,pages,basket
              - --standardize
              - --epsilon=1
              - --ledger=${var.ledger}
              - --start-from=${var.volume}/releases/first.json
              - --partition={{job.parameters.date}}
              - --release-id={{job.parameters.date}}
              - --output=${var.volume}/releases/{{job.parameters.date}}.json
        - task_key: merge
          depends_on: [{ task_key: fit }]
          job_cluster_key: cluster
          libraries: *libraries
          python_wheel_task:
            package_name: dppca_spark
            entry_point: dppca-spark
            parameters:
              - merge
              - ${var.volume}/releases
              - --title=Visits so far
              - --output=${var.volume}/merged.json
              - --overwrite
