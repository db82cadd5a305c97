"""A network for a table, whose encoder and prior are learned on the prior's rows alone."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.progress import progress_bar
from widegauss.data.examples import Examples
from widegauss.data.tensors import UNKNOWN
from widegauss.nn import TableEncoder, WideNet
from widegauss.tables.committee import train_committee
from widegauss.training import weights
from widegauss.training.checkpoint import History
from widegauss.training.priors import train_prior


class TablePrior(NamedTuple):
    net: WideNet
    history: History  # for each check: "epoch", "fold_error" and "fold_score"


def table_network(encoder: TableEncoder, width: Any, **model: Any) -> WideNet:
    """In float64, since a column may vary only in digits that float32 lacks."""
    classes = len(encoder.schema["classes"])
    net = WideNet(encoder.out_features, width, classes, bias=True, prior_mean_scale=0.0, **model)
    return net.double()


def _row_weights(y: Tensor, classes: int, class_weight: Any, sample_weight: Any) -> Tensor:
    known = y != UNKNOWN
    weight = known.double()
    if class_weight is not None:
        weight *= weights.of_classes(class_weight, y[known], classes)[y]
    given = weights.of_rows(sample_weight, len(y))
    return weight if given is None else weight * given


def learn_table_prior(
    schema: Mapping[str, Any],
    seen: Examples,
    held_out: Examples,
    model: Mapping[str, Any],
    *,
    epochs: int = 30,
    lr: float = 0.01,
    batch_size: int | None = None,
    seed: int = 0,
    class_weight: Any = None,
    sample_weight: Any = None,
    groups: Tensor | None = None,
    device: torch.device | str = "cpu",
    progress: bool = False,
) -> TablePrior:
    """`model` holds the arguments of the WideNet. `held_out` is recorded, and never read.

    `schema` must come from the `seen` rows alone. `sample_weight` and `groups` have a value for
    each of them.
    """
    epochs = checks.size("epochs", epochs, "epochs", least=0)
    x, y = seen.fetch(torch.arange(len(seen), device="cpu"))
    encoder = TableEncoder.fit(schema, x, groups)
    net = table_network(encoder, **model).to(device)
    weight = _row_weights(y, net.out_features, class_weight, sample_weight)
    usable = weight > 0
    if not usable.any():
        raise ValueError("each of the prior's rows has a weight of zero, or an undeclared class")
    checks.fits_in_memory("the encoded table", 8 * len(x) * encoder.out_features)
    features = torch.cat([encoder(rows).float() for rows in x[usable].split(1024)]).to(device)
    labels, weight = y[usable].to(device), (weight[usable] / weight[usable].mean()).to(features)
    if batch_size is None:
        batch_size = min(256, max(64, len(labels) // 100))
    options: dict[str, Any] = {"epochs": epochs, "lr": lr, "batch_size": batch_size, "seed": seed}
    history: History = []

    def train(*_: object) -> None:
        trials = []
        for title, inputs in _feature_sets(encoder).items():
            with progress_bar(title, epochs, progress) as report:
                trained = train_committee(
                    net, features[:, inputs], labels, weight, **options, report=report
                )
            trials.append((trained, inputs))
        best, inputs = min(trials, key=lambda trial: trial[0].score)
        best.members.install(net, inputs)
        history.extend(best.history)

    train_prior(net, seen, held_out, scaler=encoder.to(device), train=train)
    return TablePrior(net, history)


def _feature_sets(encoder: TableEncoder) -> dict[str, Tensor]:
    """Ramps let a network cut a column sharply, as trees do. Smooth tasks do better without."""
    everything = torch.arange(encoder.out_features, device="cpu")
    ramps = encoder.features_of_kind("ramp")
    if ramps.start == ramps.stop:
        return {"prior": everything}
    smooth = torch.cat([everything[: ramps.start], everything[ramps.stop :]])
    return {"prior without ramps": smooth, "prior with ramps": everything}
