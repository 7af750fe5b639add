"""Failures of Spark and of the process, in our own words. Spark's messages quote cells, so they are not shown."""

from __future__ import annotations

import os
import re
import secrets
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from dppca_spark import errors
from dppca_spark.errors import DPPCAError, InputError, RunError

T = TypeVar("T")

SHOW_MESSAGES = "DPPCA_SHOW_SPARK_ERRORS"
"""The environment variable with which an operator, who may see cells, asks for Spark's own message."""
TAG = secrets.token_hex(16)
"""Brackets our own errors inside Spark's. It is random, so that no cell can hold it."""
ADD_JAR = "Add its jar with spark-submit's --packages or --jars."
_JVM_GONE = (
    "Spark's JVM has stopped, perhaps for lack of memory, and this Python process cannot start another. "
    "Restart Python, and give the driver more memory if it recurs."
)

# These classes are about the query or the session, and come before any row is read, so their text is shown.
_WITHOUT_ROWS = re.compile(
    "DATA_SOURCE_NOT_FOUND|TABLE_OR_VIEW_NOT_FOUND|SCHEMA_NOT_FOUND|CATALOG_NOT_FOUND|UNRESOLVED_|UNABLE_TO_INFER|"
    "AMBIGUOUS_REFERENCE|UNSUPPORTED_ARROWTYPE|UNSUPPORTED_DATA_?TYPE|NO_ACTIVE_SESSION|INVALID_HANDLE"
)
_ABOUT_A_CELL = re.compile("CAST_|MALFORMED_|CANNOT_PARSE|DIVIDE_|NUMERIC_VALUE|ARITHMETIC_")
# Causes that can be named without quoting Spark's text, by a pattern that marks them in it.
_CAUSES = {
    "No module named '(numpy|pyarrow|pandas|scipy)": (
        "The executors' Python lacks a package. Install numpy and pyarrow on every worker, and scipy for wide tables."
    ),
    "PYTHON_VERSION_MISMATCH": "The executors run another Python than the driver. Set PYSPARK_PYTHON alike.",
    r"\bMEMORY_LIMIT(_SERVERLESS)?\b": "A Python task passed the platform's memory limit. Fit fewer columns.",
    "MemoryError": "Spark ran out of memory. Give each core 1 GB of heap and 1 GB of memory overhead.",
    "maxResultSize": "A result is too large for Spark's driver. Raise spark.driver.maxResultSize.",
    "No space left on device": "A disk is full. Free some space, or point spark.local.dir at a larger one.",
    "indeterminate": "Spark could not repeat a lost task on the same rows. Run again, or write the table to files.",
    "stopped SparkContext|SparkContext (was|has been) shut ?down": (
        "The Spark session has been stopped. Start a new one, and open the table in it."
    ),
    "ExecutorLostFailure": "Spark lost executors again and again. Check the cluster's memory and health.",
    "Python worker exited unexpectedly": "A Python worker died. Check its memory.",
    "UnknownHostException|ConnectException|Connection refused|Connection to \\S+ refused": (
        "Spark cannot reach a server. Check its address, and that it is running."
    ),
}
# Causes that lie in a source. While it is opened they are bad input, and later a fault that a retry may outlast.
_CAUSES_IN_A_SOURCE = {
    "No FileSystem for scheme|ClassNotFound|NoClassDefFound|Cannot find catalog plugin|No suitable driver": (
        "Spark lacks the connector or driver for {source}. " + ADD_JAR
    ),
    "PATH_NOT_FOUND|PATH_DOES_NOT_EXIST|FILE_NOT_EXIST|FileNotFound|NoSuchBucket|UnknownStore": (
        "Where Spark runs, {source} does not exist. Check the path, and that nothing is rewriting it."
    ),
    "AccessDenied|AccessControl|Permission denied|INSUFFICIENT_PERMISSIONS|authentication failed": (
        "Spark was denied access to {source}. Check its credentials and their rights."
    ),
}


@contextmanager
def process_failures() -> Iterator[None]:
    """Raises a RunError where memory runs out or Spark's JVM has died. It also serves as a decorator."""
    try:
        yield
    except Exception as error:
        if _jvm_is_gone(error):
            raise RunError(_JVM_GONE) from None
        # A thread's stack is memory too. numpy's own message has the array's shape, so perhaps a private count.
        if isinstance(error, MemoryError) or error.args == ("can't start new thread",):
            raise RunError(
                "This process ran out of memory. Give it more, choose fewer columns with `columns`, "
                'or let Spark read the table from files with `engine="spark"`.'
            ) from None
        raise


