"""Four small, ordinary classifiers of MNIST's images."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.resnet import BasicBlock

from bench.smoke import sized


def mlp() -> nn.Sequential:
    hidden = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, 10))


def lenet() -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def resnet() -> nn.Sequential:
    """Three of torchvision's residual blocks, with batch norm."""

    def halving(inputs: int, outputs: int) -> BasicBlock:
        shortcut = nn.Sequential(
            nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)
        )
        return BasicBlock(inputs, outputs, 2, shortcut)

    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        *(BasicBlock(16, 16), halving(16, 32), halving(32, 64)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )


class _Transformer(nn.Module):
    """From an image's 16 patches to the features of a class token."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, 7)
        self.token = nn.Parameter(0.2 * torch.randn(1, 1, width))
        self.position = nn.Parameter(0.2 * torch.randn(1, 17, width))
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, **options) for _ in range(2))
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).mT], 1)
        return self.layers(tokens + self.position)[:, 0]


def vit() -> nn.Sequential:
    return nn.Sequential(_Transformer(64), nn.LayerNorm(64), nn.Linear(64, 10))


CLASSIFIERS = {"MLP": mlp, "LeNet": lenet, "ResNet": resnet, "ViT": vit}


def trained(name: str, x: Tensor, y: Tensor) -> nn.Sequential:
    """After 400 steps of 64 images, in evaluation mode."""
    torch.manual_seed(0)
    model, steps = CLASSIFIERS[name]().to(x.device), sized(400, 5)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)
    for rows in torch.randperm(len(x))[: 64 * steps].split(64):
        optimizer.zero_grad()
        functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()
    return model.eval().requires_grad_(False)
