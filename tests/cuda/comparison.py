"""Calls a library's ops as it registers them, and compares them with the float64 reference.

This goes below the Python layer, and so reaches strides and empty shapes that it never passes on.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from widegauss import reference
from widegauss.activations import Activation
from widegauss.formulas import activation, deep, sampling
from widegauss.formulas.lattice import lattice_steps
from widegauss.ops.selftest import Inputs, relative_error


@dataclass
class Comparison:
    """Each method runs one op, forward and backward, on CPU tensors moved by `place`.

    It returns the `relative_error`. Bit i of `needs` asks for the gradient of tensor i.
    """

    ops: Any
    place: Callable[[Tensor], Tensor]

    def _call(self, name: str, *args: Any) -> list[Tensor]:
        placed = [self.place(arg) if isinstance(arg, Tensor) else arg for arg in args]
        found = getattr(self.ops, name)(*placed)
        return [found] if isinstance(found, Tensor) else list(found)

    def _both_ways(
        self,
        name: str,
        tensors: Sequence[Tensor],
        options: Sequence[Any],
        plain: Callable[..., Any],
        needs: int,
    ) -> float:
        leaves = [t.detach().double().requires_grad_() for t in tensors]
        exact = plain(*leaves)
        exact = [exact] if isinstance(exact, Tensor) else list(exact)
        draw = Inputs(tensors[-1].dtype, seed=1)
        incoming = [draw.normal(*result.shape) for result in exact]
        chosen = [leaf for i, leaf in enumerate(leaves) if needs >> i & 1]
        gradients = torch.autograd.grad(exact, chosen, [by.double() for by in incoming])
        found = self._call(name, *tensors, *options)
        found += self._call(f"{name}_backward", *incoming, *tensors, *options, needs)
        return relative_error(found, [*exact, *gradients])

    def activation_moments(
        self, hidden: Sequence[Tensor], phi: Activation, central: bool = False, needs: int = 3
    ) -> float:
        return self._both_ways(
            "activation_moments",
            hidden,
            (*phi.kernel_arguments, central),
            lambda *t: reference.activation_moments(*t, activation=phi, central=central),
            needs,
        )

    def layer_moments(self, hidden: Sequence[Tensor], phi: Activation, needs: int = 3) -> float:
        return self._both_ways(
            "layer_moments",
            hidden,
            phi.kernel_arguments,
            lambda *t: activation.layer_moments(*t, phi),
            needs,
        )

    def output_moments(
        self, layer: Sequence[Tensor], phi: Activation, diagonal: bool = False, needs: int = 15
    ) -> float:
        covariance = "diagonal" if diagonal else "full"
        return self._both_ways(
            "output_moments",
            layer,
            (*phi.kernel_arguments, diagonal),
            lambda *t: reference.output_moments(*t, activation=phi, covariance=covariance),
            needs,
        )

    def weighted_gram(
        self, variance: Tensor, slope: Tensor | None, G: Tensor, diagonal: bool
    ) -> float:
        given = [t for t in (variance, slope, G) if t is not None]
        leaves = [t.detach().double().requires_grad_() for t in given]
        exact = [deep.weighted_gram(leaves[0], leaves[-1], diagonal)]
        if slope is not None:
            exact.append((leaves[-1] * leaves[1][:, None]).flatten(0, 1))
        draw = Inputs(G.dtype, seed=1)
        incoming = [draw.normal(*result.shape) for result in exact]
        gradients = torch.autograd.grad(exact, leaves, [by.double() for by in incoming])

        def unwritten(tensors: Sequence[Tensor]) -> list[Tensor]:
            return [self.place(torch.full(t.shape, torch.nan, dtype=G.dtype)) for t in tensors]

        layer = [t if t is None else self.place(t) for t in (variance, slope, G)]
        results, found = unwritten(exact), unwritten(given)
        grad_gram, *gated = map(self.place, incoming)
        none = [None] * (slope is None)
        self.ops.weighted_gram(*layer, diagonal, *results, *none)
        rooms = (*gated, *none, found[0], *none, *found[1:])
        self.ops.weighted_gram_backward(grad_gram, *layer, diagonal, *rooms)
        return relative_error([*results, *gated, *found], [*exact, *exact[1:], *gradients])

    def error_probability(
        self, problem: Sequence[Tensor], points: int, log_correct: bool = False
    ) -> float:
        M, Q, target = problem
        seed = torch.tensor(-(2**40) - 3)
        steps = torch.tensor(lattice_steps(points, M.shape[1] - 2), dtype=torch.int64)
        plain = reference.log_correct_probability if log_correct else reference.error_probability
        leaves = [t.detach().double().requires_grad_() for t in (M, Q)]
        exact = plain(leaves[0], leaves[1], target, points=points, seed=seed)
        args = (M, Q, target, seed, steps, points, log_correct)
        found = [t for on in (False, True) for t in self._call("error_probability", *args, on)]
        return relative_error(found, [exact, exact, *torch.autograd.grad(exact.sum(), leaves)])

    def gaussian_kl(self, operands: Sequence[Tensor], needs: int = 15) -> float:
        return self._both_ways("gaussian_kl", operands, (), reference.gaussian_kl, needs)

    def standard_normal(self, rows: int, count: int, units: int, dtype: torch.dtype) -> float:
        draws = (torch.tensor(2**40 + 5), [1, 2**32 - rows, 7, 8], rows, count, units)
        return relative_error(
            self._call("standard_normal", *draws, dtype),
            [sampling.standard_normal(*draws, torch.float64)],
        )

    def conditional_moments(self, layer: Sequence[Tensor], phi: Activation, count: int) -> float:
        draws = (torch.tensor(2**40 + 5), [2, 11, 3, 4], count)
        mean, var, weight_mean, weight_std = (t.double() for t in layer)
        return relative_error(
            self._call("conditional_moments", *layer, *draws, *phi.kernel_arguments),
            sampling.conditional_moments(mean, var, weight_mean, weight_std, *draws, phi),
        )
