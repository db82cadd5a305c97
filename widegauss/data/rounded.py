"""Statistics of a column that may be stored, since they give away no value of only a few rows."""

import math

import numpy as np

MANY = 10  # rows, or groups if there are any, must share a value before it is stored
FEWEST_VALUES = 5  # in a column; any statistic of fewer would tell too much of each
_RANK_BLUR = 0.02  # the share of the rows, on either side, over which a quantile is rounded
_SCALE_STEP, _LOCATION_STEP = 1 / 8, 1 / 32  # at most, as shares of the scale


def _on_grid(value: float, spacing: float) -> float:
    """The nearest point of a grid whose step is the largest power of two within `spacing`.

    The grid is shifted by a third of a step, so that no point is a number that a cell could hold.
    """
    step = math.ldexp(0.5, math.frexp(spacing)[1])
    return (round(value / step - 1 / 3) + 1 / 3) * step if step else value


def rounded_scale(scale: float) -> float:
    return _on_grid(scale, _SCALE_STEP * scale)


def rounded_location(location: float, scale: float) -> float:
    return _on_grid(location, _LOCATION_STEP * scale)


class SortedColumn:
    """The cells of a column that are not empty. A value counts once for each group that has it."""

    def __init__(self, values: np.ndarray, groups: np.ndarray | None = None) -> None:
        if groups is not None:
            values = np.unique(np.stack([values, groups], 1), axis=0)[:, 0]
        values = np.sort(values)
        self.varies = len(values) >= FEWEST_VALUES and bool(values[0] < values[-1])
        self._values = values
        if self.varies:
            ends = min(MANY - 1, len(values) // 4)
            self._trimmed = values.clip(values[ends], values[-1 - ends])

    def quantile(self, share: float) -> float:
        """Exact if many rows have that value, and otherwise rounded to the span of those nearby."""
        values, count = self._trimmed, len(self._trimmed)
        value = float(values[round(share * (count - 1))])
        first, last = self._values.searchsorted(value), self._values.searchsorted(value, "right")
        if last - first >= MANY:
            return value
        reach = max(MANY, round(_RANK_BLUR * count))
        nearby = values[max(0, first - reach) : last + reach]
        return _on_grid(value, float(nearby[-1] - nearby[0]) or abs(value) or 1.0)

    def deviation(self) -> float:
        """Of all but the extremes, rounded. If only those differ, nothing may tell their size."""
        low, span = self._trimmed[0], float(self._trimmed[-1] - self._trimmed[0])
        if span == 0:
            return 1.0
        return rounded_scale(float(((self._trimmed - low) / span).std()) * span)  # no overflow
