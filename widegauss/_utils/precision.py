"""Full float32 precision, whatever the caller has switched on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


def _set_for_now(undo: ExitStack, owner: Any, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def full_precision() -> Iterator[None]:
    """No TF32 or bfloat16 products. Afterwards each switch is as it was, inherited or not.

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
        yield
