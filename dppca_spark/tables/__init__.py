"""From a source to Arrow batches, and from a record's own cells to its row, its person and its labels."""
