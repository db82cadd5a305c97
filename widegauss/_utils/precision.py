"""Which floating-point type a computation runs in, whatever the caller has switched on."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
# Whether the ops' large matrix products round their factors. Only a step of `fit` sets it.
BFLOAT16_PRODUCTS = ContextVar("bfloat16_products", default=False)


def no_autocast(like: Tensor) -> AbstractContextManager[Any]:
    kind = "cpu" if like.is_cpu else like.device.type
    on = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if on else nullcontext()


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` is done in."""
    return torch.float32 if dtype in HALVES else dtype


def float64_device(device: torch.device) -> torch.device:
    """Apple's GPUs have no float64, so that part of a computation goes to the CPU."""
    return torch.device("cpu") if device.type == "mps" else device


def to_float64(tensor: Tensor) -> Tensor:
    """In float64, on `float64_device`."""
    return tensor.to(float64_device(tensor.device)).double()


def has_bfloat16(device: torch.device) -> bool:
    """Whether it has instructions for bfloat16 products. Emulating them is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def bfloat16_products(enabled: bool) -> Iterator[None]:
    """For this thread, on which a backward pass then stays too."""
    token = BFLOAT16_PRODUCTS.set(enabled)
    try:
        with torch.autograd.set_multithreading_enabled(False) if enabled else nullcontext():
            yield
    finally:
        BFLOAT16_PRODUCTS.reset(token)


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


class _Switches:
    """They belong to the process: the first thread in sets them, and the last out resets them."""

    lock = threading.Lock()
    users = 0
    undo = ExitStack()


@contextmanager
def full_precision() -> Iterator[None]:
    """No autocast, and no TF32 or bfloat16 products."""
    with _Switches.lock:
        if _Switches.users == 0:
            _Switches.undo = _switch_off_shortcuts()
        _Switches.users += 1
    try:
        with bfloat16_products(False), ExitStack() as uncast:
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                uncast.enter_context(torch.autocast(kind, enabled=False))
            yield
    finally:
        with _Switches.lock:
            _Switches.users -= 1
            if _Switches.users == 0:
                _Switches.undo.close()
