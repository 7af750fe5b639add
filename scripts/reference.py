"""Write the table of options in docs/reference.md from `Options`. With --check, exit with 1 if it is out of date."""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from dppca_spark.options import ABOUT, About

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
TABLE = re.compile(r"^\| option \| meaning \|\n(\|.*\n)+", re.MULTILINE)


def row(name: str, about: About) -> str:
    choices = ", ".join(f"`{one}`" for one in about.choices) + ": " if about.choices else ""
    default = f" (default: {about.default})" if about.default else ""
    return f"| `{name}` | {choices}{about.help}{default} |\n"


def table() -> str:
    """The options of a fit under their headings, and then those of reading."""
    first, *others = dict.fromkeys(about.heading for about in ABOUT.values())
    lines = ["| option | meaning |\n", "|---|---|\n"]
    for heading in (*others, first):
        lines.append(f"| **{heading}** | |\n")
        lines += [row(name, about) for name, about in ABOUT.items() if about.heading == heading]
    return "".join(lines)


if __name__ == "__main__":
    page = PAGE.read_text(encoding="utf-8")
    current, found = TABLE.subn(lambda _: table(), page)
    if not found or ("--check" in sys.argv and current != page):
        sys.exit(
            "The table of options in docs/reference.md is missing or out of date. Run scripts/reference.py."
        )
    if current != page:
        PAGE.write_text(current, encoding="utf-8")
