"""Where a fold runs: in this process or on Spark. A backend knows nothing of privacy."""
