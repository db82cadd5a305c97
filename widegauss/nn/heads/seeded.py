"""A head's layers, with prior means that are drawn from a seed."""

from collections.abc import Sequence

from widegauss._utils import checks
from widegauss.nn.gaussian import prior_means
from widegauss.nn.layers import GaussianLinear

PerLayer = float | Sequence[float]


def per_layer(name: str, value: PerLayer, *, or_zero: bool = False, layers: int = 2) -> list[float]:
    """From one number, a (hidden, output) pair, or one for each layer."""
    values = list(value) if isinstance(value, tuple | list) else [value, value]
    if len(values) == 2:
        values = values[:1] * (layers - 1) + values[1:]
    if len(values) != layers:
        each = "two layers" if layers == 2 else f"{layers} layers, or a (hidden, output) pair"
        raise ValueError(f"{name} is {value!r}, but must be a number, or one for each of {each}")
    return [checks.positive(name, each, or_zero=or_zero) for each in values]


def seeded_layers(
    sizes: list[int],
    units: range,
    *,
    seed: int,
    bias: bool,
    learn_std: bool,
    prior_std: PerLayer,
    prior_mean_scale: PerLayer,
) -> list[GaussianLinear]:
    """Layers from `sizes[0]` inputs to `sizes[-1]` outputs, with `units` of the last hidden one."""
    seed, count = checks.integer("seed", seed, 0, 2**64 - 1), len(sizes) - 1
    stds = per_layer("prior_std", prior_std, layers=count)
    scales = per_layer("prior_mean_scale", prior_mean_scale, or_zero=True, layers=count)
    outputs = [*map(range, sizes[1:-2]), units, range(sizes[-1])]
    # Which of the seed's tensors are each layer's weight and bias. Saved priors depend on these.
    numbers = [*((4 + 2 * i, 5 + 2 * i) for i in range(count - 2)), (0, 2), (1, 3)]
    layers = []
    for i, (of_weight, of_bias) in enumerate(numbers):
        if i < count - 1:
            weight = prior_means(seed, of_weight, sizes[i], outputs[i], scales[i]).T
        else:
            weight = prior_means(seed, of_weight, sizes[-1], units, scales[i])
        shift = prior_means(seed, of_bias, 1, outputs[i], scales[i])[0] if bias else None
        layers.append(GaussianLinear.at(weight, shift, sizes[i], stds[i], learn_std))
    return layers
