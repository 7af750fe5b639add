"""The ledger's file, or "book": strict JSON that is checked whenever it is read."""

from __future__ import annotations

import json
import secrets
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from dppca_spark.core.promise import Budget
from dppca_spark.errors import InputError, OptionError
from dppca_spark.tables.partition import key_of

FORMAT = 4
MAX_BYTES = 64 << 20  # Some 40,000 charges.
# Formats 1 to 3 held only the options that differed from these.
OLD_DEFAULTS = {
    "k": 2,
    "method": "private",
    "estimator": "kendall",
    "calibration": "analytic",
    "sign": "spherical",
    "pairs": "auto",
    "group_size": 64,
    "on_invalid": "error",
    "per_unit": "mean",
} | dict.fromkeys(("standardize", "center", "scree", "histogram", "public_steps"), False)

Json = dict[str, Any]
Name = Annotated[str, Field(min_length=1)]
Positive = Annotated[float, Field(gt=0, lt=1e20)]  # Far above any budget's, and safe to add up.


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def token() -> str:
    return secrets.token_hex(16)


class _Model(BaseModel):
    # A wrong path may lead to a table, whose cells must not be shown.
    model_config = ConfigDict(strict=True, allow_inf_nan=False, hide_input_in_errors=True, defer_build=True)


class Count(_Model):
    """A noisy sum that a run drew before it stopped. Its value is not kept."""

    name: str
    sensitivity: Positive
    sigma: Positive
    mu_squared: Positive


class Stop(_Model):
    """A run that was not ready: the mu^2 that it left, and its counts after those of the attempts before it."""

    remainder: Positive
    counts: list[Count] = Field(min_length=1)


class Request(_Model):
    """What a run asks for. Nothing in it is computed from the rows."""

    time: str = Field(default_factory=now)
    """When the run began. The time of the charge would show how long the rows took to read."""
    release_id: Name | None
    epsilon: Positive
    delta: Positive
    mu_squared: Positive
    threshold_delta: float = Field(default=0.0, ge=0, lt=1)
    """The chance that a label of one person shows. It lies outside mu, and adds up by itself."""
    privacy_unit: Name | None
    neighbors: str
    partition: str | None = None
    """A key from `tables.partition.key_of`. None is the whole table."""
    input: str | None = None
    options: dict[str, JsonValue]


class Entry(Request):
    """A charge. Its `mu_squared` is what it costs, without the counts that earlier attempts paid for."""

    time: str
    id: str
    file: str = Field(pattern=r"^[0-9a-f]{32}\.json$")
    """Where its release is kept. Charges of one release ID share it, so the first release stored is everyone's."""
    not_ready: Stop | None = None
    continues: str | None = None
    """The charge whose remainder this one took over."""


class Book(_Model):
    """The total, the terms that every release shares, and the charges."""

    format_version: Literal[4] = 4
    id: str | None
    total_epsilon: float
    delta: float
    privacy_unit: Name | None
    """The first charge sets one that was left open."""
    neighbors: Literal["add-remove", "replace"]
    partition_by: Name | None
    unit_spans_partitions: bool
    releases: list[Entry]

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        Budget(self.total_epsilon, self.delta)
        if self.partition_by and self.neighbors != "add-remove":
            raise OptionError(
                '`partition_by` needs `neighbors="add-remove"`, because a replaced row could leave one partition '
                "and enter another."
            )
        return self

    @property
    def all_add_up(self) -> bool:
        """Whether one protected unit can be in every release. A row lies in one partition."""
        return not self.partition_by or (self.unit_spans_partitions and self.privacy_unit is not None)

    def to_bytes(self) -> bytes:
        entries = [entry.model_dump(exclude_defaults=True) for entry in self.releases]
        content = self.model_dump(exclude={"releases"}) | {"releases": entries}
        # An argument that could not be decoded becomes a JSON escape.
        return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def load(data: bytes, path: str) -> Book:
    try:
        # A table in JSON would take seconds and gigabytes to parse. The zeros are UTF-16's.
        if len(data) > 1 << 20 and b'"total_epsilon"' not in data[:4096].replace(b"\0", b""):
            raise ValueError
        content = json.loads(data, object_pairs_hook=_unique)
        if content["format_version"] > FORMAT:
            raise InputError(f'"{path}" is a ledger of a newer format. Upgrade dppca-spark.')
        return Book.model_validate(upgrade(content))
    except (KeyError, TypeError, ValueError, OptionError, RecursionError):
        raise InputError(
            f'"{path}" is damaged or is not a ledger. Check the path, or restore the latest copy: '
            "a new ledger would forget what was spent."
        ) from None


def upgrade(content: Json) -> Json:
    """A ledger of format 1, 2 or 3 in today's. It keeps the terms and the defaults that it was written under."""
    if content["format_version"] not in (1, 2, 3):
        return content
    terms = {"id": None, "neighbors": "replace", "partition_by": None, "unit_spans_partitions": False}
    book: Json = terms | content | {"format_version": FORMAT}
    for entry in book["releases"]:
        entry |= {"options": OLD_DEFAULTS | entry["options"], "neighbors": book["neighbors"]}
        if "partition" in entry:  # Earlier versions had several keys for one moment.
            entry["partition"] = key_of(entry["partition"])
    return book


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("A repeated key could hide charges.")
    return dict(pairs)
