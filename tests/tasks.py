"""Small tasks and networks that the tests above the ops share."""

import torch
from torch import nn

import widegauss as wg


def blobs(count=300, classes=3, features=6, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(classes, (count,), generator=generator)
    x = 0.6 * torch.randn(count, features, generator=generator)
    return x + 2 * nn.functional.one_hot(y, features) - 0.3, y


def trained(width=48, classes=3, epochs=4, device="cpu", **options):
    x, y = blobs(classes=classes)
    net = wg.WideNet(6, width, classes, **options).to(device)
    wg.fit(net, x, y, epochs=epochs, lr=0.05, batch_size=50, progress=False)
    return net, x, y


def small_cnn():
    """Takes the six features of `blobs` as a 2 x 3 image."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Unflatten(1, (1, 2, 3)),
        nn.Conv2d(1, 4, 2, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(48, 8),
        nn.Tanh(),
        nn.Linear(8, 16),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(16, 3),
    )


def every_weight_outputs(net, x, draws, seed=0):
    """[draws, rows, q] of a WideNet, drawing every weight with torch's generator."""
    generator = torch.Generator().manual_seed(seed)

    def drawn(mean, std):
        noise = torch.randn(draws, *mean.shape, generator=generator, dtype=torch.float64)
        return mean.detach().cpu() + std.detach().cpu() * noise

    mean0, std0, mean1, std1 = net.weights()
    biases = net.biases()
    shifts = [
        drawn(biases[f"bias_mean{i}"], biases[f"bias_std{i}"])[:, None] if biases else 0
        for i in (0, 1)
    ]
    hidden = net.head.activation(x.double() @ drawn(mean0, std0).mT + shifts[0])
    return hidden @ drawn(mean1, std1).mT + shifts[1]
