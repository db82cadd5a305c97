"""How often certificates fail where the truth is known: python -m bench.coverage.

Labels are drawn with no regard to the inputs, so with q classes every classifier's true error is
1 - 1/q, however well it fits its sample. Each kind is run as it is, and with a planted mistake.
"""

import argparse
import dataclasses
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import widegauss as wg
from bench import narrow
from widegauss.bench.machine import write_json
from widegauss.certificates.kinds import draw, grouped, held_out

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


def without_kl() -> AbstractContextManager[Any]:
    return mock.patch.object(wg.nn.Network, "kl", lambda net, dtype: torch.zeros(()))


def without_log_ratio() -> AbstractContextManager[Any]:
    real = draw.set_candidate
    return mock.patch.object(draw, "set_candidate", lambda *args: 0 * real(*args))


def without_choices() -> AbstractContextManager[Any]:
    real = held_out.binomial_bound
    return mock.patch.object(held_out, "binomial_bound", lambda *args: real(*args[:-1], 1))


def counting_rows() -> AbstractContextManager[Any]:
    return mock.patch.object(grouped.Grouped, "tallies", held_out.HeldOut.tallies)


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
