"""Weights, warnings, limits, checkpoints, and what a failure leaves."""

import copy
import functools
import math
import warnings

import pytest
import torch
from tasks import blobs
from torch.utils.data import DataLoader, Dataset, TensorDataset

import widegauss as wg
from widegauss.data.rounded import rounded_location, rounded_scale

pytestmark = pytest.mark.filterwarnings("ignore::widegauss.TrainingWarning")
X, Y = blobs(200)
QUICK = {"epochs": 2, "lr": 0.05, "batch_size": 50, "progress": False}


def fitted(*data, **options):
    net = wg.WideNet(6, 16, 3)
    wg.fit(net, *(data or (X, Y)), **{**QUICK, **options})
    return net.weights()[0]


def test_balanced_weights_rescue_a_rare_class_and_the_bound_stays_plain():
    x = torch.randn(3000, 2, generator=torch.Generator().manual_seed(0))
    y = (torch.arange(3000) < 150).long()
    x[:150] += 0.8
    missed = []
    for weight in (None, "balanced"):
        net = wg.WideNet(2, 16, 2, bias=True, prior_std=0.3)
        wg.fit(net, x, y, class_weight=weight, epochs=4, lr=0.05, progress=False)
        cert = wg.certify(net, x, y, passes=4, seed=0)
        assert cert.empirical_risk == wg.evaluate(net, x, y, passes=4, seed=0)
        missed.append(cert.class_errors[1])
    assert missed[0] > 0.85 and missed[1] < 0.45


def test_the_ways_to_give_weights_agree():
    expected = fitted(sample_weight=torch.tensor([1.0, 4, 1])[Y].numpy() * 7)
    for options in ({"class_weight": {1: 4}}, {"class_weight": [2, 8, 2]}):
        torch.testing.assert_close(fitted(**options), expected)
    torch.testing.assert_close(fitted(sample_weight=[3] * 200), fitted())
    loader = DataLoader(TensorDataset(X, Y), 50)
    assert not torch.allclose(fitted(loader, class_weight={1: 4}), fitted(loader))


def test_a_row_of_weight_zero_does_not_steer():
    weights, other = (torch.arange(200) >= 50).float(), torch.cat([(Y[:50] + 1) % 3, Y[50:]])
    assert torch.equal(fitted(X, other, sample_weight=weights), fitted(sample_weight=weights))


