"""Which of a table's columns become the matrix, decided from the options and the schema, and how a batch is read."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from dppca_spark.errors import InputError, OptionError, suggestion
from dppca_spark.tables import arrays, cells, keys

MAX_WIDTH = 4096
"""The most columns of a matrix. A fit of a wider table has to choose some."""
WIDEST = 2**20
"""The most columns to choose from. Each is given noise, and so many take half a minute of one core."""
PACKED = "x"
"""The array column in which a matrix's features travel, so that they are not taken apart and joined again."""
_AS_GIVEN = ["group_by", "on_invalid", "missing_values", "partition", "private", "bars_choice"]
_AS_GIVEN += ["exclude", "item_column", "value_column"]
"""The options that a `Selection` holds under their own names."""
_SAVED_INDEX = r"_c0|Unnamed: 0(\.\d+)*|__(index_level_\d+|null_dask_index)__|level_0|\.{3}1|row\.?names"
"""Row numbers that Spark, pandas, Dask or R saved with a table. Beside _c1, _c0 is just a first column."""


@dataclass(frozen=True)
class Selection:
    """What the user asked to be read."""

    columns: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    unit: str | None = None
    per_unit: str | None = None
    group_by: str | None = None
    groups: tuple[str, ...] = ()
    on_invalid: str = "error"
    missing_values: Sequence[float] | Mapping[str, Sequence[float]] | None = None
    categories: Mapping[str, Sequence[str] | None] = field(default_factory=dict)
    """Labels by column, or None while they are still to be found. Each becomes a column named `column=label`."""
    found: tuple[str, ...] = ()
    """The categories that came without a list."""
    lent: frozenset[str] = frozenset()
    """The columns whose labels or codes come from `start_from`. The table may lack them."""
    item_column: str | None = None
    """In long form, the column that names the items. It is the one category."""
    value_column: str | None = None
    partition_by: str | None = None
    """The ledger's partition column, which is never a feature."""
    partition: str | None = None
    """Only the rows of this key in that column are read."""
    private: bool = False
    private_count: bool = False
    """The number of rows is a secret: no refusal or choice of engine may depend on it."""
    chooses: bool = False
    """The fit chooses its columns, however few the table has."""
    bars_choice: str | None = None
    """Why the fit could not choose columns, and the way out. None if it can."""

    @classmethod
    def of(cls, options: Any, partition_by: str | None = None, known: Any = None) -> Selection:
        """From resolved options. `known` has an earlier layout's facts, whose found labels are used again."""
        item, value, unit = options.item_column, options.value_column, options.privacy_unit
        categories = dict(options.categories or {}) if item is None else {item: options.items}
        found = tuple(name for name, labels in categories.items() if labels is None)
        earlier = _labels_in(known or {})
        finds_items = item in found and item not in earlier  # Finding them is what chooses the columns.
        return cls(
            columns=options.columns if item is None else () if value is None else (value,),
            unit=unit,
            per_unit=unit and options.per_unit if item is None else "any" if value is None else "sum",
            groups=options.groups or (),
            categories=categories | {name: earlier[name] for name in found if name in earlier},
            found=tuple(n for n in found if n not in earlier or n in (known or {}).get("found_labels", ())),
            partition_by=partition_by,
            chooses=options.max_columns is not None or (finds_items and not options.bars_choice),
            **{name: getattr(options, name) for name in _AS_GIVEN},
        )

    @property
    def strict(self) -> bool:
        """Whether an invalid cell is refused."""
        return self.on_invalid == "error"

    @property
    def lenient(self) -> bool:
        """Whether no cell is to cause a refusal, which would show that some row is there."""
        return self.private_count and not self.strict and self.columns is not None

    @property
    def roles(self) -> set[str]:
        """The columns of IDs, labels and partitions. In a text file they stay text."""
        names = (self.unit, self.group_by, *self.categories, self.partition_by)
        return {name for name in names if name is not None}

    @property
    def named(self) -> set[str]:
        return {*(self.columns or ()), *self.exclude, *(self.roles - self.lent)}

    def candidates(self, names: Sequence[str], unasked: Collection[str] = ()) -> list[str]:
        """The columns that may become numeric features. A saved index, or one of `unasked`, must be named."""
        indexes = set(filter(re.compile(_SAVED_INDEX).fullmatch, names))
        indexes -= {"_c0"} if "_c1" in names else set()
        chosen = set(names) - indexes - set(unasked) if self.columns is None else set(self.columns)
        chosen -= {*self.exclude, *self.roles}
        return [name for name in names if name in chosen]

    def codes(self, name: str) -> list[float]:
        """A column's codes for a missing value. A float32 column holds one such as -99.9 or 1e20 rounded."""
        given: Any = self.missing_values or ()
        codes = given.get(name, ()) if isinstance(given, Mapping) else given
        return [*codes, *(float(np.float32(code)) for code in codes if code % 1 or abs(code) > 2**53)]

    def uncoded(self, name: str, values: np.ndarray) -> np.ndarray:
        """A column's numbers, with NaN in place of those codes."""
        codes = self.codes(name)
        return np.where(np.isin(values, codes), np.nan, values) if codes else values


