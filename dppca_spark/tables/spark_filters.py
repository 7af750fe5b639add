"""`where` and the ledger's partition, as filters on a DataFrame, and the files that a DataFrame reads."""

from __future__ import annotations

import operator
import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from datetime import date, timedelta
from functools import reduce
from typing import Any
from urllib.parse import unquote

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as F

from dppca_spark.backends.failures import analysis_reason
from dppca_spark.errors import InputError, OptionError, RunError, suggestion
from dppca_spark.files import masked
from dppca_spark.tables import keys

# Text, quoted names and comments, as Spark's lexer finds them. Raw text, r'...', has no escapes.
_QUOTED = re.compile(
    r"""(?<!\w)[rR](?:'[^']*'|"[^"]*")|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`|--(?:\\\n|[^\r\n])*""",
    re.DOTALL,
)
_SUBQUERY = re.compile(r"(?i)\bselect\b|\(\s*(from|table|with)\b|\bidentifier\s*\(|/\*")
_CLOCK = re.compile(
    r"(?i)\b(current_(date|time|timestamp)|localtimestamp)\b|\b(now|curdate|getdate|unix_timestamp)\s*\(\s*\)"
)
_UTC = re.compile(r"(Etc/)?(UTC|GMT|UCT|Universal|Zulu|Z)?([-+]?[0:]+)?")


def filtered(frame: DataFrame, where: str) -> DataFrame:
    """The rows that pass. If one row's fate hung on another row, its place or the moment, one row could move many."""
    condition = _QUOTED.sub(_without_variables, where)
    code = _QUOTED.sub(lambda part: part[0] if re.fullmatch(r"`\w+`", part[0]) else " ", where)
    if _SUBQUERY.search(re.sub(r"`\w+`", "name", code)):
        raise _not_by_itself("hold a subquery, IDENTIFIER or a /* comment.")
    if any(clock[0] not in frame.columns for clock in _CLOCK.finditer(code.replace("`", ""))):
        raise _not_by_itself("read the clock. Write the date out, as in day >= '2026-02-01'.")
    if "${" in condition:
        raise OptionError("`where` may hold ${ only in quoted text, as Spark would replace it by a setting.")
    try:
        # Only planned, never run. Spark refuses a join on what is not deterministic, and a union has none
        # of the hidden columns, such as _metadata.row_index. Spark Connect plans when asked for a schema.
        kept, nothing = frame.where(condition), frame.where(F.lit(False))
        _ = kept.select("*").schema
        _ = frame.union(frame).join(frame.sparkSession.range(0).select(), F.expr(condition)).schema
        if _branches(nothing.where(condition)) > _branches(nothing):
            raise _not_by_itself("hold a subquery, even inside a function. Write its value out.")
        return kept
    except (AnalysisException, ParseException) as error:
        reason = analysis_reason(error)
    if re.search("NON_?-?DETERMINISTIC", reason, re.IGNORECASE):
        raise _not_by_itself(
            "use chance or a row's place. For a sample, compare pmod(hash(id), 100) with a number."
        )
    if unknown := re.search(r"UNRESOLVED_COLUMN.*? name `(.*?)`", reason):
        raise OptionError(
            f'`where` names an unknown column, "{unknown[1]}".{suggestion(unknown[1], frame.columns)} '
            "Put text in single quotes, and a name with spaces or dots in backticks."
        )
    raise OptionError(f"`where` is not a valid Spark SQL condition: {reason}")


def _not_by_itself(what: str) -> OptionError:
    return OptionError(f"`where` must judge each row by its cells alone, so it cannot {what}")


def _branches(frame: DataFrame) -> int:
    """The lines of the frame's plan that lie off its main stem. `explain` would only print them."""
    spark, view = frame.sparkSession, f"dppca_{secrets.token_hex(8)}"
    frame.select(F.lit(0)).createTempView(view)
    try:
        plans = spark.sql(f"EXPLAIN EXTENDED TABLE {view}").collect()[0][0]
    finally:
        spark.catalog.dropTempView(view)
    return len(re.findall(r"^ +: ", plans.rsplit("== Optimized Logical Plan ==", 1)[0], re.MULTILINE))


def _without_variables(part: re.Match[str]) -> str:
    """Spark replaces ${name} even in text. It joins texts that follow each other, so cut between the two."""
    opening = re.match(r"[rR]?(['\"])", part[0])
    return part[0].replace("${", f"${opening[1]} {opening[0]}{{") if opening else part[0]


