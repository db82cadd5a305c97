"""How often certificates fail where the truth is known: python -m bench.coverage.

Labels are drawn with no regard to the inputs, so with q classes every classifier's true error is
1 - 1/q, however well it fits its sample. Other losses and rates say what their truth is. Each
kind is run as it is, and with a planted mistake.
"""

import argparse
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

import widegauss as wg
from bench import narrow
from widegauss.bench.machine import write_json
from widegauss.certificates.kinds import draw, grouped, held_out, threshold

LEVEL = 0.2


def noise(rows: int, inputs: int, classes: int, seed: int) -> tuple[Tensor, Tensor]:
    torch.manual_seed(seed)
    return torch.randn(rows, inputs), torch.randint(classes, (rows,))


def overfitted(seed: int) -> tuple[wg.WideNet, Tensor, Tensor]:
    x, y = noise(32, 48, 2, seed)
    net = wg.WideNet(48, 1024, 2, activation="sin", prior_mean_scale=(1.0, 0.0), seed=seed)
    wg.fit(net, x, y, epochs=8, objective=None, lr=0.1, batch_size=32, progress=False)
    return net, x, y


def monte_carlo_fails(seed: int) -> bool:
    options: dict[str, Any] = {"delta": LEVEL / 2, "delta_mc": LEVEL / 2, "passes": 20}
    return wg.certify(*overfitted(seed), **options, seed=seed).bound < 0.5


def berry_esseen_fails(seed: int) -> bool:
    return wg.certify(*overfitted(seed), method="berry_esseen", delta=LEVEL).bound < 0.5


def draw_fails(seed: int) -> bool:
    single = wg.certify_single(*overfitted(seed), delta=LEVEL, candidates=8, seed=seed)
    return single.certificate.bound < 0.5


def best_of_four_fails(x: Tensor, y: Tensor, groups: Tensor | None = None) -> bool:
    """Of fixed classifiers, judged on the counted rows."""
    best = min(
        (nn.Linear(16, 2) for _ in range(4)), key=lambda model: int((model(x).argmax(1) != y).sum())
    )
    return wg.certify_held_out(best, x, y, delta=LEVEL, prior_choices=4, groups=groups).bound < 0.5


def held_out_fails(seed: int) -> bool:
    return best_of_four_fails(*noise(200, 16, 2, seed))


def grouped_fails(seed: int) -> bool:
    """Forty groups of 1 to 30 rows, which share a label and nearly their input."""
    x, y = noise(40, 16, 2, seed)
    groups = torch.repeat_interleave(torch.randint(1, 31, (40,)))
    return best_of_four_fails(x[groups] + 0.1 * torch.randn(len(groups), 16), y[groups], groups)


def by_class_fails(seed: int) -> bool:
    """The largest of four inputs, which is as often wrong on one class as on another."""
    cert = wg.certify_held_out(nn.Identity(), *noise(400, 4, 4, seed), delta=LEVEL, by_class=True)
    return min(cert.bound, *cert.class_bounds) < 0.75


def regression_fails(seed: int) -> bool:
    """Targets are -1 or 1 by chance, so any output is 1 or more from at least half of them."""
    x, y = noise(32, 48, 2, seed)
    net = wg.WideNet(48, 1024, 1, activation="sin", prior_std=(0.1, 0.1), prior_mean_scale=(1, 0))
    options: dict[str, Any] = {"y": 2.0 * y - 1, "loss": wg.losses.Outside(1.0)}
    wg.fit(net, x, **options, epochs=8, objective=None, lr=0.01, batch_size=32, progress=False)
    return wg.certify_single(net, x, **options, delta=LEVEL, candidates=2).certificate.bound < 0.5


def cost_fails(seed: int) -> bool:
    """The largest of three inputs, so each entry of the matrix is as likely as any other."""
    costs = torch.tensor([[0.0, 1, 2], [1, 0, 1], [30, 2, 0]])
    loss = wg.losses.Cost(costs)
    cert = wg.certify_held_out(nn.Identity(), *noise(400, 3, 3, seed), loss=loss, delta=LEVEL)
    return cert.bound < float(costs.mean())


def threshold_fails(rate: str, levels: int, seed: int) -> bool:
    """The score is one of so many `levels`, and gives the log-odds of class 1."""
    torch.manual_seed(seed)
    scores = torch.linspace(-4, 4, levels)[:, None]
    x, chance = scores[torch.randint(levels, (400,))], scores[:, 0].sigmoid()
    y = torch.bernoulli(x[:, 0].sigmoid()).long()
    try:
        rule = wg.certify_threshold(nn.Identity(), x, y, rate, at_most=0.1, delta=LEVEL)
    except ValueError as error:
        if "no threshold" not in str(error):
            raise
        return False
    decided = rule.net(scores)
    wrong = torch.where(decided == 1, 1 - chance, chance)
    counted, among = {
        "false_positive": (decided == 1, 1 - chance),
        "false_negative": (decided == 0, chance),
        "false_discovery": (decided == 1, decided == 1),
        "selective_error": (decided >= 0, decided >= 0),
    }[rate]
    return bool(wrong[counted].sum() > 0.1 * among.sum())


