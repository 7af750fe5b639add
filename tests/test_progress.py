"""A long wait shows that it is alive."""

import logging
import sys
import time
from contextlib import nullcontext

import pytest

from dppca_spark import progress


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("silent", [False, True])
def test_a_long_wait_shows_its_share_unless_it_is_silenced(monkeypatch, capsys, caplog, terminal, silent):
    monkeypatch.setattr(progress, "SILENT_SECONDS", 0.05)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.05)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    caplog.set_level(logging.INFO, "dppca_spark")
    shown, end = "", time.monotonic() + (0.5 if silent else 20)
    with progress.silently() if silent else nullcontext(), progress.waiting("Working", 4) as wait:
        wait.advance()
        while "25%" not in shown and time.monotonic() < end:
            time.sleep(0.05)
            shown += capsys.readouterr().err if terminal else caplog.text
    assert ("25%" in shown) != silent
