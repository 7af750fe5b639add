"""The manual's examples that need Java."""

import pytest

from tests.manual import JAVA, PAGES, blocks_of, name_of, run_page

WITH_JAVA = [page for page in PAGES if any(block.comment == JAVA for block in blocks_of(page))]


@pytest.mark.any_spark
@pytest.mark.parametrize("page", WITH_JAVA, ids=name_of)
def test_the_examples_run_on_spark(page, spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, java=True)
