"""Warnings for training that runs to its end and gives a poor network."""

import warnings

from torch import Tensor

from widegauss.nn.network import Network

_LEAST_MEAN_SQUARE, _MOST_MEAN_SQUARE = 0.01, 25.0


class TrainingWarning(UserWarning):
    """Training is likely to give, or has given, a much worse network than it could."""


def on_inputs(net: Network, prepared: Tensor) -> None:
    """A body's own weights, or a fitted scaler, may suit any scale."""
    if net.body is not None or net.scaler is not None:
        return
    mean_square = float(prepared.double().square().mean())
    if not _LEAST_MEAN_SQUARE <= mean_square <= _MOST_MEAN_SQUARE:
        warnings.warn(
            f"the inputs have a mean square of {mean_square:.3g}, far from the unit scale that the "
            "network expects: scale them by constants that you knew before you saw the data, or "
            "use learn_prior(..., standardize=True)",
            TrainingWarning,
            stacklevel=3,
        )


def on_result(risk: float, labels: Tensor) -> None:
    guessing = 1 - int(labels.bincount().max()) / len(labels)
    if guessing > 0 and risk > guessing + 0.001:  # a difference that the message can show
        warnings.warn(
            f"training ended at an error of {risk:.1%}, worse than the {guessing:.1%} of always "
            "guessing the commonest class: try more epochs, another lr, inputs of unit scale, or "
            "a learned prior",
            TrainingWarning,
            stacklevel=3,
        )
