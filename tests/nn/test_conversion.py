"""A converted module is the same function, or it is refused."""

import copy
import types

import pytest
import torch
import torchvision
from tasks import blobs, small_cnn
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import widegauss as wg
from widegauss.features import Affine, FeatureMap
from widegauss.nn.gaussian import gaussians

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::widegauss.TrainingWarning"
)
X, Y = blobs(40)


def mlp(outputs=3, activation=nn.ReLU):
    torch.manual_seed(0)
    hidden = [nn.Linear(6, 6), activation(), nn.Linear(6, 6), activation()]
    return nn.Sequential(*hidden, nn.Linear(6, outputs))


class Custom(nn.Module):
    def __init__(self, function, outputs=3, traceable=True):
        super().__init__()
        self.first, _, self.second, _, self.out = mlp(outputs)
        self.function, self.traceable = function, traceable

    def forward(self, x):
        if not self.traceable:
            len(x)
        return self.function(self, x)


def plain(m, x):
    return m.out(m.second(m.first(x).relu()).relu())


def altered(change, index):
    def make():
        module = mlp()
        change(module if index is None else module[index])
        module(X).sum().backward()  # leaves computed weights on the layers, as training does
        return module

    return make


def tie(module, first, second):
    module[second].weight = module[first].weight
    return module


def stores(m, x):
    m.kept = m.first(x).relu()
    m.calls = getattr(m, "calls", 0) + 1
    return m.out(m.second(m.kept).relu())


CHANGES = {
    "pre_hook": lambda m: m.register_forward_pre_hook(lambda _, args: (-args[0],)),
    "hook": lambda m: m.register_forward_hook(lambda _, args, out: out.flip(1) * 2),
    "kwargs_hook": lambda m: m.register_forward_hook(lambda _, a, k, out: -out, with_kwargs=True),
}
REPARAMETRISATIONS = {
    "hook_reads_weight": lambda m: m.register_forward_hook(lambda m, a, out: out / m.weight.norm()),
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "pruned": lambda m: prune.l1_unstructured(m, "weight", 0.5),
    "new_weight_norm": parametrizations.weight_norm,
    "new_spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
}
FORWARDS = {
    "writes_to_input": lambda m, x: plain(m, x.mul_(2)),
    "log_softmax": lambda m, x: plain(m, x).log_softmax(1),
    "softmax": lambda m, x: functional.softmax(plain(m, x), dim=-1),
    "tuple": lambda m, x: (plain(m, x), x),
    "dictionary": lambda m, x: {"input": x, "logits": plain(m, x)},
    "reads_weight": lambda m, x: plain(m, functional.linear(m.first(x), m.first.weight.T)),
    "reads_weight_alone": lambda m, x: m.out(x @ m.first.weight + m.first.bias),
    "reads_hidden_weight": lambda m, x: plain(m, x @ m.second.weight),
    "reads_dtype": lambda m, x: plain(m, x.to(m.first.weight.dtype)),
    "stores": stores,
}
MODULES = {
    **{
        f"{n}-{i}": (altered(c, i), None) for n, c in CHANGES.items() for i in (None, 0, 1, 2, 3, 4)
    },
    **{f"{n}-{i}": (altered(c, i), None) for n, c in REPARAMETRISATIONS.items() for i in (0, 2, 4)},
    **{f"{n}-traced": (lambda f=f: Custom(f), None) for n, f in FORWARDS.items()},
    **{f"{n}-named": (lambda f=f: Custom(f, traceable=False), "out") for n, f in FORWARDS.items()},
    "object": (lambda: Custom(lambda m, x: types.SimpleNamespace(logits=plain(m, x))), "out"),
    "reads_last_weight": (lambda: Custom(lambda m, x: plain(m, x + m.out.weight[0])), None),
    "tied": (lambda: tie(mlp(), 0, 2), None),
    "tied_to_the_last": (lambda: tie(mlp(6), 0, 4), None),
    "nested_hook": (lambda: nn.Sequential(altered(CHANGES["pre_hook"], None)()), None),
    "named_in_sequence": (lambda: nn.Sequential(*mlp(), nn.LogSoftmax(1)), "4"),
}


def logits(module, x):
    found = module.eval()(x.clone())
    found = found["logits"] if isinstance(found, dict) else getattr(found, "logits", found)
    return found[0] if isinstance(found, tuple) else found


@pytest.mark.parametrize(("make", "head"), MODULES.values(), ids=MODULES)
def test_the_function_is_kept_in_training_sampling_and_a_single_network(make, head):
    module, x = make(), X.clone()
    expected = logits(module, X).detach()
    if not torch.allclose(expected.sum(1), torch.ones(40)):
        expected = expected.softmax(1)
    net = wg.stochastic(module, seen=None, prior_std=1e-6, head=head)
    single = wg.certify_single(net, x, Y, candidates=2, seed=0)
    for found in (net(x)[0], net.sample(x), single.net(x)):
        torch.testing.assert_close(found.softmax(1), expected, atol=1e-4, rtol=0)
    wg.fit(net, x, Y, epochs=1, risk="log", lr=1e-4, batch_size=40, progress=False)
    assert wg.certify(net, x, Y, passes=1).kl > 0 and torch.equal(x, X)
    torch.testing.assert_close(logits(module, X), logits(make(), X))


