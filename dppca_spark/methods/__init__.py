"""The estimators. A private fit sees the rows only through noisy sums, so no mistake here can cost privacy."""
