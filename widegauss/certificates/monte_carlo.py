"""The empirical risk, from draws of the real network: a fresh one for every example and pass."""

import math
import secrets

import torch

from widegauss._utils.progress import progress_bar
from widegauss._utils.ranks import Ranks
from widegauss.data.examples import Examples
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import Network
from widegauss.ops.sampling import Draws
from widegauss.reference.arguments import seed_tensor

_PILOT_DRAWS = 16384
_MOST_WORK = 4e10  # normals drawn; some tens of seconds on two cores


def fresh_seed(net: Network, ranks: Ranks) -> int:
    """From the operating system, and the same on every process."""
    return net.shards.gather(ranks.gather(secrets.randbits(63))[0])[0]


def count_errors(
    net: Network, examples: Examples, passes: int, seed: int, ranks: Ranks, progress: bool = False
) -> int:
    """Errors among passes * len(examples) independent draws.

    A draw is right only if its class leads by more than rounding could explain.
    """
    bits, errors, broken = seed_tensor(seed, net.device), 0, False
    share = ranks.share(len(examples))
    with progress_bar(
        "certifying", len(share), progress and ranks.rank + net.shards.rank == 0
    ) as report:
        for first, x, y in examples.batches(net.batch_rows(), ranks.rank, ranks.size):
            label = y.to(net.device)[:, None, None]
            for outputs, slack in net.draw(net.place(x), Draws(bits, passes, first)):
                own = label.expand(-1, outputs.shape[1], 1)
                lead = outputs.gather(2, own)[..., 0] - outputs.scatter(2, own, -math.inf).amax(2)
                errors += int((~(lead > slack)).sum())
                broken |= not torch.stack(outputs.aminmax()).isfinite().all()
            report(first + len(x) - share.start, "")
    if any(ranks.gather(broken)):
        raise FloatingPointError("the network's outputs hold NaN or infinity")
    return sum(ranks.gather(errors))


def normals_per_draw(net: Network) -> int:
    """At most this many."""
    below = 0 if net.body is None else sum(tensor.mean.numel() for tensor in gaussians(net.body))
    return below + round(net.head.output.weight.scale**-2) + net.out_features


def tail_allowance(net: Network) -> float:
    """A normal's radius comes from 32 bits, which cuts off a tail of probability 2^-32."""
    return normals_per_draw(net) * 2.0**-32


def pilot_risk(net: Network, examples: Examples, seed: int, ranks: Ranks) -> float:
    """A rough risk, from draws under another key than `seed`, which no certificate counts."""
    some = examples.subset(torch.arange(0, len(examples), -(-len(examples) * 4 // _PILOT_DRAWS)))
    passes = 4 * max(1, _PILOT_DRAWS // (4 * len(some)))
    return count_errors(net, some, passes, seed ^ 2**63, ranks) / (passes * len(some))


def most_passes(net: Network, examples: int) -> int:
    return max(4, int(_MOST_WORK / (examples * max(normals_per_draw(net), 256))))
