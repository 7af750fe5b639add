"""The manual is short, its links lead somewhere, its lists are whole, and its examples run."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dppca_spark as dp
from tests.manual import DOCS, JAVA, PAGES, README, ROOT, blocks_of, examples_of, name_of, run_page
from tests.support import sine

TUTORIAL = DOCS / "tutorial.md"
OTHER_EXAMPLES = [page for page in PAGES if examples_of(page) and page not in (README, TUTORIAL)]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text_of(file):
    return file.read_text(encoding="utf-8")


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", text_of(page), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each link within the checkout."""
    links = [link for link in re.findall(r"\]\(([^)]+)\)", prose_of(page)) if "://" not in link]
    parts = [link.partition("#") for link in links]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def test_the_manual_stays_short():
    assert len(list(DOCS.rglob("*.md"))) <= 16
    assert sum(len(text_of(page).split()) for page in PAGES) <= 20_000


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page_and_some_page_shows_each_picture():
    assert set(PAGES) - {file for file, _ in links_of(README)} == {README}
    assert set(DOCS.glob("img/*")) <= {file for page in PAGES for file, _ in links_of(page)}


def test_the_pages_that_code_and_examples_name_exist():
    files = [
        file
        for folder in ("dppca_spark", "conf", "jobs", "scripts")
        for file in (ROOT / folder).rglob("*.*")
        if file.suffix in (".py", ".sh", ".toml", ".yml", ".conf", ".ipynb", ".html")
    ]
    named = {path for file in files for path in re.findall(r"docs/[\w/-]+\.md", text_of(file))}
    assert named and [path for path in named if not (ROOT / path).exists()] == []


def test_the_manual_explains_every_warning_and_folder():
    source = "".join(map(text_of, (ROOT / "dppca_spark").rglob("*.py")))
    codes = set(re.findall(r'\b(?:Finding|about_columns)\(\s*"(\w+)"', source))
    explained = prose_of(DOCS / "reference.md") + prose_of(DOCS / "guides" / "after-the-pca.md")
    assert len(codes) > 10 and [code for code in codes if f"| `{code}` |" not in explained] == []
    folders = [file.parent.name for file in (ROOT / "dppca_spark").glob("*/__init__.py")]
    assert [name for name in folders if f"`{name}/`" not in prose_of(DOCS / "contributing.md")] == []


def test_a_block_that_is_not_run_says_why():
    for page in PAGES:
        for block in blocks_of(page):
            assert block.language in ("python", "sh", "text", "sql"), page
            assert block.comment in ("", JAVA) or block.comment.startswith("not run: "), page


@pytest.mark.slow
@pytest.mark.parametrize("page", OTHER_EXAMPLES, ids=name_of)
def test_the_examples_run(page):
    run_page(page)


def test_the_readme_shows_what_is_printed_and_leads_to_a_page_to_sign(capsys):
    run_page(README)
    (shown,) = [block.code for block in blocks_of(README) if block.language == "text"]

    def words(text):
        return " ".join(re.sub(r"-?\d[\d.,]*", "0", text).split())

    assert words(shown) in words(capsys.readouterr().out)
    assert "Signature" in text_of(Path("report.html"))
    visits = pd.read_csv("visits.csv").drop(columns=["patient", "month"])
    assert sine(dp.Release.load("release.json").directions, np.linalg.eigh(visits.corr())[1][:, -2:]) < 0.05


@pytest.mark.slow
def test_the_tutorial_finds_what_it_says():
    names = run_page(TUTORIAL)
    loadings = names["release"].loadings.abs()
    assert set(loadings.pc1.nlargest(3).index) == {"minutes", "tests", "bill"}
    assert set(loadings.pc2.nlargest(2).index) == {"age", "drugs"}
    assert {"room=office", "room=theatre"} < set(names["second"].columns)
    assert len(dp.Ledger("ledger.json").summary()["releases"]) == 2