@pytest.mark.parametrize(
    ("function", "head"),
    [
        (lambda m, x: plain(m, x).softmax(0), None),
        (lambda m, x: plain(m, x) + x[:, :3], "out"),
        (lambda m, x: -plain(m, x), "out"),
        (lambda m, x: plain(m, x + m.out.weight[0]), "out"),
        (lambda m, x: plain(m, x), "second"),
        (lambda m, x: plain(m, functional.dropout(x, 0.5)), None),
        (lambda m, x: plain(m, x * isinstance(m.first, nn.Linear)), "out"),
    ],
)
def test_another_function_is_refused_on_seen_rows_or_on_the_first_met(function, head):
    module, options = Custom(function), {"head": head, "features": FeatureMap(Affine(1, 2))}
    with pytest.raises(ValueError, match="not the same function"):
        wg.stochastic(module, seen=(X, Y), **options)
    net = copy.deepcopy(wg.stochastic(module, seen=None, **options)).double()
    for use in (net, net.predict, lambda x: wg.fit(net, x, Y), lambda x: wg.certify(net, x, Y)):
        with pytest.raises(ValueError, match="not the same function"):
            use(X)


def test_tied_weights_have_one_draw_and_are_paid_for_once():
    def difference(m, x):
        return m.out(m.first(x) - m.second(x))

    module = Custom(difference)
    module.second.weight, module.second.bias = module.first.weight, module.first.bias
    net = wg.stochastic(module, seen=None, prior_std=1.0)
    assert len(list(gaussians(net.body))) == 2
    assert net(X)[1].std(0).max() < 1e-6  # Q is the output bias's alone


def test_a_weight_tied_to_a_frozen_layer_is_frozen():
    module = nn.Sequential(nn.Embedding(6, 6), nn.Linear(6, 6), nn.Flatten(), nn.Linear(12, 3))
    net = wg.stochastic(tie(module, 0, 1), seen=None)
    assert net.body[1].weight is net.body[0].weight and not any(gaussians(net.body))


def test_a_weight_that_a_parent_reads_is_the_drawn_one():
    def unchanged(m, x):
        return m.first(x) - functional.linear(x, m.first.weight, m.first.bias)

    def noisy(m, x):
        return x @ m.first.weight

    for function, varies in ((unchanged, False), (noisy, True)):
        head = wg.nn.GaussianHead(6, 8, 2, prior_std=1e-6)
        net = wg.stochastic(Custom(function), seen=None, prior_std=1.0, head=head)
        assert (net.sample(X[:1].expand(50, 6)).std(0).max() > 0.01) == varies


@pytest.mark.parametrize(
    "read", [lambda layer: layer.weight.mean.detach(), lambda layer: next(layer.parameters())]
)
@pytest.mark.parametrize("certify", [wg.certify, wg.certify_single])
def test_a_posterior_mean_used_without_its_noise_is_refused(read, certify):
    body = Custom(lambda m, x: m.first(x) + x @ read(m.first))
    body.first = wg.nn.GaussianLinear(6, 6)
    with pytest.raises(ValueError, match="without its noise"):
        certify(wg.nn.DeepNet(body, wg.nn.GaussianHead(6, 8, 3), seen=None), X, Y)


@pytest.mark.parametrize(
    ("make", "head"),
    [
        (lambda: mlp(1), None),
        (lambda: nn.Sequential(*mlp(1), nn.Sigmoid()), None),
        (lambda: Custom(lambda m, x: plain(m, x).squeeze(-1), 1), None),
        (lambda: Custom(lambda m, x: torch.sigmoid(plain(m, x)).view(-1), 1), "out"),
    ],
)
def test_one_logit_is_two_classes(make, head):
    net = wg.stochastic(make(), seen=(X, Y), prior_std=1e-6, head=head)
    torch.testing.assert_close(net(X)[0].diff(), mlp(1)(X), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "make", [lambda: mlp(3, nn.Tanh), lambda: Custom(lambda m, x: m.out(m.second(x).tanh()))]
)
def test_other_activations_make_a_wide_head_on_request_only(make):
    assert isinstance(wg.stochastic(make(), seen=(X, Y)).head, wg.nn.LinearHead)
    assert wg.stochastic(make(), seen=(X, Y), wide_head=True).head.activation.name == "tanh"