def without_kl() -> AbstractContextManager[Any]:
    return mock.patch.object(wg.nn.Network, "kl", lambda net, dtype: torch.zeros(()))


def without_log_ratio() -> AbstractContextManager[Any]:
    real = draw.set_candidate
    return mock.patch.object(draw, "set_candidate", lambda *args: 0 * real(*args))


def without_choices() -> AbstractContextManager[Any]:
    real = held_out.binomial_bound
    return mock.patch.object(held_out, "binomial_bound", lambda *args: real(*args[:-1], 1))


def counting_rows() -> AbstractContextManager[Any]:
    by_row = held_out.HeldOut.independent_losses
    return mock.patch.object(grouped.Grouped, "independent_losses", by_row)


def without_spread() -> AbstractContextManager[Any]:
    """Each loss counts as the mean of all."""
    real = held_out.histogram
    return mock.patch.object(held_out, "histogram", lambda each: real(each.mean().expand_as(each)))


@contextmanager
def _choosing(loosest: Callable[..., Any]) -> Iterator[None]:
    """With the check of the chosen threshold off too."""
    with (
        mock.patch.object(threshold, "loosest", loosest),
        mock.patch.object(threshold, "binomial_bound", lambda *_: 0.0),
    ):
        yield


def on_the_measured_rate() -> AbstractContextManager[Any]:
    real = threshold.loosest
    return _choosing(lambda scored, at_most, _: real(scored, at_most, math.log(0.7)))


def splitting_ties() -> AbstractContextManager[Any]:
    """Equal scores are counted apart, though the rule accepts them together."""
    real = threshold.loosest

    def loosest(scored: threshold.Scored, *level: float) -> Any:
        apart = np.random.default_rng(0).uniform(-0.01, 0, len(scored.scores)).astype("f")
        return real(dataclasses.replace(scored, scores=scored.scores + apart), *level)

    return _choosing(loosest)


def without_sharing_delta() -> AbstractContextManager[Any]:
    real = held_out.HeldOut.bound_of
    return mock.patch.object(
        held_out.HeldOut,
        "bound_of",
        lambda kind, cert, part: real(kind, cert, dataclasses.replace(part, delta=cert.delta)),
    )


# For each kind: whether it fails on the sample of a seed, and a mistake to plant in it.
KINDS: dict[str, tuple[Callable[[int], bool], Callable[[], AbstractContextManager[Any]]]] = {
    "monte_carlo": (monte_carlo_fails, without_kl),
    "berry_esseen": (berry_esseen_fails, without_kl),
    "draw": (draw_fails, without_log_ratio),
    "held_out": (held_out_fails, without_choices),
    "by_class": (by_class_fails, without_sharing_delta),
    "grouped": (grouped_fails, counting_rows),
    "regression": (regression_fails, without_log_ratio),
    "cost": (cost_fails, without_spread),
    **{
        rate: (partial(threshold_fails, rate, 2000), on_the_measured_rate)
        for rate in threshold.RATES
    },
    "tied_scores": (partial(threshold_fails, "false_discovery", 4), splitting_ties),
}


def failures(kind: str, samples: int) -> dict[str, int]:
    fails, mistake = KINDS[kind]
    sound = sum(map(fails, range(samples)))
    with mistake():
        return {"as_it_is": sound, "with_mistake": sum(map(fails, range(samples)))}


def step_failures(samples: int) -> dict[str, int]:
    return {
        "as_it_is": narrow.step_failures(narrow.certified_upper, samples, LEVEL),
        "with_mistake": narrow.step_failures(narrow.shared_noise_upper, samples, LEVEL),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("runs/coverage.json"))
    args = parser.parse_args()
    warnings.simplefilter("ignore", wg.RedrawWarning)
    found = {kind: failures(kind, args.samples) for kind in KINDS}
    found["monte_carlo_step"] = step_failures(args.samples)
    print(f"Failures in {args.samples}, at a level of {LEVEL}:")
    for kind, counts in found.items():
        print(f"  {kind}: {counts['as_it_is']}, and {counts['with_mistake']} with the mistake")
    write_json(args.out, {"samples": args.samples, "level": LEVEL, "failures": found})


if __name__ == "__main__":
    main()
