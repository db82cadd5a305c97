"""Full floating-point precision, whatever the caller has switched on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from widegauss.nn.gaussian import fixed_tensors, gaussians
from widegauss.nn.network import Network
from widegauss.reference import arguments


@contextmanager
def exact_evaluation(net: Network) -> Iterator[None]:
    """No gradients, autocast, TF32 or bfloat16 products; no dropout or batch statistics."""
    for tensor in (*(t.mean for t in gaussians(net)), *fixed_tensors(net).values()):
        if tensor.dtype in arguments.HALVES:
            raise TypeError(
                f"net has dtype {tensor.dtype}, but a certificate needs float32 or float64"
            )
    backends: Any = torch.backends
    switches = [
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
        backends.mkldnn.rnn,
    ]
    reduced = [
        (switch, switch.fp32_precision)
        for switch in switches
        if switch.fp32_precision not in ("ieee", "none")
    ]
    net.train(net.training)
    try:
        for switch, _ in reduced:
            switch.fp32_precision = "ieee"
        with torch.no_grad(), arguments.no_autocast(net.head.output.weight.mean):
            yield
    finally:
        for switch, setting in reduced:
            switch.fp32_precision = setting
