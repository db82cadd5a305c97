"""The paper's toy task: Gaussian clusters in R^4, projected to the unit sphere."""

import torch
from torch import Tensor

# The paper gives no centres, so these are ours.
CENTRES = torch.tensor([[2.0, 0, 0, 0], [-1, 1.7, 0, 0], [-1, -1.7, 0, 0]])
SPREAD = 0.6


def clusters(count: int, classes: int = 3, seed: int = 0) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(classes, (count,), generator=generator)
    x = CENTRES[y] + SPREAD * torch.randn(count, 4, generator=generator)
    return x / x.norm(dim=1, keepdim=True), y
