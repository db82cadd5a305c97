"""Runs a script, and fails if it leaves gloo's threads running, which Linux shows in /proc.

Such a thread aborts the process if it frees a tensor while Python exits. That is rare, whereas
this check fails every time.
"""

import runpy
import sys
import time
from contextlib import suppress
from pathlib import Path


def is_gloo_running():
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # the thread has just ended
            if "gloo" in (thread / "comm").read_text():
                return True
    return False


if __name__ == "__main__":
    del sys.argv[0]
    variables = runpy.run_path(sys.argv[0], run_name="__main__")  # alive, as at a real exit
    deadline = time.monotonic() + 10  # a joined thread stays listed for a moment
    while is_gloo_running():
        assert time.monotonic() < deadline, "the process group outlived destroy_process_group"
        time.sleep(0.01)
