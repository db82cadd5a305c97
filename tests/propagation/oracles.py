"""What `propagate` is compared with, in plain torch."""

import functools

import torch
from torch import nn
from torch.func import functional_call

import widegauss as wg

closed_form = functools.partial(wg.propagate, draws=0)


class Model(nn.Module):
    """`function(self, *args)` as a module with the given parameters and submodules."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            is_tensor = isinstance(member, torch.Tensor)
            setattr(self, name, nn.Parameter(member) if is_tensor else member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def uneven_stds(model, scale):
    """A different deviation for each weight, so that a misplaced one shows."""
    return {name: scale * (0.5 + torch.rand_like(p)) for name, p in model.named_parameters()}


def linearised(model, x, weight_std, input_std=None, outputs=lambda result: result):
    """The plain outputs and J diag(std^2) J^T, from one backward pass for each output."""
    state = {name: p.detach().clone().requires_grad_() for name, p in model.named_parameters()}
    sources = [(state[name], std) for name, std in weight_std.items()]
    if input_std is not None:
        sources.append((x := x.clone().requires_grad_(), input_std))
    args, kwargs = (
        ((), x) if isinstance(x, dict) else (x if isinstance(x, tuple) else x.clone(), {})
    )
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.train()  # or cuDNN has no backward pass
    M = outputs(functional_call(model, state, args, kwargs))
    rows = []
    for output in M.flatten():
        leaves = [leaf for leaf, _ in sources]
        gradients = torch.autograd.grad(output, leaves, retain_graph=True, materialize_grads=True)
        scaled = [(g * std).flatten() for g, (_, std) in zip(gradients, sources, strict=True)]
        rows.append(torch.cat(scaled))
    J = torch.stack(rows).view(*M.shape, -1)
    return M.detach(), J @ J.mT


def assert_linearises(model, x, *, noisy_input=True, outputs=None, scale=1e-9):
    """Under tiny noise every rule must agree with the Jacobian. The model is in float64."""
    stds, input_std = uneven_stds(model, scale), None
    if noisy_input:
        input_std = scale * (0.5 + torch.rand_like(x))
    with torch.no_grad():
        M, Q = closed_form(model, x, stds, input_std, outputs=outputs)
    plain, expected = linearised(model, x, stds, input_std, outputs or (lambda result: result))
    assert expected.abs().amax((1, 2)).min() > 0
    torch.testing.assert_close(M, plain, rtol=1e-6, atol=1e-6)
    assert ((Q - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))).max() < 1e-6


def sampled(model, x, weight_std, input_std, draws):
    """[draws, rows, q] of the real model, all at once under vmap."""

    def noisy(mean, std):
        return mean + std * torch.randn(draws, *mean.shape, dtype=mean.dtype, device=mean.device)

    parameters = dict(model.named_parameters())
    state = {name: noisy(parameters[name].detach(), std) for name, std in weight_std.items()}
    with torch.no_grad():
        call = torch.vmap(lambda s, x: functional_call(model, s, x), randomness="different")
        return call(state, noisy(x, input_std))
