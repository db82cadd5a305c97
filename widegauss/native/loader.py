"""Chooses, once for each device, between the compiled kernels and the plain-torch reference."""

import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from widegauss.native import architectures, cache, cpu_plan, cuda_library, trial
from widegauss.native.build import BuildError
from widegauss.version import __version__

MODES = ("auto", "native", "reference")


class FallbackWarning(RuntimeWarning):
    """The plain-torch reference runs in place of the compiled kernels."""


@dataclass
class Backend:
    ops: Any = None  # a namespace of torch.ops; None if it could not be loaded
    problem: str = ""
    facts: dict[str, str] = field(default_factory=dict)
    warned: bool = False


def _compiler_facts(path: str) -> dict[str, str]:
    """A library that was built without Python's headers has all its ops, but not these."""
    spec = importlib.util.spec_from_file_location("widegauss_facts", path)
    assert spec is not None and spec.loader is not None
    try:
        facts = importlib.util.module_from_spec(spec)
    except ImportError:
        return {"instructions": cpu_plan.instructions(), "compiler": "unknown without Python.h"}
    spec.loader.exec_module(facts)
    return {"instructions": facts.instructions, "compiler": facts.compiler}


def _load_cpu(device: torch.device) -> Backend:
    path = str(cache.library("cpu", cpu_plan.target(), cpu_plan.plan))
    torch.ops.load_library(path)
    return Backend(torch.ops.widegauss_cpu, facts={"library": path, **_compiler_facts(path)})


@functools.cache  # all GPUs share one library, whose ops can be registered only once
def _cuda_library() -> cuda_library.Library:
    library = cuda_library.for_gpus(architectures.visible())
    torch.ops.load_library(str(library.path))
    return library


def _load_cuda(device: torch.device) -> Backend:
    if torch.version.cuda is None:
        raise BuildError("the GPU kernels need CUDA, and this torch was built for another GPU")
    if torch.cuda.is_current_stream_capturing():
        # Not a BuildError: the graph would keep the fallback for good.
        raise RuntimeError(
            "widegauss cannot load and check its kernels while a CUDA graph is being captured: "
            "run the step once before capturing it"
        )
    library, gpu = _cuda_library(), torch.cuda.get_device_name(device)
    if not library.runs_on(architectures.of_gpu(device)):
        raise BuildError(f"there are no kernels for {gpu}, because {library.gap}")
    trial.require_pass(torch.ops.widegauss_cuda, device, library.path, gpu)
    found = {"library": str(library.path), "card": gpu, "architectures": " ".join(library.codes)}
    return Backend(torch.ops.widegauss_cuda, facts=found)


_LOADERS: dict[str, Callable[[torch.device], Backend]] = {"cpu": _load_cpu, "cuda": _load_cuda}
_backends: dict[torch.device, Backend] = {}
_locks: dict[str, Any] = {}


def _renew_locks() -> None:
    """One for each kind of device, since a GPU's trial may need the CPU's kernels."""
    _locks.update({kind: threading.RLock() for kind in _LOADERS})


_renew_locks()
if hasattr(os, "register_at_fork"):  # the thread that held one does not exist in the child
    os.register_at_fork(after_in_child=_renew_locks)


def mode() -> str:
    chosen = os.environ.get("WIDEGAUSS_BACKEND") or "auto"
    if chosen not in MODES:
        raise ValueError(f"WIDEGAUSS_BACKEND is {chosen!r}, but must be one of {', '.join(MODES)}")
    return chosen


def _backend(device: torch.device) -> Backend:
    if device in _backends:
        return _backends[device]
    if device.type not in _LOADERS:
        problem = f"there are no kernels for {device.type} devices"
        return _backends.setdefault(device, Backend(problem=problem))
    if device.type == "cuda" and trial.on_trial.ops is not None:
        return Backend(trial.on_trial.ops)
    with _locks[device.type]:
        if device not in _backends:
            try:
                _backends[device] = _LOADERS[device.type](device)
            except (BuildError, OSError) as error:
                _backends[device] = Backend(problem=str(error))
    return _backends[device]


def kernels(device: torch.device) -> Any:
    """The compiled ops for `device`, built if need be; None if the reference is to run."""
    chosen = mode()
    if chosen == "reference":
        return None
    backend = _backend(device)
    if backend.ops is None:
        if chosen == "native":
            raise BuildError(f"WIDEGAUSS_BACKEND is native, but {backend.problem}")
        if not backend.warned:
            backend.warned = True
            warnings.warn(
                f"widegauss runs its slower plain-torch reference on {device}: {backend.problem}",
                FallbackWarning,
                stacklevel=2,
            )
    return backend.ops


def backend_info(device: torch.device | str = "cpu") -> dict[str, str]:
    """What runs on a device, and why. It builds the kernels if need be.

    Args:
        device: such as "cpu" or "cuda:1".

    Returns:
        Text by name: "backend" is "native" or "reference", and "reason" says why. The rest are
        versions, the cache's folder, and facts of the compiled library.
    """
    device = torch.empty(0, device=device).device
    info = {
        "widegauss": __version__,
        "torch": str(torch.__version__),
        "device": str(device),
        "threads": str(torch.get_num_threads()),
        "cache": str(cache.cache_folder()),
    }
    if mode() == "reference":
        return {"backend": "reference", "reason": "WIDEGAUSS_BACKEND is reference", **info}
    backend = _backend(device)
    if backend.ops is None:
        return {"backend": "reference", "reason": backend.problem, **info}
    return {"backend": "native", "reason": "the compiled kernels loaded", **info, **backend.facts}
