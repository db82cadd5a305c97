"""`fit`: the epochs, their seeds, and the history."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss._utils.files import StrPath
from widegauss._utils.progress import progress_bar
from widegauss.nn.network import Network, as_network
from widegauss.ops.kl_inverse import kl_inverse
from widegauss.training import advice
from widegauss.training.batches import Augment, Batches
from widegauss.training.checkpoint import Checkpoint, History
from widegauss.training.objectives import Objective
from widegauss.training.optimiser import one_cycle
from widegauss.training.risks import RISKS
from widegauss.training.step import Step

__all__ = ["History", "fit"]


def _generators(net: Network) -> list[torch.Generator]:
    on_card = [torch.cuda.default_generators[net.device.index]] if net.device.type == "cuda" else []
    return [torch.default_generator, *on_card]


def _epoch(step: Step, batches: Batches, risk: str, epoch: int, epochs: int) -> float:
    """Returns the mean 0-1 risk. That is the one time that it waits for the device."""
    errors: list[Tensor] = []
    sizes: list[int] = []
    for i, (inputs, labels, weights) in enumerate(batches):
        if epoch == i == 0:
            advice.on_inputs(step.network, inputs)
        rate = one_cycle((epoch + (i + 0.5) / batches.steps) / epochs)
        errors.append(step(inputs, labels, risk, rate, weights))
        sizes.append(len(labels))
    by_batch = zip(torch.stack(errors).tolist(), sizes, strict=True)
    return math.fsum(error * size for error, size in by_batch) / sum(sizes)


def _summary(net: Network, bound: Objective, epoch: int, risk: float) -> dict[str, float]:
    with torch.no_grad():
        kl = net.kl(torch.float64)
    if not math.isfinite(risk + float(kl)):
        raise FloatingPointError(
            f"training diverged in epoch {epoch}: lower lr, or scale the inputs to a mean square "
            "near 1"
        )
    risk = min(max(risk, 0.0), 1.0)
    estimate = kl_inverse(risk, float(bound.penalty(kl)))
    return {"epoch": epoch, "risk": risk, "kl": float(kl), "bound": estimate}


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
) -> History:
    """Trains `net` in place on tensors, arrays, frames, a Dataset or a DataLoader.

    It runs Adam on `objective` (None leaves the KL out), with one cycle of the rate up to `lr` and
    back. `risk` is "gaussian" (the 0-1 loss of N(M, Q), on `points` lattice points), "surrogate"
    (sampled cross-entropy) or "log" (-log P(correct)). The first `warmup_epochs` use "log", since
    from a cold start the 0-1 loss can give a class up for good. `augment` maps a raw batch.
    `covariance` is "full" or "diagonal"; "auto" takes the diagonal for many classes.

    `class_weight` ("balanced", a mapping, or one for each class) and `sample_weight` (one for each
    row) weigh the risk in training. A certificate still bounds the plain error, on every row.

    With `checkpoint`, each epoch is saved to that file, and the same call on the same starting
    network goes on from it. Under DistributedDataParallel, give every process all the data.

    Returns a dict for each epoch: "epoch", its mean 0-1 "risk", the "kl" at its end, and the
    "bound" that those two suggest, which is an estimate and not a certificate.
    """
    network = as_network(net)
    network.check_outputs()
    epochs, seed = (
        checks.size("epochs", epochs, "epochs", 0),
        checks.whole("seed", seed, 0, 2**64 - 1),
    )
    checks.choice("risk", risk, RISKS)
    if warmup_epochs is None:
        warmup_epochs = min(2, (epochs + 1) // 3) if risk == "gaussian" else 0
    warmup_epochs = checks.whole("warmup_epochs", warmup_epochs, 0)
    if lr is None:  # a step should move a mean by a small part of its deviation
        lr = 0.01 * float(network.head.output.weight.prior_std)
    rates = checks.positive("lr", lr), checks.positive("output_lr_factor", output_lr_factor)
    points, generators = checks.whole("points", points), _generators(network)

    with torch.random.fork_rng([generator.device for generator in generators[1:]]):
        weights = {"class_weight": class_weight, "sample_weight": sample_weight}
        batches = Batches(network, x, y, size=batch_size, augment=augment, **weights)
        examples, repeatable = batches.examples, batches.examples.is_repeatable()
        if isinstance(objective, Objective):
            checks.probability("delta", delta)
            bound = objective
        else:
            name, choices = "invkl" if objective is None else objective, network.prior.choices
            bound = Objective(name, examples=len(examples), delta=delta, prior_choices=choices)
        objective = None if objective is None else bound.to(network.device)
        step = Step(net, objective, *rates, points, covariance)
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
            ]
            trained = nn.ModuleList([network, bound])
            saved = Checkpoint(checkpoint, trained, step, batches, settings, repeatable)
            history = saved.restore()
            ranks.agree("checkpoints", len(history))
        if repeatable and epochs:
            network.provenance.record_training(examples)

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
                history.append(row := _summary(network, bound, epoch + 1, error))
                if saved is not None and step.replicas.ranks.rank == 0:
                    saved.write(history)
                costs = f"  KL {row['kl']:,.0f}  bound about {row['bound']:.4f}"
                report(epoch + 1, f"risk {row['risk']:.4f}{'' if objective is None else costs}")
        step.optimiser.adam.zero_grad()
        if history and batches.weights is None:
            advice.on_result(history[-1]["risk"], examples.labels())
    return history
