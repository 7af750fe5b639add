"""What several test files share."""

import os

import pytest


def needed(present, reason):
    """Skip a test whose outside part is absent, except in CI, where it must be there."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
