"""Each error names its cause."""

import pytest
import torch
from op_cases import Random, both

import widegauss as wg
from widegauss import native


def replaced(tensors, index, change):
    return [change(tensor) if i == index else tensor for i, tensor in enumerate(tensors)]


@both
@pytest.mark.parametrize(
    ("index", "change", "error", "message"),
    [
        (0, lambda t: t.tolist(), TypeError, "mean is a list"),
        (0, lambda t: t.long(), TypeError, "mean has dtype torch.int64"),
        (0, lambda t: t[0, 0], ValueError, "mean has no dimensions"),
        (1, lambda t: t[:, :5], ValueError, r"var has shape \(4, 5\).*mean's \(4, 6\)"),
        (1, lambda t: t.float(), TypeError, "var has dtype torch.float32"),
        (1, lambda t: t.to("meta"), ValueError, "var is on meta"),
        (1, lambda t: None, TypeError, "var is a NoneType"),
        (2, lambda t: t.T, ValueError, r"weight_mean has shape \(6, 3\).*\(outputs, 6\)"),
        (2, lambda t: t[:0], ValueError, "at least one output"),
        (3, lambda t: t[:2], ValueError, r"weight_std has shape \(2, 6\).*\(3, 6\)"),
    ],
)
def test_output_moments(ops, index, change, error, message, device):
    with pytest.raises(error, match=message):
        ops.output_moments(*replaced(Random(device).output(4, 6, 3), index, change))


@both
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "cosh"}, "activation is 'cosh'.*relu"),
        ({"activation": 3}, "activation is 3.*relu"),
        ({"covariance": "diag"}, "covariance is 'diag'.*diagonal"),
        ({"bias_mean0": torch.zeros(5, dtype=torch.float64)}, r"bias_mean0 has shape \(5,\)"),
        ({"bias_std1": torch.zeros(6, dtype=torch.float64)}, r"bias_std1 has shape \(6,\)"),
    ],
)
def test_network_options(ops, options, message, device):
    options = {key: v.to(device) if torch.is_tensor(v) else v for key, v in options.items()}
    with pytest.raises(ValueError, match=message):
        ops.network_moments(*Random(device).network(4, 2, 6, 3), **options)


@both
@pytest.mark.parametrize(("index", "named"), [(1, "mean0"), (2, "std0"), (3, "mean1"), (4, "std1")])
def test_network_shapes(ops, index, named, device):
    with pytest.raises(ValueError, match=f"^{named} has shape"):
        ops.network_moments(
            *replaced(Random(device).network(4, 5, 6, 3), index, lambda t: t[:, 1:])
        )


@both
@pytest.mark.parametrize(
    ("index", "change", "error", "message"),
    [
        (0, lambda t: t[:, :1], ValueError, "at least two classes"),
        (1, lambda t: t[:, 0, 1:], ValueError, r"Q has shape \(4, 2\).*\(4, 3\) for its diagonal"),
        (2, lambda t: t[:3], ValueError, r"target has shape \(3,\)"),
        (2, lambda t: t.float(), TypeError, "labels must be integers"),
        (2, lambda t: t.tolist(), TypeError, "target is a list"),
        (2, lambda t: t.to("meta"), ValueError, "target is on meta"),
        (3, lambda t: 0, ValueError, "points is 0"),
        (3, lambda t: 2.5, TypeError, "points is 2.5"),
        (4, lambda t: 2**64, ValueError, "seed is"),
        (4, lambda t: torch.Generator(), TypeError, "seed is"),
        (4, lambda t: torch.zeros(2), TypeError, "seed has dtype"),
    ],
)
def test_error_probability(ops, index, change, error, message, device):
    random = Random(device)
    *tensors, points, seed = replaced(
        [*random.gaussians(4, 3), random.labels(4, 3), 8, 0], index, change
    )
    with pytest.raises(error, match=message):
        ops.error_probability(*tensors, points=points, seed=seed)


@both
def test_a_prior_may_not_enlarge_the_sum(ops, device):
    with pytest.raises(ValueError, match=r"prior_mean has shape \(2, 3\)"):
        ops.gaussian_kl(torch.ones(3, device=device), 1.0, torch.ones(2, 3, device=device), 1.0)


def test_a_slope_must_be_finite():
    with pytest.raises(ValueError, match="slope"):
        wg.LeakyReLU(float("nan"))


@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize("change", [lambda t: t[:, 1:], lambda t: t[0], lambda t: t.float()])
def test_the_bindings_check_a_direct_call(index, change, device):
    tensors = replaced(Random(device).output(4, 6, 3), index, change)
    kernels = native.kernels(tensors[0].device)
    with pytest.raises((ValueError, TypeError), match="must"):
        kernels.output_moments(*tensors, 0, 0.0, False)
