"""A prior whose means are learned on rows that the certificate leaves out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from widegauss.data.examples import Examples, as_examples
from widegauss.data.split import random_split
from widegauss.losses import as_loss
from widegauss.nn.network import Network, as_network, unwrapped
from widegauss.nn.scalers import Scaler, Standardize
from widegauss.training import weights
from widegauss.training.checkpoint import History
from widegauss.training.loop import fit


def untrained(net: nn.Module) -> Network:
    """`net`, which must be at a prior that has not been learned yet."""
    if not isinstance(unwrapped(net), Network):
        raise TypeError(
            f"net is a {type(net).__name__}, but only a WideNet or a DeepNet can record what "
            "its prior saw"
        )
    network = as_network(net)
    network.check_prior()
    with torch.no_grad():
        if network.kl(torch.float64) != 0:
            raise ValueError(
                "net has been trained, on data that is not recorded: start from a new one"
            )
    if network.prior.saw_rows:
        raise ValueError("the prior has already been learned: start from a new network")
    return network


@torch.no_grad()
def _standardizer(net: Network, examples: Examples) -> Standardize:
    if net.body is not None:
        raise ValueError("standardize applies to a WideNet only")

    def inputs(x: Tensor) -> Tensor:
        return net.head.check_input(net.prepare(net.place(x)))

    return Standardize.fitted(inputs(x) for _, x, _ in examples.batches())


def train_prior(
    net: nn.Module,
    seen: Examples,
    held_out: Examples,
    *,
    scaler: Scaler | None = None,
    train: Callable[[Any, Examples], object] | None = None,
    **training: Any,
) -> None:
    """Trains the means on `seen`, by `train(net, seen)` or else by `fit`, and makes them the prior.

    `scaler` must have been fitted on `seen` alone. A failure leaves the network as it was.
    """
    with untrained(net).prior.learning(seen, held_out, scaler):
        if train is None:
            fit(net, seen, **{"objective": None, "risk": "log", **training})
        else:
            train(net, seen)


def learn_means(
    net: nn.Module, seen: Examples, held_out: Examples, standardize: bool = False, **training: Any
) -> tuple[nn.Module, History]:
    """`learn_prior`, on rows that are split already. It returns `net`, and keeps no history."""
    scaler = _standardizer(untrained(net), seen) if standardize else None
    train_prior(net, seen, held_out, scaler=scaler, **training)
    return net, []


def learn_prior(
    net: nn.Module,
    x: Any,
    y: Any = None,
    *,
    share: float = 0.5,
    standardize: bool = False,
    seed: int = 0,
    **training: Any,
) -> Examples:
    """Learns the prior's means on a random share of the rows.

    The network records those rows, so `certify` leaves them out.

    Args:
        net: an untrained `WideNet` or `DeepNet`. It is changed in place.
        x, y: the whole sample, as in `fit`.
        share: of the rows, for the prior. The split ignores the labels.
        standardize: whether a scaler is fitted on the same share.
        seed: fixes the split and the training.
        training: the options of `fit`, by default with no KL and the "log" risk. A `sample_weight`
            has one for each row given here.

    Returns:
        The other rows, as a Dataset.
    """
    examples = as_examples(x, y, as_loss(training.get("loss")).targets(untrained(net).out_features))
    own_rows, rest = random_split(len(examples), share, seed)
    seen, held_out = examples.subset(own_rows), examples.subset(rest)
    weight = weights.of_rows(training.pop("sample_weight", None), len(examples), own_rows)
    learn_means(net, seen, held_out, standardize, seed=seed, sample_weight=weight, **training)
    return held_out