@dataclass(frozen=True)
class Layout:
    """How a batch becomes rows, IDs and labels. Every result for a record follows from that record alone."""

    sources: Mapping[str, int | None]
    """The table's columns in the matrix's order: an array's length, or None for one number or label."""
    selection: Selection
    ignored: tuple[str, ...] = ()
    array_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """What an array calls its entries. Those of other arrays are called `v[0]`, `v[1]`..."""
    types: Mapping[str, str] = field(default_factory=dict)
    unused: Sequence[int] | None = None
    """For a matrix that travels as the one array `PACKED`: the places of its other columns."""
    choice: Mapping[str, Any] | None = None
    """For scoring: the release's `column_choice`, which says where its columns stand in the wide table."""
    chosen: Sequence[str] = ()
    """The names of those columns."""

    @classmethod
    def from_facts(cls, columns: Sequence[str], facts: Mapping[str, Any], on_invalid: str) -> Layout:
        """The layout behind a release's columns. A ValueError if none gives them."""
        form, choice = facts.get("long_form"), facts.get("column_choice")
        found, codes = tuple(facts.get("found_labels") or ()), facts.get("missing_values")
        labels = _labels_in({**facts, "columns": columns})
        read = Selection(on_invalid=on_invalid, missing_values=codes, categories=labels, found=found)
        read = replace(read, chooses=bool(choice))
        if form:
            item, value = form["item_column"], form["value_column"]
            read = replace(read, unit=form["unit_column"], item_column=item, value_column=value)
            read = replace(read, per_unit="any" if value is None else "sum")
            return cls({item: None}, read, choice=choice, chosen=columns)
        if choice:
            return cls(choice["sources"], read, choice=choice, chosen=columns)
        lengths, names = facts.get("array_lengths") or {}, facts.get("array_names") or {}
        if not all(0 < length <= len(columns) for length in lengths.values()):
            raise ValueError("an array's length does not fit the columns")
        groups = cls({**lengths, **dict.fromkeys(labels)}, read, array_names=names)
        source_of = {column: source for source in groups.sources for column in groups.columns_of(source)}
        sources = [source_of.get(column, column) for column in columns]
        layout = replace(groups, sources={name: lengths.get(name) for name in sources})
        if layout.columns != list(columns) or not source_of.keys() <= set(columns):
            raise ValueError("the columns do not match the arrays and categories")
        return layout

    def facts(self) -> dict[str, Any]:
        """What a release records of how its table was read."""
        read, wide = self.selection, self.wide
        form = {"unit_column": read.unit, "item_column": read.item_column, "value_column": read.value_column}
        labels = {} if read.item_column else {name: list(one or ()) for name, one in read.categories.items()}
        # A packed matrix is recorded as its columns, unless they are very many and have only numbers for names.
        sources = dict.fromkeys(self.types) if self.unused is not None and self.types else dict(self.sources)
        choice = {"width": sum(self.widths), "categories": labels, "unused": list(self.unused or ())}
        choice["sources"] = None if read.item_column else sources
        lengths = {name: size for name, size in sources.items() if size and not wide}
        entries = {name: list(names) for name, names in self.array_names.items() if name in lengths}
        return {
            "array_lengths": lengths,
            "array_names": entries or None,
            "categories": None if wide else labels or None,
            "ignored_columns": list(self.ignored),
            "long_form": form if read.item_column else None,
            "missing_values": json.loads(json.dumps(read.missing_values)),
            "types": {name: kind for name, kind in self.types.items() if not wide or name in labels},
            "found_labels": list(read.found),
            "column_choice": choice if wide else None,
        }

    def columns_of(self, source: str) -> list[str]:
        if source in self.selection.categories:
            return [f"{source}={label}" for label in self.selection.categories[source] or ()]
        if (length := self.sources[source]) is None:
            return [source]
        return list(self.array_names.get(source) or (f"{source}[{place}]" for place in range(length)))

    @cached_property
    def columns(self) -> list[str]:
        return [column for source in self.sources for column in self.columns_of(source)]

    @cached_property
    def widths(self) -> list[int]:
        labels = self.selection.categories
        return [size or len(labels.get(name, [name]) or ()) for name, size in self.sources.items()]

    @property
    def reads(self) -> list[str]:
        read = self.selection
        names = [*self.sources, read.value_column, read.unit, read.group_by]
        return [name for name in dict.fromkeys(names) if name is not None]

    unit = property(attrgetter("selection.unit"))
    per_unit = property(attrgetter("selection.per_unit"))
    strict = property(attrgetter("selection.strict"))

    @property
    def skips(self) -> bool:
        return self.selection.on_invalid == "skip"

    @property
    def wide(self) -> bool:
        return self.selection.chooses or sum(self.widths) > MAX_WIDTH

    @property
    def unlisted(self) -> list[str]:
        return [name for name, labels in self.selection.categories.items() if labels is None]

    def with_labels(self, found: Mapping[str, Sequence[str]]) -> Layout:
        """With these labels for the columns that had none. A label whose column's name is taken is left out."""
        taken, categories = set(self.columns), dict(self.selection.categories)
        for name in self.unlisted:
            categories[name] = tuple(label for label in found.get(name, ()) if f"{name}={label}" not in taken)
            taken.update(f"{name}={label}" for label in categories[name] or ())
        return replace(self, selection=replace(self.selection, categories=categories))

    def renamed(self, names: Mapping[str, str]) -> Layout:
        """The same, reading columns of other names."""

        def moved(by_name: Mapping[str, Any]) -> dict[str, Any]:
            return {names.get(name, name): value for name, value in by_name.items()}

        read, codes = self.selection, self.selection.missing_values
        read = replace(read, categories=moved(read.categories), found=tuple(moved(dict.fromkeys(read.found))))
        read = replace(read, missing_values=moved(codes) if isinstance(codes, Mapping) else codes)
        return replace(self, sources=moved(self.sources), selection=read, array_names=moved(self.array_names))

    def ids(self, batch: pa.RecordBatch) -> np.ndarray:
        return keys.person_keys(batch[self.unit], str(self.unit))

    def groups(self, batch: pa.RecordBatch) -> np.ndarray:
        name, labels = str(self.selection.group_by), self.selection.groups
        return keys.Labels(name, labels).places(batch.column(name))[:, None] == np.arange(len(labels))

    def labels(self, batch: pa.RecordBatch) -> list[pa.Array]:
        """For each unlisted column, each cell's canonical text."""
        return [keys.found_labels(batch[name], name, self.selection.codes(name)) for name in self.unlisted]

    def rows(self, batch: pa.RecordBatch) -> Any:
        """A float64 row a record, sparse for wide tables and long form. It may share memory with the batch."""
        is_sparse = self.wide or self.selection.item_column
        with np.errstate(all="ignore"):  # A warning would tell of a cell, such as a signalling NaN.
            return arrays.sparse_rows(self, batch) if is_sparse else self._dense_rows(batch)

    def _dense_rows(self, batch: pa.RecordBatch) -> np.ndarray:
        parts = []
        for (name, length), width in zip(self.sources.items(), self.widths, strict=True):
            if name in self.matchers:
                parts.append(self.matchers[name].places(batch[name])[:, None] == np.arange(width))
            else:
                values = arrays.dense(batch[name], length) if length else cells.numbers(batch[name])[:, None]
                parts.append(self.selection.uncoded(name, values))
        rows = cells.side_by_side(parts, len(batch))
        if (valid := np.isfinite(rows)).all():
            return rows
        if self.selection.strict:
            raise self.invalid(valid.all(axis=0).argmin())
        return np.where(valid, rows, np.nan)

    @cached_property
    def matchers(self) -> dict[str, keys.Labels]:
        listed, found = self.selection.categories, self.selection.found
        return {name: keys.Labels(name, labels or (), name in found) for name, labels in listed.items()}

    def invalid(self, place: Any) -> InputError:
        """The refusal of an invalid cell in the matrix's column at this place."""
        source = list(self.sources)[np.searchsorted(np.cumsum(self.widths), place, side="right")]
        name = self.selection.value_column or (source if self.unused is None else self.columns[place])
        also = ", or an array of another length" if self.sources.get(name) else ""
        way = 'Clean it, `exclude` it, or pass `on_invalid="skip"` or `on_invalid="fill"`.'
        return InputError(f'Column "{name}" holds a missing, infinite or unparsable value{also}. {way}')


