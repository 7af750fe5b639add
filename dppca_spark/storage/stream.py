"""A table for the local engine: a schema, and Arrow batches on demand."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa


@dataclass(frozen=True)
class Stream:
    schema: pa.Schema
    batches: Callable[[Sequence[str]], Iterator[pa.RecordBatch]]
    """Reads the table from its start, yielding the named columns in that order."""

    @classmethod
    def of(cls, table: pa.Table) -> Stream:
        return cls(table.schema, lambda names: iter(table.select(list(names)).to_batches(65_536)))
