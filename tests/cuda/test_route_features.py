"""Each feature keeps its tensors on one device, and gives on a card what it gives on the CPU."""

import copy

import pytest
import torch
from pretend_card import CARD, PretendCard
from tasks import blobs, small_cnn
from torch.utils.data import DataLoader, TensorDataset

import widegauss as wg
from widegauss import native

pytestmark = pytest.mark.filterwarnings(
    "ignore::widegauss.RedrawWarning", "ignore::widegauss.TrainingWarning"
)
BRIEFLY = {"epochs": 1, "lr": 0.05, "batch_size": 50, "progress": False}


def trained(device, width=24, classes=3, model=None, **options):
    x, y = (t.to(device) for t in blobs(100, classes))
    net = wg.WideNet(6, width, classes, **model or {}).to(device)
    wg.fit(net, x, y, **BRIEFLY, **options)
    return net, x, y


def certified(net, x, y, **options):
    """The KL, since the draws are fresh each time. Another device must accept the certificate."""
    certificate = wg.certify(net, x, y, **options)
    wg.verify(certificate, copy.deepcopy(net).cpu(), x.cpu(), y.cpu())
    return certificate.kl


def predictions(device):
    net, x, _ = trained(device)
    classes = [
        net.predict(x, rule=rule, draws=9, seed=1) for rule in ("stochastic", "vote", "mean")
    ]
    return [*classes, net.sample(x, draws=2, seed=1)]


def weighted(device):
    weights = {"class_weight": [1.0, 2.0, 0.5], "sample_weight": torch.linspace(0, 1, 100)}
    return trained(device, **weights)[0].kl()


def berry_esseen(device):
    return certified(*trained(device, 300, 2, {"learn_std": True}), method="berry_esseen")


def several_layers(device):
    return certified(*trained(device, [12, 12], model={"bias": True}), passes=2)


def many_classes(device):
    x, y = (t.to(device) for t in blobs(100, 40, 40))
    net = wg.WideNet(40, 24, 40).to(device)
    wg.fit(net, x, y, **BRIEFLY)
    return certified(net, x, y, passes=2)


def own_module(device):
    x, y = (t.to(device) for t in blobs(100))
    net = wg.stochastic(small_cnn().eval().to(device), seen=None)
    wg.fit(net, x, y, **BRIEFLY)
    return certified(net, x, y, passes=2)


def single_network(device):
    net, x, y = trained(device)
    single = wg.certify_single(net, x, y, candidates=2, by_class=True)
    return single.net(x).shape, single.certificate.bound < 1


def held_out(device):
    x, y = (t.to(device) for t in blobs(100))
    return wg.certify_held_out(small_cnn().eval().to(device), x, y, by_class=True).bound


def loader_and_checkpoint(device):
    net = wg.WideNet(6, 24, 3).to(device)
    batches = DataLoader(TensorDataset(*blobs(100)), batch_size=50)
    for _ in range(2):  # the second call restores
        wg.fit(
            copy.deepcopy(net), batches, epochs=1, progress=False, checkpoint=f"{device.type}.ckpt"
        )
    wg.fit(net, batches, epochs=1, progress=False)
    wg.save(net, "net.safetensors")
    return wg.load("net.safetensors").kl()


def diagnostics(device):
    net, x, _ = trained(device)
    limit, moved = wg.diagnostics.central_limit_bound(net, x), wg.diagnostics.distance_moved(net)
    return limit.proven, moved.twice_kl


@pytest.mark.parametrize(
    "feature",
    [
        predictions,
        weighted,
        berry_esseen,
        several_layers,
        many_classes,
        own_module,
        single_network,
        held_out,
        loader_and_checkpoint,
        diagnostics,
    ],
)
def test_a_card_gives_what_the_cpu_gives(feature, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cpu = torch.device("cpu")
    with PretendCard(native.kernels(cpu)) as card:
        found = on_cpu(feature(CARD))
    assert card.ops
    torch.testing.assert_close(found, feature(cpu), rtol=1e-3, atol=1e-4)


def on_cpu(found):
    if isinstance(found, list | tuple):
        return [on_cpu(part) for part in found]
    return found.cpu() if isinstance(found, torch.Tensor) else found
