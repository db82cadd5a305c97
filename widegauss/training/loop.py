"""`fit`: epochs, batches, the learning rate, and the history."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from widegauss._utils import checks
from widegauss._utils.files import StrPath
from widegauss._utils.progress import progress_bar
from widegauss.data.examples import Batch, Examples, as_examples, as_tensor, checked
from widegauss.nn.description import weights_hash
from widegauss.nn.network import Network, as_network
from widegauss.ops.kl_inverse import kl_inverse
from widegauss.training import checkpoint as checkpoints
from widegauss.training.objectives import Objective
from widegauss.training.step import RISKS, Step

History = list[dict[str, float]]
Augment = Callable[[Tensor], Tensor]
_RISE = 0.15


def _one_cycle(done: float) -> float:
    """The share of the peak rate once `done` of the steps are: a linear rise, a cosine fall."""
    if done < _RISE:
        return 0.04 + 0.96 * done / _RISE
    return 0.5 + 0.5 * math.cos(math.pi * min(1, (done - _RISE) / (1 - _RISE)))


def _epochs(
    net: Network, source: Any, examples: Examples, size: int, augment: Augment | None
) -> Callable[[], Iterator[Batch]]:
    """A function that yields one epoch's prepared batches, on the network's device."""

    @torch.no_grad()
    def ready(x: Tensor, y: Tensor) -> Batch:
        x = net.place(x)
        return net.prepare(x if augment is None else augment(x)), y.to(net.device)

    def shuffled(device: torch.device | str) -> tuple[Tensor, ...]:
        return (
            torch.randperm(len(examples), device="cpu")
            .to(device)
            .tensor_split(-(-len(examples) // size))
        )

    if isinstance(source, DataLoader):
        return lambda: (
            ready(*checked(as_tensor("x", x), as_tensor("y", y), net.out_features))
            for x, y in source
        )
    if augment is not None or not examples.in_memory:
        return lambda: (ready(*examples.fetch(rows)) for rows in shuffled("cpu"))
    inputs, labels = map(
        torch.cat, zip(*(ready(x, y) for _, x, y in examples.batches()), strict=True)
    )
    return lambda: ((inputs.index_select(0, rows), labels[rows]) for rows in shuffled(net.device))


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
) -> History:
    """Trains `net` in place on tensors, arrays, a Dataset or a DataLoader.

    It runs Adam on `objective` (None leaves the KL out), with one cycle of the rate up to `lr` and
    back. `risk` is "gaussian" (the 0-1 loss of N(M, Q), on `points` lattice points), "surrogate"
    (sampled cross-entropy) or "log" (-log P(correct)). The first `warmup_epochs` use "log", since
    from a cold start the 0-1 loss can give a class up for good. `augment` maps a raw batch.

    With `checkpoint`, each epoch is saved to that file, and the same call on the same starting
    network goes on from it. Under DistributedDataParallel, give every process all the data.

    Returns a dict for each epoch: "epoch", its mean 0-1 "risk", the "kl" at its end, and the
    "bound" that those two suggest, which is an estimate and not a certificate.
    """
    network = as_network(net)
    if network.out_features < 2:
        raise ValueError("net has one output, but a classifier needs one for each class")
    examples = as_examples(x, y, network.out_features, strict=False)
    checks.whole("epochs", epochs, 0)
    checks.choice("risk", risk, RISKS)
    size = (
        min(250, max(16, len(examples) // 40))
        if batch_size is None
        else checks.whole("batch_size", batch_size)
    )
    if warmup_epochs is None:
        warmup_epochs = min(2, (epochs + 1) // 3) if risk == "gaussian" else 0
    checks.whole("warmup_epochs", warmup_epochs, 0)
    if lr is None:  # a step should move a mean by a small part of its deviation
        lr = 0.01 * float(network.head.output.weight.prior_std)
    bound = Objective(
        examples=len(examples), delta=delta, prior_choices=network.provenance.prior_choices
    )
    if isinstance(objective, str):
        objective = Objective(
            objective, examples=bound.examples, delta=delta, prior_choices=bound.prior_choices
        )
    if objective is not None:
        bound = objective.to(network.device)
    step = Step(
        net,
        objective,
        checks.positive("lr", lr),
        checks.positive("output_lr_factor", output_lr_factor),
        checks.whole("points", points),
    )
    ranks = step.ranks if network.shards.group is None else network.shards
    if ranks.group is not None:
        if isinstance(x, DataLoader):
            raise TypeError(
                "on several processes, fit splits the batches itself: pass the data set, not a "
                "DataLoader"
            )
        ranks.agree("examples or seeds", (examples.sha256(), seed))
    steps = len(x) if isinstance(x, DataLoader) else -(-len(examples) // size)
    if steps == 0:
        raise ValueError("the loader gives no batches")

    history: History = []
    trained = nn.ModuleList([network, bound])
    if checkpoint is not None:
        if network.shards.group is not None:
            checkpoint = f"{checkpoint}.{ranks.rank}-of-{ranks.size}"
        task = {
            "data": None if isinstance(x, DataLoader) else examples.keys().sum().item(),
            "starting weights": weights_hash(network),
            "settings": [
                epochs,
                repr(objective),
                risk,
                lr,
                output_lr_factor,
                steps,
                warmup_epochs,
                points,
                seed,
            ],
        }
        if Path(checkpoint).exists():
            history = checkpoints.restore(checkpoint, trained, step.optimizer, task)
        ranks.agree("checkpoints", len(history))
    batches = _epochs(network, x, examples, size, augment)
    seeds = torch.randint(
        2**62,
        (epochs,),
        generator=torch.Generator().manual_seed(checks.whole("seed", seed, 0, 2**64 - 1)),
        device="cpu",
    )
    cards = [network.device] if network.device.type == "cuda" else []
    with (
        progress_bar("training", epochs, progress and ranks.rank == 0, len(history)) as report,
        torch.random.fork_rng(cards),
        torch.enable_grad(),
    ):
        for epoch in range(len(history), epochs):
            for generator in [
                torch.default_generator,
                *(torch.cuda.default_generators[card.index] for card in cards),
            ]:
                generator.manual_seed(int(seeds[epoch]))
            errors, count = torch.zeros((), dtype=torch.float64, device=network.device), 0
            for i, (inputs, labels) in enumerate(batches()):
                rate = _one_cycle((epoch + (i + 0.5) / steps) / epochs)
                errors += len(labels) * step(
                    inputs, labels, "log" if epoch < warmup_epochs else risk, rate
                )
                count += len(labels)
            with torch.no_grad():
                mean, kl = (errors / count).clamp(max=1), network.kl(torch.float64)
            if not math.isfinite(mean + kl):
                raise FloatingPointError(
                    f"training diverged in epoch {epoch + 1}: lower lr, or scale the inputs to "
                    "a mean square near 1"
                )
            row = {
                "epoch": epoch + 1,
                "risk": float(mean),
                "kl": float(kl),
                "bound": float(kl_inverse(mean, bound.penalty(kl))),
            }
            history.append(row)
            if checkpoint is not None and step.ranks.rank == 0:
                checkpoints.write(checkpoint, trained, step.optimizer, task, history)
            tail = (
                ""
                if objective is None
                else f"  KL {row['kl']:,.0f}  bound about {row['bound']:.4f}"
            )
            report(epoch + 1, f"risk {row['risk']:.4f}{tail}")
    step.optimizer.zero_grad()
    return history
