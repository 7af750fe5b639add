"""Differentially private PCA for tables of any size, on Apache Spark.

Names load on first use, so that the command line starts quickly and a module imports no more than it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"
__all__ = [
    "Comparison",
    "CustomSign",
    "DPPCAError",
    "DPPCAWarning",
    "InputError",
    "Ledger",
    "LedgerError",
    "NotReady",
    "OptionError",
    "Plan",
    "Regression",
    "Release",
    "RunError",
    "compare",
    "fit",
    "merge",
    "plan",
]

if TYPE_CHECKING:
    from dppca_spark.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("dppca_spark.api"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
