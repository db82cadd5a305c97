"""Each way to a false certificate is refused or accounted for. test_priors.py has the priors'."""

import math
from functools import partial

import pytest
import torch
from tasks import blobs, small_cnn, trained
from torch import nn
from torch.utils import data

import widegauss as wg


@pytest.fixture(scope="module")
def task():
    net, x, y = trained()
    return net, x, y, data.TensorDataset(x, y)


def quick(net, *examples, **options):
    return wg.certify(net, *examples, **{"passes": 4, "seed": 0, **options})


def test_examples_are_counted_whatever_holds_them(task):
    net, x, y, pairs = task
    sources = [
        (x.double().numpy(), y.numpy().astype("uint16")),
        (pairs,),
        (list(zip(x.numpy(), y.tolist(), strict=True)),),
        (data.DataLoader(pairs, 128),),  # its last batch is short
        (data.DataLoader(pairs, 128, shuffle=True, drop_last=True),),
        (data.Subset(pairs, range(100)) + data.Subset(pairs, range(100, 300)),),
    ]
    assert all(quick(net, *source) == quick(net, x, y) for source in sources)
    part = data.DataLoader(pairs, 32, sampler=data.SubsetRandomSampler(range(70)))
    untrained = wg.WideNet(6, 8, 3)
    assert quick(untrained, part) == quick(untrained, x[:70], y[:70])


class Augmented(data.Dataset):
    def __init__(self, pairs):
        self.pairs = pairs

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, i):
        x, y = self.pairs[i]
        return (x.flip(0) if torch.rand(()) < 0.1 else x), y


class Stream(data.IterableDataset):
    def __iter__(self):
        yield torch.ones(6), 0


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            lambda d: data.DataLoader(d, sampler=data.WeightedRandomSampler([1] * 300, 300)),
            "weights examples",
        ),
        (
            lambda d: data.DataLoader(d, sampler=data.RandomSampler(d, replacement=True)),
            "resamples",
        ),
        (lambda d: data.DataLoader(d, sampler=data.RandomSampler(d, num_samples=900)), "resamples"),
        (
            lambda d: data.DataLoader(d, sampler=data.DistributedSampler(d, 7, 0)),
            "DistributedSampler",
        ),
        (lambda d: data.DataLoader(d, sampler=data.SubsetRandomSampler([1, 2, 1])), "repeats rows"),
        (lambda d: data.DataLoader(d, batch_sampler=[[0, 1], [1, 2]]), "batch_sampler"),
        (lambda d: data.DataLoader(d, collate_fn=lambda batch: batch), "collate_fn"),
        (lambda d: data.Subset(d, [299, -1]), "repeats rows"),
        (lambda d: d + data.Subset(d, [4]), "repeats rows"),
        (lambda d: data.DataLoader(Augmented(d)), "augments"),
        (lambda d: data.DataLoader(Stream()), "stream"),
    ],
)
def test_data_that_is_no_independent_sample_is_refused(task, source, cause):
    with pytest.raises(ValueError, match=cause):
        quick(task[0], source(task[3]))


def test_a_choice_of_priors_costs_its_logarithm(task):
    net, x, y, _ = task
    cert = quick(net, x, y, prior_choices=2**2000)
    budget = (cert.kl + 2000 * math.log(2) + math.log(2 * math.sqrt(300) / 0.025)) / 300
    assert cert.bound == pytest.approx(wg.kl_inverse(cert.empirical_upper, budget), abs=1e-12)
    assert cert.bound > quick(net, x, y).bound
    with pytest.raises(ValueError, match="prior_choices is 0"):
        quick(net, x, y, prior_choices=0)


@pytest.mark.parametrize(
    "move",
    [
        lambda net: net.head.hidden.weight.prior_mean.copy_(net.head.hidden.weight.mean),
        lambda net: net.head.output.weight.prior_std.mul_(2),
        lambda net: net.half().float(),
    ],
)
def test_a_prior_moved_by_hand_is_refused_through_saving_too(move, tmp_path):
    net, x, y = trained(epochs=1)
    with torch.no_grad():
        move(net)
    wg.save(net, tmp_path / "net")
    with pytest.raises(ValueError, match="prior was changed"):
        quick(wg.load(tmp_path / "net"), x, y)


