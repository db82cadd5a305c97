"""Tries a CUDA library on a GPU before anything else uses it, and remembers the verdict."""

import contextlib
import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from widegauss._utils.writing import write_atomically
from widegauss.native.build import BuildError
from widegauss.version import __version__

_find_faults: Callable[[torch.device], list[str]]


class _OnTrial(threading.local):
    ops: Any = None  # the library that serves this thread before it serves any other


on_trial = _OnTrial()


def set_trial(find_faults: Callable[[torch.device], list[str]]) -> None:
    """`find_faults` runs the ops on a device, and describes each that is wrong."""
    global _find_faults
    _find_faults = find_faults


def _faults(ops: Any, device: torch.device) -> list[str]:
    """The first call comes from inside an op: below autograd, and perhaps under inference mode,
    autocast or a dispatch mode. All of those belong to a thread, so the trial gets its own.
    """

    def run() -> list[str]:
        on_trial.ops = ops
        return _find_faults(device)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _gpu_is_lost(device: torch.device) -> bool:
    """After an illegal address, every CUDA call of the process fails, plain torch's too."""
    try:
        torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


def _remember(verdict: Path, problem: str) -> None:
    with contextlib.suppress(OSError):  # with a read-only cache, each process checks for itself
        write_atomically(verdict, problem.encode())


def require_pass(ops: Any, device: torch.device, library: Path, gpu: str) -> None:
    """Raises BuildError unless the library agrees with the reference on this kind of GPU."""
    digest = hashlib.sha256(library.read_bytes() + f"{gpu} {__version__}".encode()).hexdigest()
    verdict = library.with_name(f"verdict-{digest[:16]}.txt")  # empty after a pass
    failed = f"the CUDA kernels failed their self-test on {gpu}"
    if verdict.is_file():
        if problem := verdict.read_text("utf-8"):
            raise BuildError(f"{failed}: {problem}\n`widegauss build --device cuda` tries again")
        return
    torch.cuda.synchronize(device)  # so that an earlier kernel's error is not blamed on these
    try:
        problem = ", ".join(_faults(ops, device))
    except torch.OutOfMemoryError:
        raise  # no verdict on the library, so the next call tries again
    except RuntimeError as error:
        problem = str(error).partition("\n")[0]
        if not _gpu_is_lost(device):
            raise BuildError(f"{failed}: {problem}") from error  # it may not happen again
        _remember(verdict, problem)
        raise RuntimeError(
            f"{failed}: {problem}\nThis process can no longer use the GPU, so nothing can take "
            "over. Start it again, and the reference will run. With a read-only cache, set "
            "WIDEGAUSS_BACKEND=reference first."
        ) from error
    _remember(verdict, problem)
    if problem:
        raise BuildError(f"{failed}: {problem}")
