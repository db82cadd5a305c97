"""Which floating-point type a computation runs in, whatever the caller has switched on."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from widegauss._utils.settings import ProcessSetting

HALVES = (torch.float16, torch.bfloat16)


def under_autocast(like: Tensor) -> bool:
    if like.is_cpu:
        return torch.is_autocast_enabled("cpu")
    return like.is_cuda and torch.is_autocast_enabled("cuda")


def no_autocast(like: Tensor) -> AbstractContextManager[Any]:
    return (
        torch.autocast(like.device.type, enabled=False) if under_autocast(like) else nullcontext()
    )


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` is done in."""
    return torch.float32 if dtype in HALVES else dtype


def float64_device(device: torch.device) -> torch.device:
    """Apple's GPUs have no float64, so that part of a computation goes to the CPU."""
    return torch.device("cpu") if device.type == "mps" else device


def to_float64(tensor: Tensor) -> Tensor:
    """In float64, on `float64_device`."""
    return tensor.to(float64_device(tensor.device)).double()


@functools.cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether it has instructions for bfloat16 products. Emulating them is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    uses_avx512 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return uses_avx512 and torch.cpu._is_avx512_bf16_supported()


def _set_for_now(undo: ExitStack, owner: Any, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _switch_off_shortcuts() -> ExitStack:
    """Closing the result puts each switch back as it was, inherited or not.

    cuDNN is switched off: its own TF32 default cannot be put back once it has been written to.
    """
    backends: Any = torch.backends
    products = (backends.cuda.matmul, backends.mkldnn.matmul)
    with ExitStack() as undo:
        # A switch reads as its parent unless it has a setting of its own, so parents go first.
        for parent in (backends, backends.cudnn, backends.mkldnn):
            if parent.fp32_precision != "none":
                _set_for_now(undo, parent, "fp32_precision", "none")
        older_setting = "highest"
        with suppress(RuntimeError):  # it cannot be read if the caller used the newer switches
            older_setting = torch.get_float32_matmul_precision()
        for switch in (*products, backends.mkldnn.conv, backends.mkldnn.rnn):
            _set_for_now(undo, switch, "fp32_precision", "ieee")
        if older_setting != "highest":
            undo.callback(torch.set_float32_matmul_precision, older_setting)
            torch.set_float32_matmul_precision("highest")
        _set_for_now(undo, backends.cudnn, "enabled", False)
        return undo.pop_all()


_NO_SHORTCUTS = ProcessSetting(_switch_off_shortcuts)


@contextmanager
def full_precision() -> Iterator[None]:
    """No autocast, and no TF32 or bfloat16 products."""
    with _NO_SHORTCUTS, ExitStack() as uncast:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            uncast.enter_context(torch.autocast(kind, enabled=False))
        yield