def test_a_priors_weights_come_from_its_own_rows_and_all_held_out_rows_count():
    def prior(y, weights):
        net = wg.WideNet(6, 16, 3)
        rest = wg.learn_prior(net, X, y, class_weight="balanced", sample_weight=weights, **QUICK)
        return net.weights()[0], (X[:, None] == rest.spread(100)[0]).all(2).any(1)

    expected, held = prior(Y, torch.arange(200))
    assert torch.equal(
        prior(Y.masked_fill(held, 0), torch.arange(200).masked_fill(held, 0))[0], expected
    )
    weighted = {**QUICK, "sample_weight": torch.arange(200) % 2}
    result = wg.learn_and_certify(
        wg.WideNet(6, 8, 3), X, Y, prior=weighted, posterior=weighted, passes=1
    )
    assert result.certificate.examples == 100


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sample_weight": [1] * 5}, "each of the 200 rows"),
        ({"sample_weight": [-1] * 200}, "negative"),
        ({"sample_weight": [0] * 200}, "weight of zero"),
        ({"class_weight": {3: 1}}, "class in class_weight is 3"),
        ({"class_weight": [1, math.nan, 1]}, "NaN"),
        ({"class_weight": "balance"}, "Did you mean 'balanced'"),
        ({"covariance": "diag"}, "covariance is 'diag'"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        fitted(**options)


def test_many_classes_train_on_the_diagonal_and_nothing_is_of_size_q_squared():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            for each in result if isinstance(result, tuple | list) else [result]:
                self.size = max(self.size, each.numel() if torch.is_tensor(each) else 0)
            return result

    net, x, y = wg.WideNet(6, 8, 300), X[:20], Y[:20]
    with Largest() as largest:
        wg.fit(net, x, y, epochs=3, progress=False)
        net.predict(x, rule="mean")
    assert 0 < largest.size < 300**2
    with Largest() as largest:
        wg.fit(net, x[:2], y[:2], epochs=1, covariance="full", points=1, progress=False)
    assert largest.size >= 300**2


def test_the_diagonal_certifies_as_well_as_the_full_form():
    (x, y), bounds = blobs(2000, 6), []
    for covariance in ("full", "diagonal"):
        net = wg.WideNet(6, 64, 6)
        wg.fit(net, x, y, covariance=covariance, epochs=4, lr=0.05, batch_size=100, progress=False)
        bounds.append(wg.certify(net, x, y, passes=20, seed=0).bound)
    assert bounds[0] != bounds[1] == pytest.approx(bounds[0], abs=0.01)


def test_fit_warns_of_inputs_far_from_unit_scale_and_of_a_useless_result():
    for scale in (300, 1e-3):
        with pytest.warns(wg.TrainingWarning, match="far from the unit scale"):
            fitted(X * scale, Y)
    with pytest.warns(wg.TrainingWarning, match="worse than the 5.0% of always guessing"):
        fitted(X, (torch.arange(200) < 10).long(), lr=1e-6)
    with warnings.catch_warnings(action="error", category=wg.TrainingWarning):
        fitted(epochs=5)
        wg.learn_prior(
            wg.WideNet(6, 16, 3), X * 300, Y, standardize=True, **{**QUICK, "epochs": 15}
        )


@pytest.mark.parametrize(
    "call",
    [
        lambda net: wg.WideNet(6, 8, 10**7),
        lambda net: wg.WideNet(6, 8, 1e7),
        lambda net: wg.WideNet(6, [8, 10**12], 3),
        lambda net: wg.nn.GaussianLinear(6, 10**12),
        lambda net: wg.fit(net, X, Y, epochs=10**12),
        lambda net: wg.learn_prior(net, X, Y, epochs=1e12),
        lambda net: wg.certify(net, X, Y, passes=10**15),
        lambda net: wg.evaluate(net, X, Y, passes=10**15),
        lambda net: wg.certify_single(net, X, Y, candidates=10**12),
        lambda net: wg.learn_and_certify(net, X, Y, passes=10**15),
        lambda net: wg.learn_and_certify(net, X, Y, posterior={"epochs": 10**12}),
        lambda net: net.sample(X, draws=10**12),
        lambda net: net.sample(X.repeat(100, 1), draws=10**9),
        lambda net: net.predict(X, rule="vote", draws=10**12),
        lambda net: wg.diagnostics.gaussian_distance(net, X, draws=10**12),
    ],
)
def test_a_size_past_the_limit_is_refused_before_any_training(call):
    net = wg.WideNet(6, 8, 3)
    with pytest.raises((ValueError, MemoryError), match=r"the limit is|GiB"):
        call(net)
    torch.testing.assert_close(net.state_dict(), wg.WideNet(6, 8, 3).state_dict())


def noise(batch, size=0.1):
    return batch + size * torch.randn_like(batch)


def noise_of(size):
    return lambda batch: noise(batch, size)


def loader(y=Y, **options):
    return DataLoader(TensorDataset(X, y), 50, **options)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"y": Y.roll(1)}),
        ({}, {"x": X.flip(0), "y": Y.flip(0)}),
        ({"x": X.double()}, {"x": X.double() + 1e-12}),
        ({}, {"class_weight": {0: 2}}),
        ({}, {"covariance": "diagonal"}),
        ({}, {"augment": noise}),
        ({"augment": noise_of(0.1)}, {"augment": noise_of(0.2)}),
        ({"augment": lambda x: x * 2}, {"augment": lambda x: x * 3}),
        (
            {"augment": functools.partial(noise, size=1)},
            {"augment": functools.partial(noise, size=2)},
        ),
        ({"augment": torch.nn.Dropout(0.1)}, {"augment": torch.nn.Dropout(0.2)}),
        ({"x": loader(), "y": None}, {"x": loader(Y.roll(1)), "y": None}),
        ({"x": loader(), "y": None}, {"x": loader(shuffle=True), "y": None}),
    ],
)
def test_a_checkpoint_resumes_only_the_same_run(first, second, tmp_path):
    def run(changes):
        options = {"x": X, "y": Y, **QUICK, "checkpoint": tmp_path / "state", **changes}
        return wg.fit(wg.WideNet(6, 8, 3), **options)

    assert run(first) == run(first)
    with pytest.raises(ValueError, match="differs in"):
        run(second)


def test_a_learn_prior_that_fails_part_of_the_way_changes_nothing():
    net, calls = wg.WideNet(6, 8, 3, learn_std=True), iter(range(3))
    before = copy.deepcopy(net.state_dict())

    def stop(batch):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return batch

    with pytest.raises(KeyboardInterrupt):
        wg.learn_prior(net, X, Y, standardize=True, augment=stop, **QUICK)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert len(wg.learn_prior(net, X, Y, **QUICK)) == 100


def test_the_scaler_streams_and_is_that_of_all_the_priors_rows():
    import weakref

    x = torch.randn(5000, 6, generator=torch.Generator().manual_seed(0)).double() + 1e6
    x[:, 5], x[:, 4] = 0.1, torch.arange(5000) % 500 == 0
    live, most = weakref.WeakSet(), 0

    class Lazy(Dataset):
        def __len__(self):
            return len(x)

        def __getitem__(self, i):
            return x[i], i % 3

    class Watched(wg.WideNet):
        def prepare(self, batch):
            nonlocal most
            live.add(batch := super().prepare(batch))
            most = max(most, sum(map(len, live)))
            return batch

    net = Watched(6, 4, 3).double()
    rest = wg.learn_prior(net, Lazy(), share=0.9, standardize=True, epochs=0).spread(500)[0]
    seen = x[~torch.isin(x[:, 0], rest[:, 0])]
    reach = (seen - seen.mean(0)).abs().amax(0) / 3
    scales = [
        *map(rounded_scale, torch.maximum(seen.std(0, correction=0), reach)[:5].tolist()),
        1.0,
    ]
    shifts = [*map(rounded_location, seen.mean(0).tolist(), scales[:5]), seen[0, 5].item()]
    torch.testing.assert_close(
        (net.scaler.shift.tolist(), net.scaler.scale.tolist()), (shifts, scales)
    )
    assert 0 < most <= 2048
