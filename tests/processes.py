"""Starting Python and torchrun from a test."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*args, cwd=None, **variables):
    """Runs to success, on this checkout unless PYTHONPATH is given. Returns the output."""
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "tests")))
    environment = {**os.environ, "PYTHONPATH": paths, **variables}
    done = subprocess.run(
        [sys.executable, *args],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def torchrun(processes, *args, cwd=None):
    """Runs a script, which must free its group. All traffic stays on the loopback interface."""
    return python(
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--rdzv-conf=is_host=true",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
        ROOT / "tests" / "clean_exit.py",
        *args,
        cwd=cwd,
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
