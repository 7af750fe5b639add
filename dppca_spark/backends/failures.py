"""Failures of Spark and of the process, in our own words. Spark's messages quote cells, so they are not shown."""

import logging
import os
import re
import secrets
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from dppca_spark import errors
from dppca_spark.errors import DPPCAError, InputError, RunError

T = TypeVar("T")

SHOW_MESSAGES = "DPPCA_SHOW_SPARK_ERRORS"
"""The environment variable with which an operator, who may see cells, asks for Spark's own message."""
TAG = secrets.token_hex(16)
"""Brackets our own errors inside Spark's. It is random, so that no cell can hold it."""
_JVM_GONE = "Spark's JVM has stopped. Restart Python, and give the driver more memory if it recurs."
_NO_MEMORY = 'This process ran out of memory. Name fewer `columns`, or read files with `engine="spark"`.'
_NO_JAR = "Spark lacks the connector or driver for {}. Check `format`, and add its jar with --packages."
_HIDDEN = f"Its message may quote cells. To see it, set the environment variable {SHOW_MESSAGES}=1."

_WITHOUT_ROWS = re.compile("TABLE_OR_VIEW_NOT|UNRESOLVED_|AMBIGUOUS_REF|UNSUPPORTED_(ARROW|DATA_?)TYPE")
"""Classes of errors about the query. They come before any row is read, so their text is shown."""
_ABOUT_A_CELL = re.compile("CAST_|MALFORMED_|CANNOT_PARSE|DIVIDE_|NUMERIC_VALUE|ARITHMETIC_")
_OF_THE_CLUSTER = {
    "No module named '(numpy|pyarrow|pandas|scipy)": "Install numpy, pyarrow and scipy on every worker.",
    "PYTHON_VERSION_MISMATCH": "The executors run another Python than the driver. Set PYSPARK_PYTHON alike.",
    "MemoryError|MEMORY_LIMIT": "Spark ran out of memory. Give each core 1 GB of heap and 1 GB of overhead.",
    "maxResultSize": "A result is too large for Spark's driver. Raise spark.driver.maxResultSize.",
    "No space left on device": "A disk is full. Free some space, or point spark.local.dir at a larger one.",
    "indeterminate": "Spark could not repeat a lost task on the same rows. Run again, or write the table to files.",
    "stopped SparkContext|SparkContext.*shut ?down|INVALID_HANDLE": "The Spark session has ended. Start a new one.",
    "ExecutorLostFailure|worker exited unexpectedly": "Spark keeps losing executors or workers. Check their memory.",
    "UnknownHost|ConnectException|Connection.* refused": "Spark cannot reach a server. Check its address.",
}
"""Causes that can be named without quoting Spark's message, by a pattern that marks them in it."""
_OF_A_SOURCE = {
    "No FileSystem for|No suitable driver|find catalog plugin": _NO_JAR,
    "ClassNotFound|NoClassDef|DATA_SOURCE_NOT_FOUND": _NO_JAR,
    "PATH_NOT_FOUND|FileNotFound|(DOES|FILE)_NOT_EXIST|NoSuchBucket|UnknownStore": "{} does not exist for Spark.",
    "Access(Denied|Control)|Permission denied|INSUFFICIENT_PERM": "Spark was denied access to {}. Check its rights.",
}
"""While a source is opened, these are bad input. Later they are a fault that a retry may outlast."""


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
            raise RunError(_NO_MEMORY) from None
        raise


def guarded(action: Callable[[], T], source: str = "", causes: dict[str, str] | None = None) -> T:
    """Run a Spark action, and turn its failure into an error of ours that holds no cell.

    Args:
        action: What to run. Its result is returned.
        source: What the action opens, as the user named it.
        causes: Bad inputs that only this action can meet, in the form of `_OF_A_SOURCE`.
    """
    for name in ("DataFrameQueryContextLogger", "SQLQueryContextLogger", "py4j"):
        logging.getLogger(name).disabled = True  # pyspark logs a failed query with Spark's message.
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


def _explained(error: Exception, source: str, causes: dict[str, str]) -> DPPCAError:
    if _jvm_is_gone(error):
        return RunError(_JVM_GONE)
    if isinstance(error, ImportError):  # Raised on the driver. An executor's comes wrapped in Spark's error.
        return RunError(f"The driver's Python lacks a package that Spark needs: {error}")
    try:
        text, error_class = str(error), _error_class(error)
    except Exception:  # Both ask the JVM, which may have died of this error.
        return RunError(_JVM_GONE)
    if len(tagged := text.split(TAG)) > 3:
        return getattr(errors, tagged[1], InputError)(tagged[2])
    kind, cause = _cause(text, error_class, source, causes)
    if os.environ.get(SHOW_MESSAGES) == "1":
        return kind(f"{cause} Spark's own message, which may quote cells: {text}")
    return kind(cause or f"Spark failed with {error_class or type(error).__name__}. {_HIDDEN}")


def _cause(text: str, error_class: str, source: str, causes: dict[str, str]) -> tuple[type[DPPCAError], str]:
    """Our class for a failure, and its cause if that is a known one."""
    if _ABOUT_A_CELL.match(error_class):  # First, since the cell could look like any of the causes.
        return InputError, f"Spark cannot read a cell as its type ({error_class}). try_cast would allow it."
    for known, is_input in ((causes, True), (_OF_THE_CLUSTER, False), (_OF_A_SOURCE, bool(source))):
        for pattern, cause in known.items():
            if re.search(pattern, text):
                return InputError if is_input else RunError, cause.format(source or "an input or output")
    if _WITHOUT_ROWS.match(error_class):
        return InputError, f"Spark says: {analysis_reason(text)}"
    return InputError if error_class.startswith("FAILED_READ") else RunError, ""


def _error_class(error: Exception) -> str:
    """Spark's name for the error. It is never taken from the text, where a cell could look like such a name."""
    for holder in (error, getattr(error, "java_exception", None)):
        getters = [getter for getter in ("getCondition", "getErrorClass") if getter in dir(holder)]
        if getters and (name := getattr(holder, getters[0])()):
            return str(name)
    return ""
