"""Checks that a converted module, with its noise off, is the function that it was."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from widegauss._utils.precision import full_precision
from widegauss.nn.body import run_body
from widegauss.nn.heads import Head
from widegauss.nn.noise import NoNoise, drawing_from

Convert = Callable[[nn.Module], tuple[nn.Module, Head | None]]
ENOUGH_ROWS = 16
_TOLERANCE = 1e-3  # of the largest output


def _without_noise(body: nn.Module, head: Head | None, x: Tensor) -> Tensor:
    x = run_body(body, x, NoNoise())
    if head is None:
        return x
    with drawing_from(NoNoise()):
        for layer in head.layers[:-1]:
            x = head.activation(layer(x))
        logits: Tensor = head.output(x)
    return logits


def _forms(logits: Tensor, expected: Tensor) -> list[Tensor]:
    """What a module may return for these logits."""
    if logits.shape[-1] == 2 and 2 * expected.numel() == logits.numel():
        one = logits.diff().reshape(expected.shape)
        return [one, one.sigmoid()]
    if logits.numel() != expected.numel():
        return []
    forms = (logits, logits.log_softmax(-1), logits.softmax(-1), logits.sigmoid())
    return [form.reshape(expected.shape) for form in forms]


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f"the converted network is not the same function as the module: with its noise off, "
        f"{cause}. Name the last layer as head=, freeze the layers that forward treats specially, "
        "or put a head=GaussianHead(...) on top"
    )


@dataclass
class SameFunction:
    """Converts its own copy of the module afresh, so the network's later state does not matter."""

    module: nn.Module
    convert: Convert
    rows: int = 0
    regression: bool = False  # a closing sigmoid or softmax may then not be dropped

    def expected(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The first rows of `x`, as the module takes them, and its outputs."""
        x = x[:ENOUGH_ROWS].detach() if x.dim() > 1 else x.detach()
        for parameter in self.module.parameters():
            x = x.to(parameter) if x.is_floating_point() else x.to(parameter.device)
            break
        with torch.no_grad(), full_precision():
            return x, run_body(self.module, x)

    def __call__(self, x: Tensor) -> bool:
        """Raises if they differ on `x`. True once enough rows have agreed."""
        if x.numel() == 0 or x.is_meta or torch.func.debug_unwrap(x) is not x:
            return False
        x, expected = self.expected(x)
        if not expected.isfinite().all():
            return False
        with torch.no_grad(), full_precision():
            converted = self.convert(self.module)
            try:
                logits = _without_noise(*converted, x)
            except (AttributeError, IndexError, RuntimeError, TypeError) as error:
                raise _refusal(f"it fails ({error})") from error
        forms = _forms(logits, expected)[: 1 if self.regression else None]
        gaps = [float((form - expected).abs().max()) for form in forms]
        if not gaps:
            shapes = f"{tuple(logits.shape)}, and the module's {tuple(expected.shape)}"
            raise _refusal(f"its output has shape {shapes}")
        rounding = 8 * torch.finfo(logits.dtype).eps
        tolerance = (_TOLERANCE + rounding) * expected.abs().max() + rounding
        if not any(gap <= tolerance for gap in gaps):
            raise _refusal(f"its outputs differ by {min(gaps):.3g}")
        self.rows += len(x)
        return self.rows >= ENOUGH_ROWS
