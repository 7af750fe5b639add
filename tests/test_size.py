"""The package stays small enough to take over, and the guarantee's page lists what an auditor must read."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "dppca_spark"


def lines_of_code(text):
    """With imports, but without blank lines, comments and docstrings."""
    docstrings = {
        number
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str)
        for number in range(node.lineno, node.end_lineno + 1)
    }
    lines = [line.strip() for number, line in enumerate(text.splitlines(), 1) if number not in docstrings]
    return sum(1 for line in lines if line and not line.startswith("#"))


SIZES = {file: lines_of_code(file.read_text(encoding="utf-8")) for file in PACKAGE.rglob("*.py")}


def test_only_code_is_counted():
    assert lines_of_code('"""A\ndocstring."""\nimport os\n\n# A comment.\nx = (\n    "text"\n)\n') == 4


def test_the_package_and_each_file_stay_small():
    assert sum(SIZES.values()) < 11_400 and len(SIZES) <= 90 and max(SIZES.values()) <= 400


def test_the_guarantee_gives_the_size_of_the_trusted_code_and_leaves_none_of_the_core_out():
    page = (ROOT / "docs" / "guarantee.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| [^|]+ \| (`[^|]+\.py`) \| ([\d,]+) \|", page, re.MULTILINE)
    listed = set()
    for patterns, stated in rows:
        files = [list(PACKAGE.glob(pattern)) for pattern in re.findall(r"`([^`]+)`", patterns)]
        assert all(files), patterns
        listed.update(*files)
        size = sum(SIZES[file] for found in files for file in found)
        assert abs(size - int(stated.replace(",", ""))) <= 0.1 * size, (patterns, size)
    assert {file for file in SIZES if file.parent.name == "core" and SIZES[file]} <= listed


def test_a_session_that_we_were_handed_is_used_through_the_dataframe_api_alone():
    barred = {"rdd", "sparkContext", "_jvm", "_jdf", "broadcast", "persist", "checkpoint", "localCheckpoint"}
    for file in (file for file in SIZES if file.name != "session.py"):
        tree = ast.parse(text := file.read_text(encoding="utf-8"))
        assert "conf.set" not in text and ".cache()" not in text, file
        assert not {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)} & barred, file