def near_partition(frame: DataFrame, column: str, key: str) -> DataFrame:
    """The partition's rows, by a condition that lets Spark skip files. A column of text may keep others too."""
    places = frame.toDF(*(f"c{place}" for place in range(len(frame.columns))))
    cells, kind = F.col(f"c{frame.columns.index(column)}"), frame.schema[column].dataType
    times = keys.span(key)
    if isinstance(kind, types.StringType):
        # The detour through bytes drops a collation, which may not allow patterns.
        near = _may_spell(cells if kind == types.StringType() else cells.cast("binary").cast("string"), key)
    elif times and kind.typeName() in ("date", "timestamp", "timestamp_ntz"):
        zone = (
            "Z" if kind.typeName() == "timestamp" else ""
        )  # A plain literal would be in the session's zone.
        if zone:
            _refuse_local_times(frame, column)
        first, last = times[0], times[1] - timedelta(microseconds=1)
        near = cells.between(*(F.lit(moment.isoformat() + zone).cast(kind) for moment in (first, last)))
    else:
        near = cells == F.lit(key).cast(kind)
    return places.where(near).toDF(*frame.columns)


def _may_spell(text: Column, key: str) -> Column:
    """True for all text that `keys.selected` takes, and for little else."""
    times, starts = keys.span(key), {key, " "}
    if re.fullmatch(keys.NUMBER, key):
        return text.contains(key.lstrip("-"))
    if key in ("true", "false"):
        return F.lower(text).contains(key)
    if times:
        # An offset from UTC moves the date by a day at most.
        first, last = times[0].toordinal(), (times[1] - timedelta(microseconds=1)).toordinal()
        days = [date.fromordinal(min(day, date.max.toordinal())) for day in (first - 1, first, last + 1)]
        starts |= {f"{d.year}-{d.month:0{m}}-{d.day:0{n}}" for d in days for m in (1, 2) for n in (1, 2)}
        starts |= {f"{times[0].year}-{times[0].month:0{m}}" for m in (1, 2) if last > first}
    elif re.fullmatch(keys.TIME_SHAPED, key):
        starts.add(key[:5])
    return reduce(operator.or_, map(text.startswith, sorted(starts)))


def _refuse_local_times(frame: DataFrame, column: str) -> None:
    """Spark takes a time in a text file or a folder's name in its session's zone. Each zone would give a key."""
    zone = str(frame.sparkSession.conf.get("spark.sql.session.timeZone"))
    from_text = rf"(?i)/{re.escape(column)}=|\.(csv|tsv|txt|json|jsonl|xml)(\.\w+)?$"
    if not _UTC.fullmatch(zone) and any(re.search(from_text, file) for file in _visible_files(frame)):
        raise InputError(
            f'Spark reads the times in partition column "{column}" from text, in its session\'s time zone, {zone}. '
            "The same rows would be in another partition in every zone. Read the column as text or as a date, or "
            "set spark.sql.session.timeZone to UTC."
        )


def files_of(frame: DataFrame) -> list[str]:
    return sorted(map(unquote, frame.inputFiles()))


def watch(frame: DataFrame) -> Callable[[], None]:
    """A check that the frame still reads the files that it reads now. A file under two names is refused."""

    def check() -> None:
        if before and _stamps(frame) != before:
            raise RunError(
                "The table's files changed during the run. Run again when nothing is writing to it."
            )

    before, names = _stamps(frame), dict[Any, str]()
    for file, stamp in before.items():
        if stamp and names.setdefault(stamp, file) != file:
            raise InputError(
                f"{masked(names[stamp])} and {masked(file)} are one file, whose rows Spark's reader would count "
                "twice. Remove the link, or leave it out with a glob."
            )
    return check


def _stamps(frame: DataFrame) -> dict[str, Any]:
    """Each file, with its identity, size and time if it is local."""
    stamps: dict[str, Any] = dict.fromkeys(_visible_files(frame))
    for file in stamps:
        with suppress(OSError):
            if file.startswith("file:"):
                found = os.stat(file.removeprefix("file:"))
                stamps[file] = found.st_dev, found.st_ino or file, found.st_size, found.st_mtime_ns
    return stamps


def _visible_files(frame: DataFrame) -> list[str]:
    """A platform may keep them to itself. The new `select` makes Spark look the table up again."""
    with suppress(Exception):
        return files_of(frame.select("*"))
    return []