def test_a_body_with_hooks_is_not_saved_as_if_it_had_none(tmp_path):
    make = altered(CHANGES["pre_hook"], 0)
    wg.save(net := wg.stochastic(make(), seen=None), tmp_path / "net")
    with pytest.raises(ValueError, match="into="):
        wg.load(tmp_path / "net")
    twin = wg.load(tmp_path / "net", into=wg.stochastic(make(), seen=None))
    assert torch.equal(twin.sample(X, seed=0), net.sample(X, seed=0))


def test_one_activation_object_used_twice_survives_saving(tmp_path):
    relu = nn.ReLU()
    layers = [layer if isinstance(layer, nn.Linear) else relu for layer in (*mlp(6), relu, *mlp())]
    wg.save(net := wg.stochastic(nn.Sequential(*layers), seen=None), tmp_path / "net")
    assert torch.equal(wg.load(tmp_path / "net").sample(X, seed=1), net.sample(X, seed=1))


def assert_converts(module, x, expected, labels, **options):
    net = wg.stochastic(module.eval(), seen=None, prior_std=1e-6, **options)
    single = wg.certify_single(net, x, labels, candidates=1, seed=0)
    for found in (net(x)[0], net.sample(x), single.net(x)):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    assert wg.certify(net, x, labels, passes=1).examples == len(labels)
    return net


@pytest.mark.parametrize(
    "make",
    [
        lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=3),
        lambda: torchvision.models.squeezenet1_1(num_classes=3),
        lambda: torchvision.models.VisionTransformer(32, 16, 1, 2, 8, 8, num_classes=3),
        lambda: pytest.importorskip("timm").create_model("test_vit", num_classes=3, img_size=32),
        lambda: pytest.importorskip("timm").create_model("test_convnext", num_classes=3),
    ],
    ids=["shufflenet", "squeezenet", "vit", "timm-vit", "timm-convnext"],
)
def test_image_classifiers(make):
    module, x = make().eval(), torch.randn(3, 3, 32, 32)
    assert_converts(module, x, module(x), Y[:3])


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "gpt2"])
def test_text_classifiers_get_their_masks(family, freeze):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 30}
    config = transformers.AutoConfig.for_model(
        family, **sizes, pad_token_id=0, initializer_range=0.5
    )
    module = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    tokens = torch.randint(1, 30, (6, 7))
    text = {
        "input_ids": tokens,
        "attention_mask": (torch.arange(7) >= torch.arange(6)[:, None]).long(),
    }
    expected = module(**text).logits
    assert not torch.allclose(expected, module(tokens).logits, atol=1e-3)
    net = assert_converts(module, text, expected, Y[:6] % 2, freeze=freeze)
    masked = net(tokens, attention_mask=text["attention_mask"])[0]
    torch.testing.assert_close(masked, expected, atol=1e-4, rtol=1e-3)
    rows = [
        {**{key: t[i].tolist() for key, t in text.items()}, "label": i % 2, "text": ""}
        for i in range(6)
    ]
    wrong = (expected.argmax(1) != torch.arange(6) % 2).sum()
    assert wg.certify_held_out(module, rows).errors == wrong
    assert len(wg.fit(net, rows, epochs=1, progress=False)) == 1


@pytest.mark.parametrize(
    "make", [small_cnn, lambda: nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))]
)
def test_a_converted_module_compiles_whole(make):
    net, x = wg.stochastic(make(), seen=None, prior_std=1e-6), torch.randn(4, 6)
    M, _ = torch.compile(net, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(M, net(x)[0], atol=1e-4, rtol=0)


def noisy_body():
    torch.manual_seed(0)
    hidden = [part for size in (6, 24, 24) for part in (nn.Linear(size, 24), nn.Tanh())]
    module = nn.Sequential(*hidden, nn.Linear(24, 3))
    for layer in module[::2]:
        nn.init.kaiming_normal_(layer.weight)
    return wg.stochastic(module, seen=None, prior_std=0.1), torch.randn(8, 6)


def test_in_evaluation_mode_M_and_Q_hold_the_bodys_noise():
    net, x = noisy_body()
    real = net.sample(x, draws=2000, seed=1)
    covariance = torch.stack([row.T.cov() for row in real])
    assert net(x)[1].norm() < 0.5 * covariance.norm()  # in training, given one draw
    for (M, Q), tolerance in [(net.eval()(x), 0.25), (net.train()(x, draws=300), 0.15)]:
        assert (Q - covariance).norm() < tolerance * covariance.norm()
        assert (M - real.mean(1)).norm() < tolerance * real.std(1).norm()


def test_in_evaluation_mode_a_row_has_the_same_moments_in_any_call():
    net, x = noisy_body()
    M, Q = net.eval()(x)
    alone = net(x[3:4], covariance="diagonal")
    torch.testing.assert_close(alone, (M[3:4], Q[3:4].diagonal(0, 1, 2)))
    assert torch.equal(net.train().predict(x, rule="mean", draws=64), M.argmax(1))
    assert all(g.any() for g in torch.autograd.grad(Q.sum(), list(net.body.parameters())))
