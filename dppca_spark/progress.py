"""Shows that a long wait is alive: a bar on a terminal and in a notebook, and plain lines in a log."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("dppca_spark")

SILENT_SECONDS = 2.0  # A shorter wait shows nothing.
LINE_SECONDS = 10.0  # Between a log's lines: often enough to show life, and few enough to read.
REDRAW_SECONDS = 0.25
_SILENT = ContextVar("silent", default=False)


class Wait:
    """How far some work has come. Without a total it shows no share and no rate, so no private count either."""

    def __init__(self, name: str, total: int) -> None:
        self.name, self.total, self.done, self.over = name, total, 0, threading.Event()

    def advance(self) -> None:
        self.done += 1

    def show(self) -> None:
        """Until the wait is over."""
        began = time.monotonic()
        if self.over.wait(SILENT_SECONDS):
            return
        if "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty()):
            from tqdm.auto import tqdm

            shape = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}" if self.total else "{desc}: {elapsed}"
            with tqdm(desc=self.name, total=self.total, bar_format=shape, leave=False, miniters=0) as bar:
                while not self.over.wait(REDRAW_SECONDS):
                    bar.update(self.done - bar.n)
        while not self.over.is_set():
            share = f"{self.done / self.total:.0%} done, " if self.total else ""
            log.info("%s: %s%.0f s", self.name, share, time.monotonic() - began)
            self.over.wait(LINE_SECONDS)


@contextmanager
def waiting(name: str, total: int = 0) -> Iterator[Wait]:
    """Silent for two seconds, then shows the time, and the share of `total` steps that are done."""
    wait = Wait(name, total)
    shower = threading.Thread(target=None if _SILENT.get() else wait.show, daemon=True)
    shower.start()
    try:
        yield wait
    finally:
        wait.over.set()
        shower.join()


@contextmanager
def silently() -> Iterator[None]:
    """No wait shows in here. That is for work which happens or not as an exact value decides."""
    token = _SILENT.set(True)
    try:
        yield
    finally:
        _SILENT.reset(token)
