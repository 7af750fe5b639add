"""Differentially private PCA for tables of any size, on Apache Spark.

Names load on first use, so that the command line starts quickly and a module imports no more than it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

if TYPE_CHECKING:
    from dppca_spark.api import Comparison, Plan, Release, compare, fit, merge, plan
    from dppca_spark.core.signs import CustomSign
    from dppca_spark.errors import *  # noqa: F403
    from dppca_spark.ledger.accounts import Ledger
    from dppca_spark.release.regress import Regression
else:
    _ERRORS = "DPPCAError", "DPPCAWarning", "InputError", "LedgerError", "NotReady", "OptionError", "RunError"
    _HOMES = {"CustomSign": "core.signs", "Ledger": "ledger.accounts", "Regression": "release.regress"}
    _HOMES |= dict.fromkeys(("Comparison", "Plan", "Release", "compare", "fit", "merge", "plan"), "api")
    _HOMES |= dict.fromkeys(_ERRORS, "errors")
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_HOMES]
