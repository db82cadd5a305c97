"""A table's numbers and codes as the inputs of a network."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from widegauss.data.rounded import SortedColumn
from widegauss.nn.scalers import Scaler

_KINDS = ("level", "ramp", "category", "empty")
_LEVEL_LIMIT = 3.0  # in standard deviations
_RAMPS, _RAMPS_IN_ALL = 8, 2000
_CATEGORY_GAIN = 1.5
_CENTER_STEP = 2**-6  # an exact mean would give away the one cell that differs from the others


class _Feature(NamedTuple):
    column: int
    shift: float = 0.0
    scale: float = 1.0


class TableEncoder(Scaler):
    """Maps [rows, columns] of numbers, codes for text and NaN for empty cells to features.

    A number gives its standardised level, bent so that it stays within 3, and a ramp from 0 to 1
    between each two neighbouring knots, which are rounded quantiles. A text gives 0 or 1 for each
    category. A column that had empty cells gives a flag for those. All are centred, and an empty
    cell takes the centre.

    `schema` holds the names of the columns, their categories, the target and the classes.
    """

    kind = "table"
    takes_empty = True
    column: Tensor
    shift: Tensor
    scale: Tensor
    center: Tensor

    def __init__(self, schema: Mapping[str, Any], counts: Mapping[str, int]) -> None:
        super().__init__()
        self.schema, self.counts = dict(schema), {kind: counts[kind] for kind in _KINDS}
        self.in_features, self.out_features = len(schema["columns"]), sum(counts.values())
        self.register_buffer("column", torch.zeros(self.out_features, dtype=torch.int64))
        for name in ("shift", "scale", "center"):
            self.register_buffer(name, torch.zeros(self.out_features, dtype=torch.float64))

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(self.schema["classes"])

    @property
    def column_names(self) -> list[str]:
        return [column["name"] for column in self.schema["columns"]]

    def spec(self) -> dict[str, Any]:
        return {"schema": self.schema, "counts": self.counts}

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any]) -> Self:
        return cls(spec["schema"], spec["counts"])

    @classmethod
    def fit(cls, schema: Mapping[str, Any], x: Tensor, groups: Tensor | None = None) -> Self:
        """`x` holds the prior's rows, and no others. `groups` numbers the group of each."""
        columns = schema["columns"]
        numeric = sum(column["categories"] is None for column in columns)
        ramps = min(_RAMPS, _RAMPS_IN_ALL // max(1, numeric))
        by_kind: dict[str, list[_Feature]] = {kind: [] for kind in _KINDS}
        # By name, so that the order of a file's columns has no effect on the network.
        for place in sorted(range(len(columns)), key=lambda i: columns[i]["name"].casefold()):
            for kind, feature in _features_of(place, columns[place], x[:, place], groups, ramps):
                by_kind[kind].append(feature)
        if not any(by_kind.values()):  # a network needs an input, though it can only guess
            by_kind["empty"].append(_Feature(0))
        encoder = cls(schema, {kind: len(some) for kind, some in by_kind.items()}).to(x.device)
        features = [feature for some in by_kind.values() for feature in some]
        places, shifts, scales = encoder.shift.new_tensor(features).unbind(1)
        encoder.column.copy_(places)
        encoder.shift.copy_(shifts)
        encoder.scale.copy_(scales)
        total = filled = torch.zeros_like(encoder.center)
        for rows in x.split(1024):
            values, empty = encoder._uncentred(rows)
            total, filled = total + values.masked_fill(empty, 0).sum(0), filled + (~empty).sum(0)
        encoder.center.copy_((total / filled.clamp(min=1) / _CENTER_STEP).round() * _CENTER_STEP)
        return encoder

    def features_of_kind(self, kind: str) -> slice:
        first = sum(self.counts[earlier] for earlier in _KINDS[: _KINDS.index(kind)])
        return slice(first, first + self.counts[kind])

    def _uncentred(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The features, and which of them have no value since their cell is empty."""
        cells = x.index_select(1, self.column)
        empty = cells.isnan()
        scaled = ((cells.masked_fill(empty, 0) - self.shift) / self.scale).clamp(-1e9, 1e9)
        level, ramp, category, flag = map(self.features_of_kind, _KINDS)
        values = [
            scaled[:, level] / (1 + (scaled[:, level] / _LEVEL_LIMIT).square()).sqrt(),
            scaled[:, ramp].clamp(0, 1),
            (scaled[:, category] == 0).to(scaled.dtype) * _CATEGORY_GAIN,
            empty[:, flag].to(scaled.dtype),
        ]
        missing = [empty[:, : flag.start], torch.zeros_like(empty[:, flag])]  # a flag never is
        return torch.cat(values, 1), torch.cat(missing, 1)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 2 or x.shape[1] != self.in_features:
            raise ValueError(
                f"the input has shape {tuple(x.shape)}, but there are {self.in_features} columns"
            )
        values, empty = self._uncentred(x)
        return (values - self.center).masked_fill(empty, 0)

    def made_up_rows(self, count: int, generator: torch.Generator) -> Tensor:
        """Rows at and around the values that the features turn on, with some empty cells."""
        shape = (count, self.out_features)
        steps = torch.randint(-2, 3, shape, generator=generator) / 2
        steps[:, self.features_of_kind("category")] = 0
        cells, chances = self.shift + self.scale * steps, torch.rand(shape, generator=generator)
        x = cells.new_zeros(count, self.in_features)
        for place in self.column.unique():
            own = self.column == place
            x[:, place] = cells[:, own].gather(1, chances[:, own].argmax(1, keepdim=True))[:, 0]
        return x.masked_fill(torch.rand(x.shape, generator=generator) < 0.05, torch.nan)

    def extra_repr(self) -> str:
        return f"{self.in_features} columns, {self.out_features} features"


def _features_of(
    place: int, column: Mapping[str, Any], cells: Tensor, groups: Tensor | None, ramps: int
) -> Iterator[tuple[str, _Feature]]:
    filled = ~cells.isnan().cpu()
    if filled.any() and not filled.all():
        yield "empty", _Feature(place)
    if column["categories"] is not None:
        for code in range(len(column["categories"])):
            yield "category", _Feature(place, code)
        return
    own_groups = None if groups is None else groups[filled].numpy()
    values = SortedColumn(cells.cpu()[filled].double().numpy(), own_groups)
    if values.varies:
        yield "level", _Feature(place, values.quantile(0.5), values.deviation())
        knots = sorted({values.quantile(step / max(1, ramps)) for step in range(ramps + 1)})
        for start, end in pairwise(knots):
            yield "ramp", _Feature(place, start, end - start)