def choose_layout(table: Any, read: Selection, backend: Any) -> Layout:
    """The layout of an opened table. The `backend` reads only arrays whose length the schema does not declare."""
    schema, kinds = table.schema, dict(zip(table.schema.names, table.schema.types, strict=True))
    absent = read.lent - kinds.keys()
    categories = {name: labels for name, labels in read.categories.items() if name not in absent}
    read = replace(read, categories=categories, found=tuple(n for n in read.found if n not in absent))
    spoken_for = {*read.exclude, read.unit, read.partition_by}
    for name in spoken_for & categories.keys():
        raise OptionError(f'"{name}" is excluded, or holds IDs or partitions. Drop it from `categories`.')
    coded = read.missing_values if isinstance(read.missing_values, Mapping) else ()
    require_columns(schema, {*read.named, *read.lent, *coded} - {read.partition_by or "", *absent})
    numeric = {name for name in read.candidates(schema.names, table.indexes) if cells.is_feature(kinds[name])}
    usable = [name for name in kinds if name in numeric or name in categories]
    names = [n for n in read.columns or usable if n in categories or n not in {*spoken_for, read.group_by}]
    require_columns(schema, names, numeric=[name for name in names if name not in categories])
    if read.value_column is not None and kinds[read.value_column].num_fields:
        raise InputError(f'Column "{read.value_column}" holds arrays. In long form a record has one value.')
    # A type that cannot hold the IDs or the listed labels is refused, whether or not the table has rows.
    for name, labels in [(read.unit, ()), (read.group_by, read.groups), *categories.items()]:
        if name is not None:
            keys.Labels(name, labels or ()).places(pa.nulls(0, kinds[name]))
    sources: dict[str, int | None] = dict.fromkeys(categories if read.item_column else [*names, *categories])
    if not sources:
        raise InputError("The table has no numeric column to use. Check `columns`, or name `categories`.")
    for name in (name for name in sources if kinds[name].num_fields):
        declared = len(table.vector_names.get(name, ())) or getattr(kinds[name], "list_size", 0)
        sources[name] = declared or arrays.voted_length(backend, read.unit, name)
    passed_over = {*sources, *read.named, *table.unnamed}
    ignored = tuple(name for name in kinds if name not in passed_over and read.columns is None)
    stored = {name: cells.type_name(kinds[name]) for name in sources if getattr(table, "typed", True)}
    # One gap turns pandas' whole numbers into floats, so a release does not tell the two apart.
    stored = {name: "number" if kind in ("integer", "float") else kind for name, kind in stored.items()}
    layout = Layout(sources, read, ignored, types=stored)
    require_width(sum(layout.widths), read)
    # An array's entries keep the names that it declares, unless those would repeat another column's.
    entries = {name: tuple(one) for name, one in table.vector_names.items() if sources.get(name)}
    entries = {name: one for name, one in entries.items() if list(one) != layout.columns_of(name)}
    named = replace(layout, array_names=entries)
    layout = named if entries and len(set(named.columns)) == sum(named.widths) else layout
    require_unique(layout.columns)
    return layout


