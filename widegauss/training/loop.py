"""`fit`: the epochs, their seeds, the history, and warnings of a poor result."""

import functools
import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from widegauss import native
from widegauss._utils import checks
from widegauss._utils.precision import has_bfloat16
from widegauss._utils.progress import progress_bar
from widegauss._utils.writing import StrPath
from widegauss.data.examples import Examples
from widegauss.losses import ERROR, Loss, Outside, as_loss
from widegauss.nn.network import Network, as_network
from widegauss.ops.kl_inverse import kl_inverse
from widegauss.training.batches import Augment, Batches
from widegauss.training.checkpoint import Checkpoint, History
from widegauss.training.objectives import Objective
from widegauss.training.risks import RISKS
from widegauss.training.step import PRECISIONS, TrainingStep, one_cycle

_LEAST_MEAN_SQUARE, _MOST_MEAN_SQUARE = 0.01, 25.0


class TrainingWarning(UserWarning):
    """Training is likely to give, or has given, a much worse network than it could."""


def warn_of_input_scale(net: Network, prepared: Tensor) -> None:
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


def warn_of_poor_result(risk: float, examples: Examples, loss: Loss) -> None:
    if isinstance(loss, Outside):
        y = torch.cat([y for _, _, y in examples.batches()])
        guessing = float(((y - y.median(0).values).abs() >= loss.tolerance).double().mean())
        guess, scaled = "the median", "inputs and targets"
    elif loss == ERROR:
        guessing = 1 - int(examples.labels().bincount().max()) / len(examples)
        guess, scaled = "the commonest class", "inputs"
    else:
        return
    if guessing > 0 and risk > guessing + 0.001:  # a difference that the message can show
        warnings.warn(
            f"training ended at an error of {risk:.1%}, worse than the {guessing:.1%} of always "
            f"guessing {guess}: try more epochs, another lr, {scaled} of unit scale, or a learned "
            "prior",
            TrainingWarning,
            stacklevel=3,
        )


@functools.cache  # so that it is said once
def _warn_of_no_bfloat16(reason: str) -> None:
    message = f'precision is "bfloat16", but {reason}, so training keeps its full precision'
    warnings.warn(message, TrainingWarning, stacklevel=4)


def _uses_bfloat16(net: Network, precision: str) -> bool:
    if checks.choice("precision", precision, PRECISIONS) == "float32":
        return False
    if net.dtype == torch.float64:
        _warn_of_no_bfloat16("the network is in float64")
    elif not has_bfloat16(net.device):
        _warn_of_no_bfloat16("this processor has no instructions for it")
    elif native.kernels(net.device) is None:
        _warn_of_no_bfloat16("the reference implementation runs in place of the kernels")
    else:
        return True
    return False


def _trainable(loss: Loss, risk: str) -> Loss:
    if not loss.trainable:
        raise ValueError(
            f"fit cannot train on {type(loss).__name__}: train on the error, Outside or Cost, and "
            "then certify this loss"
        )
    if risk == "surrogate" and loss != ERROR:
        raise ValueError('risk="surrogate" stands in for the error alone, so it takes no loss=')
    return loss


def _generators(net: Network) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[net.device.index]] if net.device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def _epoch(step: TrainingStep, batches: Batches, risk: str, epoch: int, epochs: int) -> float:
    """Returns the mean share of the loss. That is the one time that it waits for the device."""
    errors: list[Tensor] = []
    sizes: list[int] = []
    step.optimiser.measure_kl()
    for i, (inputs, labels, weights) in enumerate(batches):
        if epoch == i == 0:
            warn_of_input_scale(step.network, inputs)
        rate = one_cycle((epoch + (i + 0.5) / batches.steps) / epochs)
        errors.append(step(inputs, labels, risk, rate, weights))
        sizes.append(len(labels))
    by_batch = zip(torch.stack(errors).tolist(), sizes, strict=True)
    return math.fsum(error * size for error, size in by_batch) / sum(sizes)


def _summary(
    net: Network, bound: Objective, epoch: int, risk: float, loss: Loss
) -> dict[str, float]:
    with torch.no_grad():
        kl = net.kl(torch.float64)
    if not math.isfinite(risk + float(kl)):
        raise FloatingPointError(
            f"training diverged in epoch {epoch}: lower lr, or scale the inputs to a mean square "
            "near 1"
        )
    risk = min(max(risk, 0.0), 1.0)
    estimate = kl_inverse(risk, float(bound.penalty(kl)))
    return {
        "epoch": epoch,
        "risk": risk * loss.high,
        "kl": float(kl),
        "bound": estimate * loss.high,
    }


