"""The rules of what may import what, which keep an audit short."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "dppca_spark"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "barred"),
    [
        ("kernel", ["pyspark", "pyarrow", "scipy", "engines", "privacy", "postprocess", "storage"]),
        ("engines", ["scipy", "privacy", "postprocess", "report"]),
        ("privacy", ["pyspark", "pyarrow", "engines", "storage", "report"]),
        ("postprocess", ["pyspark", "engines", "privacy", "storage"]),
        ("storage", ["report"]),
        ("report", ["pyspark", "engines"]),
    ],
)
def test_a_folder_keeps_to_its_layer(folder, barred):
    used = {name for path in (PACKAGE / folder).glob("*.py") for name in imports(path)}
    assert used
    assert not {name.removeprefix("dppca_spark.").partition(".")[0] for name in used} & {
        *barred,
        "api",
        "cli",
    }


def test_only_the_noise_module_draws_noise():
    users = [
        path for path in PACKAGE.rglob("*.py") if any(name.startswith("opendp") for name in imports(path))
    ]
    assert users == [PACKAGE / "privacy" / "noise.py"]


def test_a_handed_session_is_used_through_the_dataframe_api_alone():
    barred = {"rdd", "sparkContext", "_jvm", "_jdf", "broadcast", "persist", "checkpoint", "localCheckpoint"}
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "session.py"}:
        tree = ast.parse(text := path.read_text(encoding="utf-8"))
        assert "conf.set" not in text and ".cache()" not in text, path
        assert not {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)} & barred, path
