# A nightly release as a Databricks bundle.
bundle:
  name: dppca-nightly

variables:
  table:
    default: main.analytics.visits
  wheel:
    description: Where you uploaded the wheel.
    default: /Volumes/main/analytics/libraries/dppca_spark-0.1.0-py3-none-any.whl
  releases:
    default: /Volumes/main/analytics/releases
  ledger:
    description: Made once with `dppca-spark ledger init`. A volume cannot hold one, as it has no locks.
    default: s3://example-bucket/ledgers/visits.json
  instance_profile:
    description: ARN of an instance profile that may read and write the ledger.

resources:
  jobs:
    nightly_directions:
      name: Private principal directions
      schedule:
        quartz_cron_expression: 0 0 3 * * ?
        timezone_id: UTC
      tasks:
        - task_key: fit
          max_retries: 2
          python_wheel_task:
            package_name: dppca_spark
            entry_point: dppca-spark
            parameters:
              - fit
              - table:${var.table}
              - --privacy-unit=customer_id
              - --standardize
              - --epsilon=0.5
              - --delta=1e-8
              - --ledger=${var.ledger}
              - --release-id={{job.start_time.iso_date}}
              - --output=${var.releases}/{{job.start_time.iso_date}}.json
          libraries:
            - whl: ${var.wheel}
            - pypi:
                package: boto3>=1.36
          new_cluster:
            spark_version: 16.4.x-scala2.12
            node_type_id: m6id.xlarge
            num_workers: 2
            data_security_mode: SINGLE_USER
            aws_attributes:
              instance_profile_arn: ${var.instance_profile}
