import pytest
import torch
from tasks import blobs, small_cnn, trained
from torch import nn

import widegauss as wg
from widegauss.audit.overlap import holds_copies
from widegauss.data.examples import as_examples

pytestmark = pytest.mark.filterwarnings("ignore::widegauss.RedrawWarning")
QUICK = {"epochs": 3, "lr": 0.05, "batch_size": 50, "progress": False}


def rows(examples):
    return examples.fetch(torch.arange(len(examples)))


def quick(net, *examples, **options):
    return wg.certify(net, *examples, passes=4, seed=0, **options)


@pytest.fixture(scope="module")
def learned():
    x, y = blobs()
    net = wg.WideNet(6, 32, 3, prior_std=0.2)
    return (
        net,
        x * 100 + 7,
        y,
        wg.learn_prior(net, x * 100 + 7, y, share=0.4, standardize=True, **QUICK),
    )


def test_the_prior_and_its_scaler_owe_nothing_to_the_held_out_rows(learned):
    net, x, y, held_out = learned
    held = (x[:, None] == rows(held_out)[0]).all(2).any(1)
    twin = wg.WideNet(6, 32, 3, prior_std=0.2)
    wg.learn_prior(
        twin,
        torch.where(held[:, None], -x, x),
        torch.where(held, 0, y),
        share=0.4,
        standardize=True,
        **QUICK,
    )
    assert held.sum() == 180 and net.kl() == 0
    torch.testing.assert_close(
        (twin.weights(), twin.scaler.state_dict()), (net.weights(), net.scaler.state_dict())
    )
    assert ((net.scaler.shift - x[~held].mean(0)).abs() <= net.scaler.scale / 64).all()
    assert wg.evaluate(net, held_out, passes=4, seed=0) < 0.2


def test_the_model_remembers_its_rows_in_any_order_and_through_saving(learned, tmp_path):
    net, x, y, held_out = learned
    wg.save(net, tmp_path / "net")
    twin = wg.WideNet(6, 32, 3)
    twin.load_state_dict(net.state_dict())
    order = torch.randperm(300)
    for model in (net, wg.load(tmp_path / "net"), twin):
        whole, part = quick(model, x, y), quick(model, held_out)
        assert (whole.examples, whole.excluded, part.examples, part.excluded) == (180, 120, 180, 0)
        assert whole.errors == part.errors
        assert quick(model, x[order].double().numpy(), y[order]).examples == 180


def test_any_other_overlap_is_refused(learned):
    net, x, y, _ = learned
    fresh = blobs(50, seed=1)
    for examples in (
        (x[:-1], y[:-1]),
        (x, (y + 1) % 3),
        (torch.cat([x, fresh[0]]), torch.cat([y, fresh[1]])),
    ):
        with pytest.raises(ValueError, match="overlap"):
            quick(net, *examples)
    assert quick(net, *fresh, fresh=True).examples == 50


def test_independent_duplicates_still_count():
    """One common input has a noisy label. Dropping rows by content would hide the noise."""
    x, y = blobs(400)
    x[:360] = x[0]
    net = wg.WideNet(6, 16, 3)
    held_out = wg.learn_prior(net, x, y, **QUICK)
    for examples in ((x, y), (held_out,)):
        cert = quick(net, *examples)
        assert cert.examples == 200 and cert.bound > 0.6
    held_x, held_y = rows(held_out)
    rare = (held_x != x[0]).any(1)
    with pytest.raises(ValueError, match="dropping rows by content"):
        quick(net, held_x[rare], held_y[rare])

    seen, rest = (x[:200], y[:200]), (x[200:], y[200:])
    with pytest.raises(ValueError, match="held_out"):
        quick(wg.stochastic(small_cnn(), seen=seen), *rest)
    told = wg.stochastic(small_cnn(), seen=seen, held_out=rest)
    assert quick(told, *rest).examples == quick(told, x, y).examples == 200


def test_weights_that_saw_everything_certify_nothing():
    x, y = blobs()
    with pytest.raises(ValueError, match="saw every one"):
        quick(wg.stochastic(small_cnn(), seen=(x, y)), x, y)