def require_columns(schema: pa.Schema, names: Collection[str], numeric: Iterable[str] = ()) -> None:
    wanted, known = set(names), set(schema.names)
    require_unique(name for name in schema.names if name in wanted)
    for name in sorted(wanted - known):
        raise OptionError(f'The table has no column "{name}".{suggestion(name, known)}')
    for name in (name for name in numeric if not cells.is_feature(schema.field(name).type)):
        raise InputError(f'Column "{name}" is not numeric. Cast it, or name it in `categories` or `exclude`.')


def require_width(width: int, selection: Selection) -> None:
    if width > WIDEST:
        raise InputError(f"The table has {width:,} columns, and the most is {WIDEST:,}. Hash them to fewer.")
    if selection.bars_choice and width > MAX_WIDTH:
        way = f"{selection.bars_choice}, or name fewer `{'items' if selection.item_column else 'columns'}`"
        raise InputError(f"Above {MAX_WIDTH:,} columns a fit has to choose some privately, but {way}.")


def require_unique(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f'The column name "{name}" is repeated. Rename one of them.')


def mentions(where: str | None, name: str) -> bool:
    """Whether a SQL condition may use this column. `hash(*)` uses them all."""
    code = re.sub(r"(`[^`]*`)|'[^']*'|\"[^\"]*\"", r"\1", where or "")
    spelled = re.escape(name.replace("`", "``"))
    return bool(code and re.search(rf"(?i)[(,.]\s*\*|(?<!\w){spelled}(?!\w)", code))


def _labels_in(facts: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """A release's labels by column. Long form's items are known only from the names of its `columns`."""
    if facts.get("long_form") and "columns" in facts:
        item = facts["long_form"]["item_column"]
        return {item: tuple(name.removeprefix(f"{item}=") for name in facts["columns"])}
    listed = (facts.get("column_choice") or facts).get("categories") or {}
    return {name: tuple(labels) for name, labels in listed.items()}
