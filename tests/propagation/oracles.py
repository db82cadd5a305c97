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


def gradient_times(factor):
    """The identity, with a backward pass that multiplies the gradient by `factor`."""

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return factor * grad

    return Scaled.apply


def uneven_stds(model, scale):
    """A different deviation for each weight, so that a misplaced one shows."""
    return {name: scale * (0.5 + torch.rand_like(p)) for name, p in model.named_parameters()}


def root_of(noise, shape):
    """[elements, n] for the noise's own normals, and [elements, k] for the shared ones."""
    like = noise.std if isinstance(noise, wg.Kronecker) else noise.columns
    if isinstance(noise, wg.Factor):
        own = (like.new_ones(shape) * noise.std).flatten().diag()
        return own, noise.columns.reshape(len(like), -1).T
    sizes = shape[0], shape[1:].numel()
    left, right = (
        torch.eye(size).to(like) if side is None else side
        for side, size in zip((noise.left, noise.right), sizes, strict=True)
    )
    std = noise.std.expand(left.shape[1], right.shape[1])
    return torch.kron(left.contiguous(), right.contiguous()) * std.flatten(), None


def scaled_jacobian(model, x, weight_std, input_std=None, outputs=lambda result: result):
    """The plain outputs, and their Jacobian by the standard normals behind the noise, from one
    backward pass for each output."""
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
        scaled, shared = [], []
        for gradient, (_, std) in zip(gradients, sources, strict=True):
            if isinstance(std, wg.Kronecker | wg.Factor):
                own, columns = root_of(std, gradient.shape)
                scaled.append(gradient.flatten() @ own)
                shared += [] if columns is None else [gradient.flatten() @ columns]
            else:
                scaled.append((gradient * std).flatten())
        rows.append(torch.cat(scaled + [sum(shared)] * bool(shared)))
    return M.detach(), torch.stack(rows).view(len(M), M[0].numel(), -1)


def linearised(*arguments, **options):
    """The plain outputs and J Σ J^T."""
    M, J = scaled_jacobian(*arguments, **options)
    return M, J @ J.mT


def relative_error(found, expected):
    """The largest over the examples."""
    found, expected = found.detach().flatten(1), expected.flatten(1)
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())


def assert_linearises(model, x, *, noisy_input=True, outputs=None, scale=1e-9):
    """Under tiny noise every rule must agree with the Jacobian. The model is in float64."""
    stds, input_std = uneven_stds(model, scale), None
    if noisy_input:
        input_std = scale * (0.5 + torch.rand_like(x))
    with torch.no_grad():
        M, Q = closed_form(model, x, stds, input_std, outputs=outputs)
        linear = closed_form(model, x, stds, input_std, outputs=outputs, method="linear")[1]
        joint = closed_form(model, x, stds, input_std, outputs=outputs, joint=True)[1]
    plain, J = scaled_jacobian(model, x, stds, input_std, outputs or (lambda result: result))
    expected, J = J @ J.mT, J.flatten(0, 1)
    assert expected.abs().amax((1, 2)).min() > 0
    torch.testing.assert_close(M, plain, rtol=1e-6, atol=1e-6)
    assert relative_error(Q, expected) < 1e-6
    assert relative_error(linear, expected) < 1e-6
    assert relative_error(joint[None], (J @ J.T)[None]) < 1e-6


def sampled(model, x, weight_std, input_std, draws):
    """[draws, rows, q] of the real model, all at once under vmap."""

    def noisy(mean, std):
        return mean + std * torch.randn(draws, *mean.shape, dtype=mean.dtype, device=mean.device)

    parameters = dict(model.named_parameters())
    state = {name: noisy(parameters[name].detach(), std) for name, std in weight_std.items()}
    with torch.no_grad():
        call = torch.vmap(lambda s, x: functional_call(model, s, x), randomness="different")
        return call(state, noisy(x, input_std))
