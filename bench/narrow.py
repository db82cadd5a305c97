"""The Monte Carlo step, on networks so narrow that their risk can be worked out.

The task has a few distinct inputs, each with a noisy label, and two classes. With the sign
activation, the risk at an input is a finite sum over the hidden units' 2^n patterns. With relu and
two units it is a two-dimensional integral.
"""

from collections.abc import Callable

import torch
from torch import Tensor

import widegauss as wg
from widegauss.certificates.inequalities import monte_carlo_upper

INPUTS = torch.tensor([[1.0, 0.2], [0.5, 1.2], [-1.1, 0.4], [-0.3, -1.3]])
CLASS_ONE = torch.tensor([0.9, 0.8, 0.15, 0.1], dtype=torch.float64)  # P(y = 1) at each input
NARROW = [("sign", 2), ("relu", 2), ("sign", 4), ("sign", 8)]


def sample(count: int, seed: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    which = torch.randint(len(INPUTS), (count,), generator=generator)
    return which, (torch.rand(count, generator=generator) < CLASS_ONE[which]).long()


@torch.no_grad()
def chance_of_one(net: wg.WideNet) -> Tensor:
    """P(F_1 > F_0) at each input, from the weights alone. The bias rules out ties."""
    mean0, std0, mean1, std1 = (t.double() for t in net.weights())
    bias = {name: t.double() for name, t in net.biases().items()}
    x = INPUTS.double()
    mu = x @ mean0.T + bias["bias_mean0"]
    sigma = (x.square().sum(1, keepdim=True) * std0**2 + bias["bias_std0"] ** 2).sqrt()
    if net.head.activation.name == "sign":
        phi = torch.cartesian_prod(*[x.new_tensor([-1, 1])] * net.width)
        weight = torch.special.ndtr(phi * (mu / sigma)[:, None]).prod(2)
    else:
        z = torch.cartesian_prod(*[torch.linspace(-5.5, 5.5, 120).double()] * net.width)
        phi = net.head.activation(mu[:, None] + sigma[:, None] * z)
        weight = (-z.square().sum(1) / 2).softmax(0)
    lead = phi @ (mean1[1] - mean1[0]) + bias["bias_mean1"].diff()
    variance = 2 * (phi.square().sum(-1) * std1**2 + bias["bias_std1"] ** 2)
    return (weight * torch.special.ndtr(lead / variance.sqrt())).sum(1)


def risk(chance: Tensor, class_one: Tensor) -> float:
    return float((chance * (1 - class_one) + (1 - chance) * class_one).mean())


def network(activation: str, width: int, prior_std: float = 0.5) -> wg.WideNet:
    return wg.WideNet(2, width, 2, activation=activation, bias=True, prior_std=prior_std)


def certified_upper(net: wg.WideNet, x: Tensor, y: Tensor, delta_mc: float, seed: int) -> float:
    return wg.certify(net, x, y, delta_mc=delta_mc, passes=4, seed=seed).empirical_upper


def shared_noise_upper(net: wg.WideNet, x: Tensor, y: Tensor, delta_mc: float, seed: int) -> float:
    """The mistake: one network for a whole pass, but a count for each example."""
    torch.manual_seed(seed)
    head = net.head
    with torch.no_grad():
        errors = sum(
            int((head.output(head.activation(head.hidden(x))).argmax(1) != y).sum())
            for _ in range(4)
        )
    return monte_carlo_upper(errors, 4 * len(x), delta_mc)


def step_failures(
    upper: Callable[..., float], samples: int, delta_mc: float, examples: int = 500
) -> int:
    """How often `upper` falls below the exact risk on a fixed set of examples."""
    which, y = sample(examples, 0)
    # Noisy networks, whose losses are near fair coins: there the kl bound is nearly tight.
    nets = [network(*shape, prior_std=2.0) for shape in NARROW]
    truths = [risk(chance_of_one(net)[which], y.double()) for net in nets]
    return sum(
        upper(nets[i % len(nets)], INPUTS[which], y, delta_mc, i) < truths[i % len(nets)]
        for i in range(samples)
    )
