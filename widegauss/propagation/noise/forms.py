"""The forms that a tensor's noise can have.

Each is independent normals in some coordinates. It says what variance that gives the tensor and a
layer's result, what a draw adds to the tensor, and what terms it gives Q.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Protocol, Self

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss.ops.arguments import ArgumentChecker, broadcasts
from widegauss.propagation.noise.terms import AnyTerm, Kind, LayerTerm, Loadings, Term

COMMON = "z"  # among the names of a draw's tensors, that of the normals common to every Factor
_COLUMNS_AT_ONCE = 16  # of a Factor, each of which takes a copy of a layer's result


class Jacobian(Protocol):
    """The outputs' derivatives by one parameter. See `jacobians.ParameterJacobian`."""

    @property
    def is_product(self) -> bool: ...
    def products(self) -> Iterator[tuple[slice, Tensor, Tensor]]: ...
    def whole(self) -> Iterator[tuple[slice, Tensor]]: ...
    def terms(self, variance: Tensor, directions: Tensor) -> Iterator[Term | LayerTerm]: ...


class Layer(Protocol):
    """A dense layer or a convolution at its input's mean. See `uses.LayerUse`."""

    input: Tensor

    @property
    def is_product(self) -> bool: ...
    @property
    def feature_dims(self) -> int: ...
    def apply(self, input: Tensor, weight: Tensor) -> Tensor: ...
    def of_independent(self, variance: Tensor) -> Tensor: ...
    def response(self, deltas: Tensor) -> Tensor: ...


def _checked_std(label: str, std: Tensor | float, owner: str, mean: Tensor) -> Tensor:
    if not isinstance(std, Tensor):
        return mean.new_full((), checks.positive(label, std, or_zero=True))
    return _checked_tensor(label, std, owner, mean)


