"""Where a table is read: Arrow batches in, bounded sums out."""
