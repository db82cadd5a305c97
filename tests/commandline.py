import contextlib
import io
import sys
from unittest import mock

import pytest

from widegauss import cli


def widegauss(*args):
    """Runs a command in this process. Returns its status or error, and its output."""
    with (
        mock.patch.object(sys, "argv", ["widegauss", *map(str, args)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        pytest.raises(SystemExit) as stop,
    ):
        cli.main()
    return stop.value.code, output.getvalue()


def succeeds(*args):
    """The output of a command that must succeed."""
    status, output = widegauss(*args)
    assert status == 0, status
    return output
