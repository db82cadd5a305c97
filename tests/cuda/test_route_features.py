"""Each feature keeps its tensors on one device, and gives on a GPU what it gives on the CPU."""

import copy
from contextlib import nullcontext

import pytest
import tasks
import torch
from loans import loans
from pretend_gpu import GPU, PretendGpu
from torch.utils.data import DataLoader, TensorDataset

import widegauss as wg
from widegauss import native
from widegauss.cli import runs
from widegauss.cli.recipes import read_recipe
from widegauss.sklearn import CertifiedClassifier

pytestmark = pytest.mark.filterwarnings(
    "ignore::widegauss.RedrawWarning", "ignore::widegauss.TrainingWarning"
)
BRIEFLY = {"epochs": 1, "lr": 0.05, "batch_size": 50, "progress": False}


def blobs(*args):
    with torch.device("cpu"):
        return tasks.blobs(*args)


def small_cnn():
    with torch.device("cpu"):
        return tasks.small_cnn()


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


def table_run(device):
    loans(300).to_csv("loans.csv", index=False)
    recipe = read_recipe("table").with_flags(target="state")
    recipe.learned_prior["epochs"] = 1
    run = runs.train_run(recipe, data="loans.csv", device=str(device), progress=False)
    runs.verify_run(run.folder, data="loans.csv", device=str(device), progress=False)
    return runs.predict_run(
        run.folder, "loans.csv", out="labels.csv", device=device, overwrite=True
    )


def estimator(device):
    """It stays on the CPU, whatever the default device."""
    X = loans(200)
    y = X.pop("state")
    model = CertifiedClassifier(epochs=1, width=16, mc_error=0.1, random_state=0).fit(X, y)
    return model.predict(X).shape, model.predict_proba(X).shape, model.predict_stochastic(X).shape


every_feature = pytest.mark.parametrize(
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
        table_run,
        estimator,
    ],
)


@every_feature
def test_a_gpu_gives_what_the_cpu_gives(feature, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cpu = torch.device("cpu")
    with PretendGpu(native.kernels(cpu)) as gpu:
        found = on_cpu(feature(GPU))
    assert gpu.ops or feature is estimator
    torch.testing.assert_close(found, feature(cpu), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("feature", [table_run, estimator])
def test_tables_with_the_gpu_as_the_default_device(feature, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cpu = torch.device("cpu")
    with PretendGpu(native.kernels(cpu)), torch.device(GPU):
        found = feature(GPU)
    assert found == feature(cpu)


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["default device", "fallback"])
@every_feature
def test_on_a_real_gpu(feature, setting, tmp_path, monkeypatch):
    """Its random numbers are not the CPU's, so both runs are on the GPU."""
    monkeypatch.chdir(tmp_path)
    expected = on_cpu(feature(GPU))
    for checkpoint in tmp_path.glob("*.ckpt"):
        checkpoint.unlink()
    if setting == "fallback":
        monkeypatch.setenv("WIDEGAUSS_BACKEND", "reference")
    with torch.device(GPU) if setting == "default device" else nullcontext():
        found = on_cpu(feature(GPU))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def on_cpu(found):
    if isinstance(found, list | tuple):
        return [on_cpu(part) for part in found]
    return found.cpu() if isinstance(found, torch.Tensor) else found
