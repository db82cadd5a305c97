"""The covariance of all the examples' outputs, which share one draw of the weights.

The linear part is exact. The forward pass knows nothing between examples, so the remainder is
joined up afterwards, with the square of the linear part's correlation, as for a quadratic function.
That is a guess, which draws replace wherever it matters.
"""

import torch
from torch import Tensor

from widegauss._utils.precision import to_float64
from widegauss.propagation.covariance.gram import Gram, one_hot
from widegauss.propagation.noise.terms import Kind, LayerTerm, Term, tile
from widegauss.propagation.trace.layout import ExamplesMixed
from widegauss.propagation.trace.trace import Trace

_LEAST_COLUMNS = 512  # of a Jacobian at once, or adding to Q takes longer than the product
_JITTER = 8  # in eps of a block's trace, so that it has a Cholesky factor despite rounding
_LEAST_LINEAR = 1e-6  # of the remainder, so that equal inputs agree even with no linear part


def _block_diagonal(blocks: Tensor) -> Tensor:
    """[rows, q, rows, q], from [rows, q, q]."""
    return torch.diag_embed(blocks.movedim(0, 2), 0, 0, 2)


class _JointGram(Gram):
    """Its linear part is [rows, q, rows, q]."""

    together = True

    def clear(self) -> None:
        super().clear()
        self.shared = self.start.new_zeros(self.rows * self.outputs, self.rows * self.outputs)

    def add(self, term: Term) -> None:
        if term.kind is not Kind.SHARED:
            super().add(term)
            return
        J = term.J.flatten(0, 1).to(self.shared)
        self.shared.addmm_(J * term.variance.to(J), J.T)
        self.add_responses(term)

    def add_layer(self, layer: LayerTerm) -> None:
        (rows, q, units, positions), size = layer.G.shape, tile(layer.G)
        if positions > 1 or (q == 1 and not layer.units_are_alike):
            for term in layer.blocks(max(size, rows * q * _LEAST_COLUMNS)):
                self.add(term)
            return
        # At one position, each unit has a noise of its own, with a covariance between examples.
        G, inputs = layer.G[..., 0], layer.inputs[:, 0]
        if layer.units_are_alike:
            between = (inputs * layer.variance[0]) @ inputs.T
            cross = torch.einsum("biu,cju->bicj", G, G) * between[:, None, :, None]
        else:
            step, parts = max(1, size // (rows * max(q * units, inputs.shape[1]))), []
            for own_G, own_inputs in zip(G.split(step), inputs.split(step), strict=True):
                between = (own_inputs[:, None] * inputs) @ layer.variance.T
                parts.append(own_G @ (between[:, :, None] * G).flatten(1, 2).mT)
            cross = torch.cat(parts)
        self.shared += cross.reshape(self.shared.shape).to(self.shared)
        for term in layer.terms():
            self.add_responses(term)

    def results(self) -> list[Tensor]:
        shared = ((self.shared + self.shared.T) / 2).view(*[self.rows, self.outputs] * 2)
        return [shared + _block_diagonal(self.linear), self.remainder, self.responses]


def _joined(remainder: Tensor, linear: Tensor, has_input_noise: bool, has_dropout: bool) -> Tensor:
    """[rows, q, rows, q], positive semi-definite, with the blocks `remainder` on its diagonal."""
    limits, blocks = torch.finfo(remainder.dtype), to_float64(remainder)
    size = blocks.diagonal(0, 1, 2).sum(1)
    is_zero = size <= limits.tiny
    size = size.masked_fill(is_zero, 1.0)
    identity = torch.eye(blocks.shape[1], dtype=blocks.dtype, device=blocks.device)
    root, _ = torch.linalg.cholesky_ex(
        blocks + _JITTER * limits.eps * size[:, None, None] * identity
    )
    root = root.masked_fill(is_zero[:, None, None], 0.0)
    between = to_float64(linear.diagonal(0, 1, 3).sum(2))
    if not has_input_noise and not has_dropout:
        between = between + _LEAST_LINEAR * size.sqrt().outer(size.sqrt())
    scale = (between.diagonal() + (size if has_dropout else limits.tiny)).rsqrt()
    is_own = torch.eye(len(size), dtype=torch.bool, device=size.device)
    correlation = (between * scale.outer(scale)).square().masked_fill(is_own, 1.0)
    root = root.to(remainder)
    return torch.einsum("bik,cjk->bicj", root, root) * correlation.to(root)[:, None, :, None]


def entries(trace: Trace) -> list[Tensor]:
    """As `gram.entries`, for the batch as one example."""
    graph, (rows, q), M = trace.graph, trace.mean.shape, trace.mean.reshape(1, -1)
    outputs = torch.arange(rows * q, device=M.device)
    try:
        trace.reserve(q)
        linear, remainder, responses = _JointGram(trace, one_hot(outputs[:q], trace.mean)).compute()
    except ExamplesMixed:
        as_one = trace.of(M, trace.rows)
        as_one.reserve(rows * q)
        linear, remainder, responses = Gram(as_one, one_hot(outputs, M)).compute()
        linear = linear.view(rows, q, rows, q)
        remainder = remainder.view(rows, q, rows, q).diagonal(0, 0, 2).movedim(2, 0)
    if graph.is_linear:  # then only dropout has a remainder, and each example has its own masks
        remainder = _block_diagonal(remainder)
    else:
        has_input_noise = any(source.input_name is not None for source in graph.sources)
        has_dropout = any(parameter.is_mask for parameter in trace.parameters)
        remainder = _joined(remainder, linear, has_input_noise, has_dropout)
    square = (1, rows * q, rows * q)
    return [M, linear.reshape(square), remainder.reshape(square), responses.flatten(0, 1)[None]]