def test_a_learned_prior_cannot_leave_its_record_behind(learned):
    net, x, y, _ = learned
    fresh, other = (wg.WideNet(6, 32, 3, prior_std=0.2) for _ in range(2))
    wg.learn_prior(other, x, y, share=0.4, seed=1, **QUICK)
    for target in (fresh, other):
        target.head.load_state_dict(net.head.state_dict())
    rebuilt = wg.nn.DeepNet(nn.Sequential(), net.head, seen=None)
    for part in (net.head, nn.Sequential(nn.Flatten(), net.head), rebuilt, fresh, other):
        with pytest.raises(ValueError, match="records which rows it saw"):
            quick(part, x, y)


@pytest.mark.parametrize(
    "alter", [torch.Tensor.half, lambda x: x / 255, lambda x: x.nextafter(x + 1), lambda x: x + 0.5]
)
def test_altered_copies_of_the_seen_rows_are_refused(learned, alter, tmp_path):
    net, x, y, held_out = learned
    wg.save(net, tmp_path / "model")
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    with pytest.raises(ValueError, match=r"nothing shows.*fresh=True"):
        quick(wg.load(tmp_path / "model"), alter(x)[order], y[order])
    rest, labels = rows(held_out)
    assert quick(net, alter(rest), labels, fresh=True).examples == len(rest)


@pytest.mark.parametrize("features", [1, 2, 3, 50])
@pytest.mark.parametrize("count", [1, 2, 64, 3000])
def test_an_independent_sample_is_not_taken_for_copies(features, count):
    generator = torch.Generator().manual_seed(0)
    for _ in range(10):
        x, y = (
            torch.randn(64 + count, features, generator=generator),
            torch.zeros(64 + count).long(),
        )
        net = wg.stochastic(nn.Linear(features, 2), seen=(x[:64], y[:64]))
        assert len(net.prior.count(as_examples(x[64:], y[64:]), fresh=True).examples) == count
        assert not holds_copies(as_examples(x[64:], y[64:]), as_examples(x[:64], y[:64]))


def test_converted_weights_cannot_leave_their_record_behind():
    x, y = blobs()
    net = wg.stochastic(small_cnn(), seen=(x[:100], y[:100]))
    assert quick(net, x, y).examples == len(x) - 100
    with pytest.raises(ValueError, match="records which rows it saw"):
        quick(net.head, net.body(x), y)
    same = wg.nn.DeepNet(net.body, net.head, seen=(x[:100].flip(0), y[:100].flip(0)))
    assert quick(same, x, y).examples == len(x) - 100


def test_a_trained_network_cannot_become_a_prior(learned):
    net, x, y = trained(epochs=1)
    with pytest.raises(ValueError, match="has been trained"):
        wg.learn_prior(net, x, y)
    with pytest.raises(ValueError, match="already been learned"):
        wg.learn_prior(learned[0], x, y)


def test_one_call_learns_trains_and_certifies():
    x, y = blobs(600)
    net = wg.stochastic(small_cnn(), seen=None)
    result = wg.learn_and_certify(
        net, x, y, prior=QUICK, posterior={"epochs": 1, "progress": False}, passes=8
    )
    assert result.certificate.examples == 300 and result.certificate.kl > 0
    assert wg.evaluate(net, *blobs(500, seed=1), passes=2) < result.certificate.bound < 0.4


def test_a_search_keeps_the_best_and_pays_for_all(tmp_path):
    x, y = blobs()
    candidates = [{"prior_std": 1e-3}, {"prior_std": 0.5}, {"prior_std": 1e-2}]
    result = wg.search_priors(
        lambda **prior: wg.WideNet(6, 16, 3, **prior),
        candidates,
        x,
        y,
        posterior=QUICK,
        prior_choices=5,
        passes=4,
    )
    assert (
        result.net.settings()["prior_std"] == [0.5, 0.5] and result.certificate.prior_choices == 15
    )
    wg.save(result.net, tmp_path / "net")
    assert quick(wg.load(tmp_path / "net"), x, y).prior_choices == 15
