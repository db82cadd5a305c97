"""The expected softmax: its time by the number of classes, and its error against many draws.

python -m bench.softmax [--only PART ...] [--out FILE.json]
"""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import widegauss as wg
from bench import rivals
from bench.ops import gaussian, step
from bench.parts import Record, run_parts
from bench.smoke import cases, interleaved, sized


def over_one_draw(M: Tensor, D: Tensor, labels: Tensor) -> Record:
    functions = {
        "draw": rivals.on_one_draw(partial(functional.cross_entropy, target=labels)),
        "loss": lambda M, D: wg.expected_cross_entropy(M, D, labels).mean(),
        "softmax": partial(wg.class_probabilities, link="softmax"),
        "argmax": wg.class_probabilities,
    }
    times = interleaved({name: step(f, [M, D]) for name, f in functions.items()})
    draw = times.pop("draw").median
    ratios = {name: round(time.median / draw, 2) for name, time in times.items()}
    return {"rows": len(M), "classes": M.shape[1], "draw_ms": round(1e3 * draw, 3), **ratios}


def time(_: argparse.Namespace) -> Iterator[Record]:
    """With variances near 1. Logits of deviation 1 keep many classes in the running."""
    torch.manual_seed(0)
    for classes in cases((10, 30, 100, 1000, 50_000)):
        rows = 256 if classes < 10_000 else 32
        yield over_one_draw(*gaussian(rows, classes), torch.randint(classes, (rows,)))
    zipf = -1.2 * torch.arange(1, sized(50_001, 100)).log()  # as in a trained vocabulary
    M, D = gaussian(32, len(zipf))
    M = (M + zipf[torch.randperm(len(zipf))]).detach().requires_grad_()
    yield {"logits": "Zipf"} | over_one_draw(M, D, M.softmax(1).multinomial(1)[:, 0])


def drawn(M: Tensor, Q: wg.LowRank, batches: int) -> Iterator[Tensor]:
    """Batches of mirrored draws of one row's logits."""
    count = 2**20 // len(M)
    for _ in range(sized(batches, 1)):
        noise = torch.randn(count, Q.factor.shape[1]) @ Q.factor.T
        noise.addcmul_(Q.diagonal.sqrt(), torch.randn_like(noise))
        yield from (M + noise, M - noise)


def logits(classes: int, rank: int, variance: float) -> tuple[Tensor, wg.LowRank]:
    """Four fifths of the variance are shared."""
    factor = torch.randn(classes, rank) * (0.8 * variance / rank) ** 0.5
    return 2 * torch.randn(classes), wg.LowRank(factor, torch.full((classes,), 0.2 * variance))


def errors_of_full(M: Tensor, Q: wg.LowRank) -> Tensor:
    """That of log p is over the classes that the draws give to 2%."""
    sums = [
        (F.logsumexp(1).mean(), (p := F.softmax(1)).mean(0), p.T @ p / len(p))
        for F in drawn(M, Q, len(M) // 3 + 4)
    ]
    logsumexp, means, outer = (torch.stack(each) for each in zip(*sums, strict=True))
    p, matrix = means.mean(0), Q.dense().requires_grad_()
    known = means.std(0) < 0.02 * len(means) ** 0.5 * p
    loss = wg.expected_cross_entropy(M, matrix, torch.tensor(0))
    gradient, expected = torch.autograd.grad(loss, matrix)[0], (p.diag() - outer.mean(0)) / 2
    found = wg.class_probabilities(M, matrix.detach(), "softmax")
    errors = [
        (loss.detach() - logsumexp.mean() + M[0]).abs(),
        (found / p).log().where(known, 0).abs().max(),
        (gradient - expected).norm() / expected.norm(),
    ]
    return torch.stack(errors)


def full(_: argparse.Namespace) -> Iterator[Record]:
    """The worst of six rows, whose shared noise has the rank 2, 8 or that of the classes."""
    torch.manual_seed(0)
    for classes, variance in cases(itertools.product((3, 10, 100), (1, 9, 25))):
        rows = [logits(classes, rank, variance) for rank in cases((2, 8, classes) * 2)]
        worst = torch.stack([errors_of_full(*row) for row in rows]).amax(0)
        errors = zip(("loss", "log_p", "gradient"), worst.tolist(), strict=True)
        yield {"classes": classes, "variance": variance} | {k: round(e, 4) for k, e in errors}


def low_rank(_: argparse.Namespace) -> Iterator[Record]:
    """The mean of three rows at rank 32. The excess log loss is the KL from the draws' softmax."""
    torch.manual_seed(0)
    for classes, variance in cases(itertools.product((1000, 50_257), (1, 4, 9))):
        errors = []
        for M, Q in cases(logits(classes, 32, variance) for _ in range(3)):
            batches = classes // 40
            p, logsumexp = torch.zeros_like(M), 0.0
            for F in drawn(M, Q, batches):
                p += F.softmax(1).mean(0) / (2 * batches)
                logsumexp += float(F.logsumexp(1).mean()) / (2 * batches)
            excess = (p * (p / wg.class_probabilities(M, Q, "softmax")).log()).sum()
            loss = wg.expected_cross_entropy(M, Q, torch.tensor(0))
            errors.append(torch.stack([(loss - logsumexp + M[0]).abs(), excess]))
        means = zip(("loss", "excess_log_loss"), torch.stack(errors).mean(0).tolist(), strict=True)
        yield {"classes": classes, "variance": variance} | {k: round(e, 4) for k, e in means}


def main() -> None:
    parts = {"time": time, "full": full, "low-rank": low_rank}
    run_parts(argparse.ArgumentParser(description=__doc__), parts, "runs/softmax.json")


if __name__ == "__main__":
    main()
