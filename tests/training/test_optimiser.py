"""The step of `fit`, against torch's Adam on a loss that holds the KL."""

import copy

import pytest
import torch

import widegauss as wg
from widegauss.training.step import TrainingStep


def start(device, dtype):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(40, 6, generator=generator).to(device, dtype)
    net = wg.WideNet(6, 37, 2, bias=True, learn_std=True, prior_std=0.5).to(device, dtype)
    net.head.hidden.bias.mean.data += 0.3  # frozen away from its prior
    net.head.hidden.bias.mean.requires_grad_(False)
    return net, x, (x[:, 0] > 0).long()


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("name", ["invkl", "lambda", None])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-7)])
def test_it_matches_torchs_adam(name, dtype, tolerance, backend, device, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_BACKEND", backend)
    net, x, y = start(device, dtype)
    objective = name and wg.Objective(name, examples=40).to(device)
    twin, twin_objective = copy.deepcopy((net, objective))
    groups = [(twin.head.hidden, 0.02), (twin.head.output, 0.06)]
    groups += [(twin_objective, 0.005)] * (name == "lambda")
    adam = torch.optim.Adam([{"params": part.parameters(), "lr": lr} for part, lr in groups])
    step = TrainingStep(net, objective, lr=0.04, output_lr_factor=3, points=16)
    for _ in range(12):
        step(x, y, "gaussian", 0.5)
        risk = wg.error_probability(*twin(x), y).mean()
        adam.zero_grad()
        (risk if name is None else twin_objective(risk, twin.kl())).backward()
        adam.step()
    found, expected = (
        [*n.parameters(), *(o.parameters() if o else ())]
        for n, o in [(net, objective), (twin, twin_objective)]
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    assert abs(twin.kl() - start(device, dtype)[0].kl()) > 0.5
    if name is not None:
        assert step.optimiser.kl.item() == pytest.approx(twin.kl().item(), rel=tolerance)


def test_a_graph_that_holds_the_old_weights_notices_a_step(device):
    net, x, y = start(device, torch.float32)
    kl = net.kl()
    TrainingStep(net, None, lr=0.04, output_lr_factor=3, points=16)(x, y, "gaussian", 1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        kl.backward()


@pytest.mark.parametrize("change", ["bfloat16", "transposed"])
def test_parameters_that_the_kernel_cannot_take_still_train(change, device):
    net, x, y = start(device, torch.bfloat16 if change == "bfloat16" else torch.float32)
    if change == "transposed":
        mean = net.head.hidden.weight.mean
        mean.data = mean.data.T.contiguous().T
    step = TrainingStep(net, wg.Objective(examples=4000), lr=0.05, output_lr_factor=3, points=16)
    errors = [step(x, y, "gaussian", 1.0).item() for _ in range(20)]
    assert errors[-1] < errors[0] / 2
    assert step.optimiser.kl.item() == pytest.approx(net.kl().item(), rel=1e-4)