def test_deterministic_tensors_that_moved_are_refused():
    x, y = blobs()
    net = wg.stochastic(small_cnn(), seen=None)
    net.body.train()
    net(x)  # the BatchNorm's running mean moves
    with pytest.raises(ValueError, match="KL infinite"):
        quick(net, x, y)
    net = wg.nn.DeepNet(nn.LayerNorm(6), wg.nn.GaussianHead(6, 8, 3), seen=None)
    net.body.weight.data.mul_(1.01)
    with pytest.raises(ValueError, match="KL infinite"):
        quick(net, x, y)
    with pytest.raises(ValueError, match=r"0\.weight is deterministic"):
        quick(nn.Sequential(nn.LayerNorm(6), wg.nn.GaussianHead(6, 8, 3)), x, y)


def test_a_body_that_mixes_examples_is_refused():
    body = nn.BatchNorm1d(6, track_running_stats=False)
    with pytest.raises(ValueError, match="rest of its batch"):
        quick(wg.nn.DeepNet(body, wg.nn.GaussianHead(6, 8, 3), seen=None), *blobs())


def test_autocast_and_reduced_precision_are_switched_off_and_put_back(request):
    seen = []

    class Spy(nn.Module):
        def forward(self, x):
            precisions = (switch.fp32_precision for switch in switches)
            seen.append(
                (torch.is_autocast_enabled("cpu"), torch.backends.cudnn.enabled, *precisions)
            )
            with torch.backends.cudnn.flags(enabled=False):
                return x

    switches = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]
    for switch, setting in zip(switches, ("tf32", "bf16"), strict=True):
        request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
        switch.fp32_precision = setting
    net = wg.nn.DeepNet(Spy(), wg.nn.GaussianHead(6, 8, 3), seen=None)
    with torch.autocast("cpu"):
        quick(net, *blobs())
    assert set(seen) == {(False, False, "ieee", "ieee")}
    assert [switch.fp32_precision for switch in switches] == ["tf32", "bf16"]
    with pytest.raises(TypeError, match="bfloat16"):
        quick(net.bfloat16(), *blobs())


def test_a_lead_that_rounding_could_explain_is_an_error():
    layer = nn.Linear(1, 2, bias=False)
    layer.weight.data = torch.tensor([[1e6 + 0.125], [1e6]])
    net, examples = (
        wg.stochastic(layer, seen=None, prior_std=1e-6),
        (torch.ones(8, 1), torch.zeros(8).long()),
    )
    assert quick(net, *examples).empirical_risk == 1
    assert quick(net.double(), *examples).empirical_risk == 0


@pytest.mark.parametrize(
    ("method", "dtype", "scale"),
    [
        ("monte_carlo", torch.float32, 1e-25),
        ("monte_carlo", torch.float64, 1e-170),
        ("berry_esseen", torch.float64, 1e-170),
    ],
)
@pytest.mark.parametrize("activation", ["relu", "sign"])
def test_noise_that_underflows_does_not_leave_the_mean_network(activation, method, dtype, scale):
    """These networks err alike at any scale of input, but in `dtype` the variances would be 0."""
    net, x, y = trained(activation=activation)
    assert quick(net.to(dtype), x.to(dtype) * scale, y, method=method).empirical_upper == 1


@pytest.mark.parametrize("method", ["monte_carlo", "berry_esseen"])
def test_nan_is_never_a_right_answer(method):
    net, x, y = trained(epochs=1)
    with pytest.raises(FloatingPointError, match="NaN or infinity"):
        quick(net.double(), x.double() * 1e200, y, method=method)
    net.head.output.weight.mean.data[0, 0] = math.nan
    with pytest.raises(ValueError, match="KL is nan"):
        quick(net, x, y, method=method)


def test_the_certificate_says_which_classifier_it_covers(task):
    text = " ".join(str(quick(*task[:3])).split())
    assert "the stochastic network errs" in text and "mean weights is not covered" in text


@pytest.mark.parametrize(
    "options",
    [
        {"delta": 0},
        {"delta": math.nan},
        {"delta_mc": 0},
        {"delta_mc": 1},
        {"delta": 0.6, "delta_mc": 0.5},
    ],
)
def test_a_confidence_that_means_nothing_is_refused(task, options):
    with pytest.raises(ValueError, match="delta"):
        quick(*task[:3], **options)
