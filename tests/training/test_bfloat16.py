"""`fit(precision="bfloat16")`. The kernels emulate instructions that the processor lacks."""

import warnings

import pytest
import torch

import widegauss as wg
from widegauss.cli.recipes import read_recipe
from widegauss.ops import products
from widegauss.training import loop

X = torch.randn(256, 128, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


def fitted(device="cpu", **options):
    net = wg.WideNet(128, 320, 2).to(device)
    history = wg.fit(net, X, Y, epochs=4, batch_size=128, lr=0.01, progress=False, **options)
    return net, history


@pytest.fixture
def has_instructions(request, monkeypatch):
    for module in (loop, products):
        monkeypatch.setattr(module, "has_bfloat16", lambda _: request.param)
    loop._warn_of_no_bfloat16.cache_clear()


@pytest.mark.parametrize("has_instructions", [True], indirect=True)
def test_it_rounds_the_products_and_learns_the_same(has_instructions, device):
    (plain, _), (rounded, _) = fitted(device), fitted(device, precision="bfloat16")
    assert {p.dtype for p in rounded.parameters()} == {torch.float32}
    assert not torch.equal(rounded.weights()[0], plain.weights()[0])
    assert rounded.kl().item() == pytest.approx(plain.kl().item(), rel=0.02)
    assert torch.equal(fitted(device)[0].weights()[0], plain.weights()[0])


@pytest.mark.parametrize("has_instructions", [False], indirect=True)
def test_without_the_instructions_it_says_so_once_and_uses_float32(has_instructions):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nets = [fitted(precision="bfloat16")[0] for _ in range(2)]
    (said,) = [w for w in caught if "no instructions" in str(w.message)]
    assert said.filename == __file__
    assert torch.equal(nets[1].weights()[0], fitted()[0].weights()[0])


@pytest.mark.parametrize("single", [False, True])
def test_a_certificate_never_uses_it(single, device, monkeypatch):
    net = wg.WideNet(128, [128, 128], 2).to(device)
    monkeypatch.setattr(products, "has_bfloat16", lambda _: 1 / 0)
    with torch.autocast(device.type):
        with pytest.raises(ZeroDivisionError):
            net(X.to(device))
        if single:
            wg.certify_single(net, X, Y)
        else:
            wg.certify(net, X, Y, passes=2)


def test_an_unknown_precision():
    with pytest.raises(ValueError, match=r"precision is 'half'.*bfloat16"):
        fitted(precision="half")


def test_a_recipe_has_the_key(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text(read_recipe("digits").text.replace("[fit]", '[fit]\nprecision = "bfloat16"'))
    assert read_recipe(path).fit["precision"] == "bfloat16"
