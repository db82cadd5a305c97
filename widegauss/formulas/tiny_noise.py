"""Keeps the gradient of log P(correct) finite where the logits have almost no noise.

On a wrong row the gradient by Q grows as 1 / Q², and soon has no floating-point value. The
probability is the same for (M / s, Q / s²), so it is found at a scale where nothing overflows. On
the way back, a row's gradient that would not fit is shortened, and keeps its direction.
"""

from typing import Any

import torch
from torch import Tensor

from widegauss._utils.transforms import in_forward_mode

_HEADROOM = 256  # for the sums of the layers below
_WIDEST_RATIO = 2.0**-100  # of the scale's square to a row's largest variance


def _squared(gain: Tensor, Q: Tensor) -> Tensor:
    return gain.square() if Q.dim() == 2 else gain.square()[:, :, None]


class _Enlarged(torch.autograd.Function):
    """The moments of the logits times a `gain` for each row, [rows, 1]."""

    generate_vmap_rule = True

    @staticmethod
    def forward(M: Tensor, Q: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        return M * gain, Q * _squared(gain, Q)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_M: Tensor, grad_Q: Tensor) -> tuple[Tensor, Tensor, None]:
        _, Q, gain = ctx.saved_tensors
        with torch.no_grad():
            largest = grad_Q.abs().amax(tuple(range(1, Q.dim())), keepdim=True)
        most = torch.finfo(Q.dtype).max / _HEADROOM / largest
        return grad_M * gain, grad_Q * _squared(gain, Q).minimum(most), None


def with_ordinary_noise(M: Tensor, Q: Tensor) -> tuple[Tensor, Tensor]:
    """M and Q, [rows, ...], times the power of 2 that brings a row's least deviation up to 1."""
    variances = (Q if Q.dim() == 2 else Q.diagonal(0, 1, 2)).detach()
    least = torch.where(variances > 0, variances, 1.0).amin(1, keepdim=True)
    least = least.maximum(_WIDEST_RATIO * variances.amax(1, keepdim=True))
    gain = (-0.5 * least.clamp(torch.finfo(Q.dtype).tiny, 1).log2()).floor().exp2()
    # torch.compile takes no Function that has a forward mode.
    enlarge = _Enlarged.forward if in_forward_mode() else _Enlarged.apply
    return enlarge(M, Q, gain)