def guarded(
    action: Callable[[], T], source: str | None = None, causes: Mapping[str, DPPCAError] | None = None
) -> T:
    """Run a Spark action, and turn its failure into an error of ours that holds no cell.

    Args:
        action: What to run. Its result is returned.
        source: What the action opens, as the user named it.
        causes: Errors that only this action can meet, by a pattern that marks them in Spark's message.
    """
    try:
        return action()
    except (DPPCAError, MemoryError):
        raise
    except Exception as error:
        ours = _explained(error, source, causes or {})
    # Raised out here, so that the original is not even attached as the context.
    raise ours


def analysis_reason(error: Exception | str) -> str:
    """The first sentence of an error from Spark's analysis. That reads no rows, so it holds no cell."""
    return re.split(r" SQLSTATE|;|\n", str(error).strip())[0]


def _jvm_is_gone(error: Exception) -> bool:
    """Whether a call to the JVM got no answer. An answer would carry a Java exception or its trace."""
    if type(error).__module__.startswith("pyspark") and isinstance(error.__context__, Exception):
        return _jvm_is_gone(error.__context__)  # pyspark wraps some, as when it asks for a schema.
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not any(module.startswith("py4j") for module in modules) or hasattr(error, "java_exception"):
        return False
    from_py4j = type(error).__module__.startswith("py4j")
    return isinstance(error, ConnectionError) or (from_py4j and "Trace:" not in str(error))


def _explained(error: Exception, source: str | None, causes: Mapping[str, DPPCAError]) -> DPPCAError:
    if _jvm_is_gone(error):
        return RunError(_JVM_GONE)
    if isinstance(error, ImportError):  # Raised on the driver. An executor's comes wrapped in Spark's error.
        return RunError(f"The driver's Python lacks a package that Spark needs: {error}")
    try:
        text, error_class = str(error), _error_class(error)
    except Exception:  # Both ask the JVM, which may have died of this error.
        return RunError(_JVM_GONE)
    tagged = text.split(TAG)
    if len(tagged) > 3:
        return getattr(errors, tagged[1], InputError)(tagged[2])
    particular = next((cause for pattern, cause in causes.items() if re.search(pattern, text)), None)
    ours = particular or _cause(text, error_class, source)
    if os.environ.get(SHOW_MESSAGES) == "1":
        kind = RunError if ours is None else type(ours)
        return kind(f"{ours or 'Spark failed.'} Spark's own message, which may quote cells: {text}")
    return ours or RunError(
        f"Spark failed with {error_class or type(error).__name__}, and nothing was released. Its message may "
        f"quote cells, so it is not shown. To see it, set the environment variable {SHOW_MESSAGES}=1."
    )


def _cause(text: str, error_class: str, source: str | None) -> DPPCAError | None:
    if _WITHOUT_ROWS.match(error_class):
        reason = analysis_reason(text[max(0, text.find(f"[{error_class}]")) :])
        return InputError(f"Spark says: {reason} {ADD_JAR if 'SOURCE' in error_class else ''}".strip())
    unreadable = InputError(
        f"Spark failed with {error_class}: a cell or a file could not be read as its type, which try_cast "
        f"tolerates. Spark's message may quote the cell, so it is shown only with {SHOW_MESSAGES}=1."
    )
    if _ABOUT_A_CELL.match(error_class):  # First, since the cell could look like any of the causes.
        return unreadable
    for pattern, cause in _CAUSES.items():
        if re.search(pattern, text):
            return RunError(f"{cause} Nothing was released.")
    for pattern, cause in _CAUSES_IN_A_SOURCE.items():
        if re.search(pattern, text):
            return (InputError if source else RunError)(cause.format(source=source or "an input or output"))
    return unreadable if error_class.startswith("FAILED_READ") else None


def _error_class(error: Exception) -> str:
    """Spark's name for the error. A cell can look like such a name, so the text is trusted only at its start."""
    for source in (error, getattr(error, "java_exception", None)):
        getters = [getter for getter in ("getCondition", "getErrorClass") if getter in dir(source)]
        name = getattr(source, getters[0])() if getters else None
        if name:
            return str(name)
    match = re.match(r"\[([A-Z][A-Z_]+(?:\.[A-Z_]+)?)\]", str(error))
    return match[1] if match else ""