def fit(
    net: nn.Module,
    x: Any,
    y: Any = None,
    *,
    epochs: int = 20,
    objective: str | Objective | None = "invkl",
    risk: str = "gaussian",
    lr: float | None = None,
    output_lr_factor: float = 5.0,
    batch_size: int | None = None,
    warmup_epochs: int | None = None,
    points: int = 16,
    delta: float = 0.025,
    seed: int = 0,
    augment: Augment | None = None,
    checkpoint: StrPath | None = None,
    progress: bool = True,
    covariance: str = "auto",
    class_weight: Any = None,
    sample_weight: Any = None,
    precision: str = "float32",
    loss: Loss | None = None,
) -> History:
    """Trains a stochastic network in place: Adam on a PAC-Bayes bound, with one cycle of the rate.

    Under DistributedDataParallel, give every process all the data.

    Args:
        net: a `WideNet`, a `DeepNet`, or an `nn.Sequential` that ends in a head.
        x, y: inputs [rows, ...] and integer labels [rows], as tensors, arrays or frames; or `x` is
            a Dataset or a DataLoader.
        epochs: passes over the data.
        objective: the name of a bound, an `Objective`, or None to leave the KL out.
        risk: "gaussian" (the loss for outputs N(M, Q)), "surrogate" (sampled cross-entropy) or
            "log" (-log P(correct), or for a regression a smoothed distance).
        lr: the peak rate. By default, a hundredth of the prior's deviation.
        output_lr_factor: the output layer's rate over `lr`.
        batch_size: by default, a fortieth of the rows, from 16 to 250.
        warmup_epochs: the first so many use the "log" risk, since from a cold start the 0-1 loss
            can give a class up for good. By default, up to two.
        points: of the lattice on which the risk is integrated.
        delta: the bound's chance of failing, as in `certify`.
        seed: fixes the batches and the draws.
        augment: a function of a raw batch, such as `Jitter`.
        checkpoint: a file to which each epoch is saved. The same call on the same starting network
            goes on from it.
        progress: whether to show a progress bar.
        covariance: "full" or "diagonal"; "auto" takes the diagonal for many classes.
        class_weight: "balanced", a mapping, or a weight for each class.
        sample_weight: one for each row. Weights only steer training: a certificate still bounds
            the plain error, on every row.
        precision: "bfloat16" runs the network under `torch.autocast`, where the processor
            has instructions for that. Sums, parameters and the KL stay in float32, and
            certificates never use it.
        loss: `losses.Outside`, for which `y` is real, or `losses.Cost`. By default, the error.

    Returns:
        A dict for each epoch: "epoch", its mean loss as "risk", the "kl" at its end, and the
        "bound" that those two suggest, which is an estimate and not a certificate.
    """
    network, loss = as_network(net), _trainable(as_loss(loss), risk)
    targets = loss.targets(network.out_features)
    epochs, seed = (
        checks.size("epochs", epochs, "epochs", 0),
        checks.integer("seed", seed, 0, 2**64 - 1),
    )
    checks.choice("risk", risk, RISKS)
    if warmup_epochs is None:
        warmup_epochs = min(2, (epochs + 1) // 3) if risk == "gaussian" else 0
    warmup_epochs = checks.integer("warmup_epochs", warmup_epochs, 0)
    if lr is None:  # a step should move a mean by a small part of its deviation
        lr = 0.01 * float(network.head.output.weight.prior_std)
    rates = checks.positive("lr", lr), checks.positive("output_lr_factor", output_lr_factor)
    bfloat16 = _uses_bfloat16(network, precision)
    points, generators = checks.integer("points", points), _generators(network)

    with torch.random.fork_rng([generator.device for generator in generators[1:]]):
        weights = {"class_weight": class_weight, "sample_weight": sample_weight}
        batches = Batches(
            network, x, y, targets=targets, size=batch_size, augment=augment, **weights
        )
        examples, repeatable = batches.examples, batches.examples.is_repeatable()
        if isinstance(objective, Objective):
            checks.probability("delta", delta)
            bound = objective
        else:
            name, choices = "invkl" if objective is None else objective, network.prior.choices
            bound = Objective(name, examples=len(examples), delta=delta, prior_choices=choices)
        objective = None if objective is None else bound.to(network.device)
        step = TrainingStep(net, objective, *rates, points, covariance, bfloat16, loss)
        ranks = step.replicas.ranks if network.shards.group is None else network.shards
        if ranks.group is not None:
            if batches.loader is not None:
                raise TypeError(
                    "on several processes, fit splits the batches itself: pass the data set, not "
                    "a DataLoader"
                )
            ranks.agree("examples or seeds", (examples.sha256(), seed))

        history: History = []
        saved = None
        if checkpoint is not None:
            if network.shards.group is not None:
                checkpoint = f"{checkpoint}.{ranks.rank}-of-{ranks.size}"
            settings = [
                epochs,
                repr(objective),
                risk,
                *rates,
                batches.steps,
                warmup_epochs,
                points,
                seed,
                *([] if precision == "float32" else [precision]),
                *([] if loss == ERROR else [loss.spec()]),
            ]
            trained = nn.ModuleList([network, bound])
            saved = Checkpoint(checkpoint, trained, step, batches, settings, repeatable)
            history = saved.restore()
            ranks.agree("checkpoints", len(history))
        if repeatable and epochs:
            network.prior.record_training(examples)

        seeder = torch.Generator().manual_seed(seed)
        seeds = torch.randint(2**62, (epochs,), generator=seeder, device="cpu").tolist()
        shown = progress and ranks.rank == 0
        with progress_bar("training", epochs, shown, len(history)) as report, torch.enable_grad():
            for epoch in range(len(history), epochs):
                for generator in generators:
                    generator.manual_seed(seeds[epoch])
                error = _epoch(
                    step, batches, "log" if epoch < warmup_epochs else risk, epoch, epochs
                )
                history.append(row := _summary(network, bound, epoch + 1, error, loss))
                if saved is not None and step.replicas.ranks.rank == 0:
                    saved.write(history)
                costs = f"  KL {row['kl']:,.0f}  bound about {row['bound']:.4f}"
                report(epoch + 1, f"risk {row['risk']:.4f}{'' if objective is None else costs}")
        step.optimiser.zero_grad()
        if history and batches.weights is None:
            warn_of_poor_result(history[-1]["risk"], examples, loss)
    return history
