"""The manual's pages, and a way to run their code. docs/contributing.md explains the comments above a block."""

import re
import runpy
import shlex
import sys
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from dppca_spark.cli import main

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]
JAVA = "needs Java"


class Block(NamedTuple):
    comment: str
    language: str
    code: str


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks_of(page):
    pattern = r"^(?:<!-- ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$"
    found = re.findall(pattern, page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [Block(*parts) for parts in found]


def examples_of(page, java=False):
    """The blocks that are to be run."""
    comments = ("", JAVA) if java else ("",)
    return [one for one in blocks_of(page) if one.language in ("python", "sh") and one.comment in comments]


def commands_of(block):
    lines = block.code.replace("\\\n", " ").splitlines()
    return [command for line in lines if (command := shlex.split(line, comments=True))]


def run_command(program, *arguments):
    if program == "dppca-spark":
        main(list(arguments))
    else:
        assert program == "python", f"{program} is not a program that this test can run"
        with patch.object(sys, "argv", list(arguments)):
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")


def run_page(page, java=False):
    """Run its blocks in order, in the working folder. Gives the names that its Python code has set."""
    run_command("python", "scripts/example_table.py", "visits.csv")
    names = {}
    for block in examples_of(page, java):
        if block.language == "python":
            exec(compile(block.code, name_of(page), "exec"), names)
        else:
            for command in commands_of(block):
                run_command(*command)
    return names
