"""What the tests do when a compiler or a sanitizer is missing."""

import os

import pytest


def missing(reason):
    """In CI a missing tool is a failure, since a skip there would pass for a proof."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
