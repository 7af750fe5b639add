"""Runs the `>>>` examples in the package's docstrings, each in a temporary folder.

An example may use `dp`, `np`, a pandas `table` with the columns a, b and c, and its classical `release`. One that
names `spark` gets a session, and counts as needing Java. `...` in its output stands for any text.
What users call must have an example.
"""

import doctest
import importlib
import inspect
import pkgutil
import re

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp
from tests.support import spiked


def docstrings():
    for found in pkgutil.walk_packages(dp.__path__, "dppca_spark."):
        if found.name.endswith("__main__"):
            continue
        try:
            module = importlib.import_module(found.name)
        except ModuleNotFoundError as error:
            if error.name.startswith("dppca_spark"):
                raise
            yield pytest.param(None, id=found.name, marks=pytest.mark.skip(f"needs {error.name}"))
            continue
        for docstring in doctest.DocTestFinder().find(module):
            if docstring.examples:
                marks = [pytest.mark.java] if uses("spark", docstring) else []
                yield pytest.param(docstring, id=docstring.name, marks=marks)


def uses(name, docstring):
    return any(re.search(rf"(?<![\w.\"']){name}\b", example.source) for example in docstring.examples)


@pytest.mark.parametrize("docstring", list(docstrings()))
def test_an_example_prints_what_it_says(docstring, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(spiked(20_000, 3), columns=list("abc"))
    docstring.globs |= {"dp": dp, "np": np, "table": table}
    if uses("release", docstring):
        docstring.globs["release"] = dp.fit(table, k=2, estimator="classical", epsilon=1.0, delta=1e-6)
    if uses("spark", docstring):
        docstring.globs["spark"] = request.getfixturevalue("spark")
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(docstring, out=report.append).failed, "".join(report)


RELEASE_METHODS = [name for name, _ in inspect.getmembers(dp.Release, inspect.isroutine) if name[0] != "_"]
NEED_AN_EXAMPLE = [
    *(f":{name}" for name in ("fit", "plan", "merge", "compare", "Ledger", "Ledger.init", "Ledger.summary")),
    *(f":Release.{name}" for name in RELEASE_METHODS),
    *(f".ml:{name}" for name in ("PCA", "PCAModel", "DPPCA", "DPPCAModel")),
    *(f".sklearn:{name}" for name in ("PCA", "PCA.fit", "PCA.transform", "PCA.inverse_transform")),
]


@pytest.mark.parametrize("name", [f"dppca_spark{name}" for name in NEED_AN_EXAMPLE])
def test_what_users_call_has_an_example_that_calls_it(name):
    examples = doctest.DocTestParser().get_examples(pkgutil.resolve_name(name).__doc__ or "")
    assert any(re.split("[:.]", name)[-1] in example.source for example in examples)
