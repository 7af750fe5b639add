"""A table for the local engine: a schema, and Arrow batches on demand."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

MIXED = {b"dppca": b"mixed"}
"""Field metadata of a pandas column that has no one type. It can be left out, but not read."""


@dataclass(frozen=True)
class Stream:
    schema: pa.Schema
    batches: Callable[[Sequence[str]], Iterator[pa.RecordBatch]]
    """Reads the table from its start, yielding the named columns in that order."""

    @classmethod
    def of(cls, table: pa.Table) -> Stream:
        return cls(table.schema, lambda names: iter(table.select(list(names)).to_batches(65_536)))
