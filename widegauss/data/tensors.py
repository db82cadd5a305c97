"""Arrays, frames and dictionaries as checked tensors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Batch = tuple[Tensor, Tensor]
UNKNOWN = -1  # the label of a row whose class the network has no output for: always an error
# Text with masks travels as one integer tensor [rows, 2 or 3, tokens], which holds these in order.
TEXT_FIELDS = ("input_ids", "attention_mask", "token_type_ids")
_LABEL_KEYS = ("labels", "label", "y", "targets", "target", "class")


class Real(NamedTuple):
    """Targets that are real numbers, in so many columns. With no number, integers are labels."""

    columns: int | None


REAL_OR_LABELS = Real(None)
Targets = int | Real | None  # or labels of so many classes, or of any number


def _frame_values(name: str, frame: Any) -> np.ndarray:
    """NumPy would make objects of a frame that mixes floats with bool or nullable columns."""
    for column, dtype in frame.dtypes.items():
        if dtype.kind not in "biuf":
            raise TypeError(
                f"column {column!r} of {name} has dtype {dtype}, but must hold numbers; "
                "widegauss.sklearn.CertifiedClassifier takes text columns"
            )
    return np.asarray(frame.to_numpy(np.float64, na_value=np.nan))


def _text(fields: Mapping[str, Any]) -> Tensor:
    parts = {key: as_tensor(key, fields[key]).long() for key in TEXT_FIELDS if key in fields}
    tokens = parts["input_ids"]
    if len(parts) == 1:
        return tokens
    parts.setdefault("attention_mask", torch.ones_like(tokens))
    if any(part.shape != tokens.shape for part in parts.values()):
        raise ValueError(f"{', '.join(parts)} must have one shape")
    return torch.stack([parts[key].to(tokens) for key in TEXT_FIELDS if key in parts], -2)


def _input_of(name: str, fields: Mapping[str, Any]) -> Tensor:
    """The one input among the fields. Beside it may stand labels, ids and other single values."""
    if "input_ids" in fields:
        return _text(fields)
    inputs = {
        key: value
        for key, value in fields.items()
        if key not in _LABEL_KEYS and not isinstance(value, str | bytes | None)
    }
    if len(inputs) > 1:
        ranks = {key: np.ndim(value) for key, value in inputs.items()}
        inputs = {key: inputs[key] for key in inputs if ranks[key] > min(ranks.values())}
    if len(inputs) != 1:
        raise ValueError(
            f"{name} has the keys {', '.join(map(str, fields))}, but must have one input, or "
            "input_ids with their masks"
        )
    return as_tensor(name, *inputs.values())


def as_tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    if isinstance(values, Mapping):
        return _input_of(name, values)
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length: pad them to one") from None
    if array.dtype.kind not in "biuf" and hasattr(values, "columns"):
        array = _frame_values(name, values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} has dtype {array.dtype}, but must hold numbers")
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def as_labels(values: Any) -> Tensor:
    if hasattr(values, "columns") and len(values.columns) == 1:
        values = values[values.columns[0]]
    return as_tensor("y", values)


def input_and_label(item: Any) -> Batch:
    """Of a row or a batch: a pair, or a dictionary with a key for the labels."""
    if isinstance(item, Mapping):
        keys = [key for key in _LABEL_KEYS if key in item]
        if len(keys) != 1:
            raise ValueError(
                f"the data has the keys {', '.join(map(str, item))}, but exactly one must be "
                f"the labels': {', '.join(_LABEL_KEYS)}"
            )
        return as_tensor("x", item), as_labels(item[keys[0]])
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise ValueError("each item of the data set must be a pair (x, label), or a dictionary")
    return as_tensor("x", item[0]), as_labels(item[1])


def is_finite(values: Tensor) -> bool:
    if not values.is_floating_point() or values.numel() == 0:
        return True
    return bool(torch.stack(values.aminmax()).isfinite().all())


def _real_targets(y: Tensor, rows: int, columns: int | None) -> Tensor:
    """In float64, [rows] or [rows, columns] as they were given."""
    if y.dim() not in (1, 2) or len(y) != rows or columns not in (None, y.shape[1:].numel()):
        converted = "; `stochastic` keeps one output if it is given the loss" * (columns == 2)
        raise ValueError(
            f"y has shape {tuple(y.shape)}, but must have a row for each of the {rows} examples"
            + (f", and a column for each of the {columns} outputs{converted}" if columns else "")
        )
    if y.is_complex() or not is_finite(y):
        raise ValueError("y holds NaN, infinity or complex numbers")
    return y.double()


def checked(x: Tensor, y: Tensor, targets: Targets, *, table: bool = False) -> Batch:
    """A `table` may have NaN for an empty cell, and `UNKNOWN` for a label."""
    if x.dim() < 2 or x.is_complex():
        raise ValueError(
            f"x has shape {tuple(x.shape)} and dtype {x.dtype}, but must be real, with shape "
            "(examples, ...)"
        )
    if not table and not is_finite(x):
        raise ValueError("x holds NaN or infinity")
    if isinstance(targets, Real) and (targets.columns or y.is_floating_point()):
        return x, _real_targets(y, len(x), targets.columns)
    if y.shape == (len(x), 1):
        y = y[:, 0]
    if y.shape != x.shape[:1]:
        raise ValueError(
            f"y has shape {tuple(y.shape)}, but x has {len(x)} examples, so it must be ({len(x)},)"
            + "; a regression needs loss=" * y.is_floating_point()
        )
    if y.is_floating_point() or y.is_complex():
        more = ", and none may be missing" if y.isnan().any() else "; a regression needs loss="
        raise TypeError(f"y has dtype {y.dtype}, but labels must be integers{more}")
    y = y.long()
    if isinstance(classes := targets, int) and len(y):
        for label in map(int, y.aminmax()):
            if not (UNKNOWN if table else 0) <= label < classes:
                raise ValueError(
                    f"y holds the label {label}, but with {classes} classes labels run from 0 "
                    f"to {classes - 1}"
                )
    return x, y
