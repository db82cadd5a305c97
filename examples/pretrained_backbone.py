"""Certifies a wide head on a frozen ResNet-18 from Hugging Face, on scikit-learn's digits.

The backbone was trained on ImageNet, which has none of these images, so it costs no KL and no
rows. Needs the `examples` extra.
"""

import timm
import torch
from sklearn.datasets import load_digits
from torch import nn

import widegauss as wg

digits = load_digits()
x = (torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1).expand(-1, 3, -1, -1)
y = torch.tensor(digits.target)
test = torch.arange(len(y)) % 6 == 5

backbone = nn.Sequential(
    nn.Upsample(size=64, mode="bilinear"),
    timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0),
    nn.LayerNorm(512, elementwise_affine=False),  # the head expects a mean square near 1
)
head = wg.nn.GaussianHead(512, 512, 10, prior_std=0.1, prior_mean_scale=(1.0, 0.0))
net = wg.stochastic(backbone, seen=None, freeze=True, head=head)

result = wg.learn_and_certify(
    net,
    x[~test],
    y[~test],
    prior={"epochs": 30, "lr": 0.05, "batch_size": 32},
    posterior={"epochs": 10},
    prior_choices=256,  # allows for the choice of backbone, image size and head
    mc_error=0.002,
)
print(result.certificate)
print(f"Test error: {wg.evaluate(net, x[test], y[test]):.4f}")