def _checked_tensor(label: str, value: Tensor, owner: str, mean: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{label} is a {type(value).__name__}, but must be a tensor")
    value = ArgumentChecker(owner, mean).tensor(label, value)
    return value.clone() if value.is_inference() else value  # or autograd could not keep it


class Noise:
    """Independent noise in each element, unless a subclass says otherwise. `mean` is the tensor
    that has the noise."""

    std: Tensor | float  # a tensor, once checked
    is_independent = False

    def checked(self, label: str, owner: str, mean: Tensor) -> Self:
        """With tensors that suit `mean`. Errors call the noise `label`, and the tensor `owner`."""
        return self

    @property
    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def with_tensors(self, tensors: Iterator[Tensor]) -> Self:
        return replace(self, **{name: next(tensors) for name in self.tensors})  # type: ignore[type-var]

    @property
    def common_size(self) -> int:
        """How many common normals it takes."""
        return 0

    def coordinates(self, mean: Tensor) -> tuple[int, ...]:
        """The shape of its own normals."""
        return mean.shape

    def own_variance(self, mean: Tensor) -> Tensor:
        """That of each coordinate."""
        return self.tensors["std"].square().expand(self.coordinates(mean))

    def marginal_variance(self, mean: Tensor) -> Tensor:
        """That of each element of the tensor."""
        return self.own_variance(mean)

    def size(self, mean: Tensor) -> Tensor:
        """The root mean square length of a draw."""
        return self.marginal_variance(mean).sum().sqrt()

    def layer_variance(self, layer: Layer, mean: Tensor) -> Tensor | None:
        """What it adds to each element of a layer's result, or None if the marginal variances are
        all that there is to go by."""
        return None

    def is_exact_in(self, layer: Layer | None) -> bool:
        """Whether the variances that it gives a layer, or else single elements, are exact, and add
        to those from other parameters."""
        return False

    def delta(self, own: Tensor, common: Tensor, mean: Tensor) -> Tensor:
        """What a draw adds to the tensor, from `std` times its own normals, and the common ones."""
        return own

    def terms(self, jacobian: Jacobian, mean: Tensor, directions: Tensor) -> Iterator[AnyTerm]:
        """Its terms of Q. `directions` [draws, *coordinates] are as in `Term`."""
        return jacobian.terms(self.own_variance(mean), directions)


@dataclass(frozen=True, eq=False)
class Independent(Noise):
    std: Tensor | float
    is_independent = True

    def checked(self, label: str, owner: str, mean: Tensor) -> Self:
        std = _checked_std(label, self.std, owner, mean)
        return replace(
            self, std=ArgumentChecker(owner, mean).broadcastable(label, std, owner, mean.shape)
        )

    def size(self, mean: Tensor) -> Tensor:
        std = self.tensors["std"]
        return std.norm() * math.sqrt(mean.numel() / max(std.numel(), 1))

    def is_exact_in(self, layer: Layer | None) -> bool:
        return True


def _as_matrix(mean: Tensor) -> tuple[int, int]:
    return math.prod(mean.shape[:1]), math.prod(mean.shape[1:])


def _between(left: Tensor | None, middle: Tensor, right: Tensor | None) -> Tensor:
    """left @ middle @ right, where None is an identity."""
    middle = middle if right is None else middle @ right
    if left is None:
        return middle
    has_rows_in_order = middle.shape[-1] > 1 and middle.stride(-1) == 1
    return left @ middle if has_rows_in_order else (middle.mT @ left.T).mT


@dataclass(frozen=True, eq=False)
class Kronecker(Noise):
    """The noise `left @ (std * E) @ right.T` on a weight, where E is standard normal.

    It is independent noise in a rotated basis, which covers KFAC, EKFAC and the matrix normal.
    The weight counts as a matrix [out, in × kernel], and a bias as one of [out, 1].

    Attributes:
        left: [out, m], or None for an identity.
        right: [in × kernel, n], or None for an identity.
        std: a number, or a tensor that broadcasts to [m, n] or has the parameter's shape.
    """

    left: Tensor | None
    right: Tensor | None
    std: Tensor | float

    def checked(self, label: str, owner: str, mean: Tensor) -> Self:
        sides = {}
        for side, size in zip(("left", "right"), _as_matrix(mean), strict=True):
            if (matrix := getattr(self, side)) is not None:
                sides[side] = _checked_tensor(f"{label}.{side}", matrix, owner, mean)
                if matrix.dim() != 2 or len(matrix) != size:
                    raise ValueError(
                        f"{label}.{side} has shape {tuple(matrix.shape)}, but must be a matrix of "
                        f"{size} rows, since {owner} counts as a matrix {_as_matrix(mean)}"
                    )
        std, shape = _checked_std(f"{label}.std", self.std, owner, mean), self.coordinates(mean)
        if std.shape == mean.shape and shape == _as_matrix(mean):
            std = std.reshape(shape)
        if not broadcasts(std.shape, shape):
            raise ValueError(
                f"{label}.std has shape {tuple(std.shape)}, which does not broadcast to {shape}, "
                "the columns of left by those of right"
            )
        return replace(self, std=std, **sides)

    def coordinates(self, mean: Tensor) -> tuple[int, ...]:
        sides = zip((self.left, self.right), _as_matrix(mean), strict=True)
        return tuple(size if matrix is None else matrix.shape[1] for matrix, size in sides)

    def _unit_variances(self, mean: Tensor) -> Tensor:
        """[out, n]"""
        variance = self.own_variance(mean)
        return variance if self.left is None else self.left.square() @ variance

    def marginal_variance(self, mean: Tensor) -> Tensor:
        right = None if self.right is None else self.right.square().T
        return _between(None, self._unit_variances(mean), right).reshape(mean.shape)

    def layer_variance(self, layer: Layer, mean: Tensor) -> Tensor | None:
        if self.right is None or not layer.is_product:
            return None
        rotated = layer.apply(layer.input, self.right.T.reshape(-1, *mean.shape[1:]))
        squares = rotated.square().movedim(-layer.feature_dims, -1)
        return (squares @ self._unit_variances(mean).T).movedim(-1, -layer.feature_dims)

    def is_exact_in(self, layer: Layer | None) -> bool:
        return layer is None or layer.is_product

    def delta(self, own: Tensor, common: Tensor, mean: Tensor) -> Tensor:
        return _between(self.left, own, None if self.right is None else self.right.T).reshape(
            mean.shape
        )

    def terms(self, jacobian: Jacobian, mean: Tensor, directions: Tensor) -> Iterator[AnyTerm]:
        variance, left = self.own_variance(mean), None if self.left is None else self.left.T
        if jacobian.is_product:
            for rows, G, inputs in jacobian.products():
                G, inputs = _between(left, G, None), _between(None, inputs, self.right)
                yield LayerTerm(rows, G, inputs, variance, directions)
            return
        for rows, J in jacobian.whole():
            J = _between(left, J.unflatten(2, _as_matrix(mean)), self.right).flatten(2)
            yield Term(Kind.SHARED, rows, J, variance.reshape(1, -1), directions.flatten(1)[None])


@dataclass(frozen=True, eq=False)
class Factor(Noise):
    """The noise `sum(z[k] * columns[k]) + std * E` on a parameter, with z and E standard normal.

    Every `Factor` of one call has the same z, so they can correlate any weights. That covers a
    full Laplace posterior and SWAG.

    Attributes:
        columns: [k, *the parameter's shape].
        std: a number, or a tensor that broadcasts to the parameter.
    """

    columns: Tensor
    std: Tensor | float = 0.0

    def checked(self, label: str, owner: str, mean: Tensor) -> Self:
        columns = _checked_tensor(f"{label}.columns", self.columns, owner, mean)
        if columns.dim() == 0 or columns.shape[1:] != mean.shape or len(columns) == 0:
            raise ValueError(
                f"{label}.columns has shape {tuple(columns.shape)}, but must have shape "
                f"(k, {', '.join(map(str, mean.shape))}) for {owner}, with k at least 1"
            )
        std = Independent(self.std).checked(f"{label}.std", owner, mean).std
        has_own = isinstance(self.std, Tensor) or self.std > 0
        return replace(self, columns=columns, std=std if has_own else 0.0)

    @property
    def common_size(self) -> int:
        return len(self.columns)

    def coordinates(self, mean: Tensor) -> tuple[int, ...]:
        return mean.shape if isinstance(self.std, Tensor) else (0,)

    def marginal_variance(self, mean: Tensor) -> Tensor:
        return self.columns.square().sum(0) + self.std**2

    def layer_variance(self, layer: Layer, mean: Tensor) -> Tensor | None:
        squares = [layer.response(c).square().sum(0) for c in self.columns.split(_COLUMNS_AT_ONCE)]
        if isinstance(self.std, Tensor):
            squares.append(layer.of_independent(self.own_variance(mean)))
        return sum(squares[1:], squares[0])

    def delta(self, own: Tensor, common: Tensor, mean: Tensor) -> Tensor:
        delta = torch.tensordot(common.to(mean), self.columns, 1)
        return delta + own if isinstance(self.std, Tensor) else delta

    def terms(self, jacobian: Jacobian, mean: Tensor, directions: Tensor) -> Iterator[AnyTerm]:
        for each in jacobian.terms(mean.new_zeros(()).expand_as(mean), self.columns):
            for term in each.terms():
                yield Loadings(term.rows, term.responses())
        if isinstance(self.std, Tensor):
            yield from super().terms(jacobian, mean, directions)


@dataclass(frozen=True, eq=False)
class SparseFactor(Noise):
    """A `Factor` whose `columns` [k, n] are for n `places` of the flattened parameter."""

    columns: Tensor
    places: Tensor
    std: float = 0.0

    @property
    def common_size(self) -> int:
        return len(self.columns)

    def coordinates(self, mean: Tensor) -> tuple[int, ...]:
        return (0,)

    def _placed(self, values: Tensor, mean: Tensor) -> Tensor:
        return values.new_zeros(mean.numel()).index_add(0, self.places, values).view(mean.shape)

    def marginal_variance(self, mean: Tensor) -> Tensor:
        return self._placed(self.columns.square().sum(0), mean)

    def delta(self, own: Tensor, common: Tensor, mean: Tensor) -> Tensor:
        return self._placed(common.to(mean) @ self.columns, mean)

    def terms(self, jacobian: Jacobian, mean: Tensor, directions: Tensor) -> Iterator[AnyTerm]:
        for rows, J in jacobian.whole():
            yield Loadings(rows, J[..., self.places] @ self.columns.T)
