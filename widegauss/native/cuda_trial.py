"""Tries a CUDA library on a card before anything uses it, and remembers that it passed."""

import contextlib
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from widegauss.native import cuda_check
from widegauss.native.build import BuildError


def _record(library: Path, card: str) -> Path:
    digest = hashlib.sha256(library.read_bytes() + card.encode()).hexdigest()
    return library.with_name(f"passed-{digest[:16]}.json")


def _errors(ops: Any, device: torch.device) -> dict[str, float]:
    """The first call comes from inside an op: below autograd, and perhaps under inference mode,
    autocast or a dispatch mode. All of those belong to a thread, so the trial gets its own.
    """
    compare = cuda_check.Comparison(ops, lambda tensor: tensor.to(device))
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(cuda_check.errors, compare).result()


def require_pass(ops: Any, device: torch.device, library: Path, card: str) -> None:
    """Raises BuildError unless the library agrees with the reference on this kind of card."""
    record = _record(library, card)
    if record.is_file():
        return
    try:
        errors = _errors(ops, device)
    except torch.OutOfMemoryError:
        raise  # no verdict on the library, so the next call tries again
    except RuntimeError as error:
        raise BuildError(f"the CUDA kernels failed their self-check on {card}: {error}") from error
    if wrong := {op: error for op, error in errors.items() if error > cuda_check.TOLERANCE}:
        listed = ", ".join(f"{op} is off by {error:.1e}" for op, error in wrong.items())
        raise BuildError(f"the CUDA kernels failed their self-check on {card}: {listed}")
    with contextlib.suppress(OSError):  # with a read-only cache, each process checks for itself
        record.write_text(json.dumps({"card": card, "errors": errors}, indent=1))
