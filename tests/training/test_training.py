import math

import pytest
import torch
from tasks import blobs
from torch.utils.data import DataLoader, Subset, TensorDataset

import widegauss as wg
from widegauss.training.objectives import OBJECTIVES


def test_objectives_match_their_formulas():
    risk, kl, m, delta = 0.1, 300.0, 5000, 0.025
    pen = (kl + math.log(2 * math.sqrt(m) / delta)) / m
    found = {name: wg.Objective(name, examples=m)(risk, kl).item() for name in OBJECTIVES}
    u = found.pop("invkl")
    assert risk * math.log(risk / u) + (1 - risk) * math.log((1 - risk) / (1 - u)) == pytest.approx(
        pen
    )
    assert found == pytest.approx(
        {
            "mcallester": risk + math.sqrt(pen / 2),
            "quadratic": (math.sqrt(risk + pen / 2) + math.sqrt(pen / 2)) ** 2,
            "lambda": (risk + pen / 0.5) / (1 - 0.5 / 2),
            "linear": risk + (kl + math.log(1 / delta) + 1 / 8) / math.sqrt(m),
        }
    )
    assert risk < u < min(found.values())


def test_surrogates():
    assert wg.surrogate_loss(torch.zeros(1, 2), torch.tensor([0])).item() == pytest.approx(1)
    outputs = torch.tensor([[0.0, 0, 0], [-99, 0, 0]])
    assert wg.surrogate_loss(outputs, torch.tensor([0, 0])).tolist() == pytest.approx(
        [math.log(3) / math.log(1e5), 1]
    )


@pytest.mark.parametrize("risk", ["gaussian", "surrogate"])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_learns_with_every_risk(name, risk, device):
    x, y = blobs(4000, classes=2)
    net, objective = wg.WideNet(6, 16, 2).to(device), wg.Objective(name, examples=len(x))
    before = wg.evaluate(net, x, y, passes=2, seed=0)
    history = wg.fit(
        net,
        x,
        y,
        objective=objective,
        risk=risk,
        epochs=2,
        warmup_epochs=0,
        lr=0.1,
        batch_size=200,
        progress=False,
    )
    assert wg.evaluate(net, x, y, passes=2, seed=0) < before - 0.1
    assert history[-1]["kl"] == pytest.approx(net.kl().item(), rel=1e-5)
    assert all(parameter != 0 for parameter in objective.parameters())


def test_no_class_is_lost_and_progress_is_shown(capsys):
    from sklearn.datasets import load_digits

    x, y = map(torch.tensor, load_digits(return_X_y=True))
    net = wg.WideNet(64, 128, 10)
    wg.fit(net, (x - 5) / 6, y, epochs=8)
    right = net.predict((x - 5) / 6, rule="vote", draws=15, seed=0) == y
    assert min(right[y == label].float().mean() for label in range(10)) > 0.5
    assert "training 8/8  risk" in capsys.readouterr().err


def test_sources_of_data_agree_and_the_global_generator_is_left_alone():
    x, y = blobs()
    x[0] = 0  # a blank image
    pairs = TensorDataset(x, y)
    state, weights = torch.get_rng_state(), []
    for source in ((x, y), (x.numpy(), y.numpy()), (pairs,), (Subset(pairs, range(len(x))),)):
        net = wg.WideNet(6, 16, 3)
        wg.fit(net, *source, epochs=2, batch_size=100, progress=False)
        weights.append(net.weights()[0])
    assert all(torch.equal(weights[0], other) for other in weights) and weights[0].isfinite().all()
    assert torch.equal(state, torch.get_rng_state())
    history = wg.fit(net, DataLoader(pairs, 50, shuffle=True), epochs=4, lr=0.05, progress=False)
    assert history[-1]["risk"] < 0.3


def test_resuming_ends_where_an_unbroken_run_does(tmp_path):
    x, y = blobs()

    def run(path, stop=math.inf, **changes):
        calls = 0

        def noise(batch):
            nonlocal calls
            if (calls := calls + 1) > stop:
                raise KeyboardInterrupt
            return batch + 0.1 * torch.randn_like(batch)

        net = wg.WideNet(6, 16, 3, learn_std=True)
        options = {
            "epochs": 4,
            "batch_size": 100,
            "objective": "lambda",
            "progress": False,
            **changes,
        }
        return wg.fit(net, x, y, augment=noise, checkpoint=path, **options), net.state_dict(), calls

    history, weights, _ = run(None)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "state", stop=7)
    with pytest.raises(ValueError, match="differs in: settings"):
        run(tmp_path / "state", lr=0.5)
    resumed, resumed_weights, calls = run(tmp_path / "state")
    assert resumed == history and calls == 6
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)


def test_jitter_moves_each_image_a_little():
    image = torch.zeros(50, 21, 21)
    image[:, 8:13, 8:13] = 1
    moved = wg.Jitter(0.1)(image)
    centres = (moved.sum(1) * torch.arange(21)).sum(1) / moved.sum((1, 2))
    assert 0.3 < centres.std() < 1 and (centres - 10).abs().max() < 1.6


@pytest.mark.parametrize(
    ("spoil", "error", "cause"),
    [
        (lambda x, y: {"x": x.index_fill(0, torch.tensor(299), math.nan)}, ValueError, "NaN"),
        (lambda x, y: {"y": y + 1}, ValueError, "label 3"),
        (lambda x, y: {"y": y - 1}, ValueError, "label -1"),
        (lambda x, y: {"y": y.float()}, TypeError, "must be integers"),
        (lambda x, y: {"y": y[1:]}, ValueError, r"y has shape \(299,\)"),
        (lambda x, y: {"y": None}, TypeError, "y is missing"),
        (lambda x, y: {"x": x[:, :5]}, ValueError, "takes 6 features"),
        (lambda x, y: {"x": x[:0], "y": y[:0]}, ValueError, "no examples"),
        (lambda x, y: {"delta": 1.5}, ValueError, "delta is 1.5"),
    ],
)
@pytest.mark.parametrize("call", [wg.fit, wg.certify])
def test_bad_data_is_refused_before_anything_moves(call, spoil, error, cause):
    x, y = blobs()
    net = wg.WideNet(6, 8, 3)
    with pytest.raises(error, match=cause):
        call(net, **{"x": x, "y": y, **spoil(x, y)})
    assert net.kl() == 0
