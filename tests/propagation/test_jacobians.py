"""Under tiny noise, Q is J diag(std^2) J^T for every kind of operation."""

import pytest
import torch
import torchvision
from oracles import Model, assert_linearises, closed_form
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import widegauss as wg


def head(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(2))


def overwrites_its_input(m, x):
    x *= 2
    h = m.a(x)
    h += m.b(h)  # plain autograd would refuse this
    view = h[:, :2]
    view.tanh_()
    h[:, 3] = h[:, 0] * h[:, 1]
    return F.relu(h, inplace=True) + view.sum(1, keepdim=True)


def the_same_out_of_place(m, x):
    h = m.a(2 * x)
    h = h + m.b(h)
    first = h[:, :2].tanh()
    h = torch.cat([first, h[:, 2:3], first.prod(1, keepdim=True)], 1)
    return h.relu() + first.relu().sum(1, keepdim=True)


def fills_a_blank(m, x):
    out = x.new_zeros(len(x), 6)
    out[:, 2:].copy_(m.a(x))
    out[:, :2] += x[:, :2]
    return out.mul_(m.scale).masked_fill_(torch.arange(6, device=x.device) == 3, 1.0).div_(3)


def tokens(m, x):
    x = torch.cat([m.token.expand(len(x), -1, -1), x], 1) + m.position
    return (m.gain.reshape(1, 1, -1) * x).tanh().mean(1)


def sequence_first(m, x):
    x = x.transpose(0, 1)
    return m.attention(x, 2 * x, 3 * x)[0][0]


def cross_attention(m, x):
    """With each kind of mask, and with the attention's weights among the outputs."""
    barred = torch.arange(len(x) * 2 * 3 * 2, device=x.device).view(-1, 3, 2) % 4 == 0
    padding = torch.arange(len(x) * 2, device=x.device).view(-1, 2) == 3
    output, weights = m.attention(x, x[:, :2, :3], x[:, 1:, :2], padding, attn_mask=barred)
    return torch.cat([output, weights], 2)


def masked_attention(m, x):
    q, k, v = m.a(x).unflatten(-1, (4, 2)).transpose(1, 2).split([2, 1, 1], 1)
    mask = torch.ones(3, 3, dtype=torch.bool, device=x.device).tril(
        -1
    )  # the first row sees nothing
    masked = F.scaled_dot_product_attention(q, k, v, mask, scale=0.7, enable_gqa=True)
    return masked + F.scaled_dot_product_attention(q, q, q, is_causal=True)


def arithmetic(m, x):
    a, b = m.a(x).chunk(2, 1)
    terms = [1 - a, a / (2 + b.sigmoid()), 2 / (1 + b**2), torch.sub(a, m.shift, alpha=3), -a * a]
    terms += [torch.addcmul(a, a, b, value=2), torch.maximum(a, b), torch.where(a > 0, b, 0.3)]
    terms += [
        a.exp().log1p().sqrt(),
        a.log_softmax(1),
        a.cumsum(1),
        a.clamp(-0.3, 0.2),
        a * (b > 0),
    ]
    return torch.stack(terms).sum(0) + torch.einsum("bi,bj->bj", a, b) + a.amax(1, keepdim=True)


def dense(inputs=4, outputs=4):
    return nn.Linear(inputs, outputs)


def tied_layers():
    model = nn.Sequential(dense(), nn.Tanh(), dense())
    model[2].weight = model[0].weight
    return model


def encoder(**options):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


# Each is a model, and the shape of one example.
BATCHED = {
    "conv1d": lambda: (head(nn.Conv1d(2, 4, 4, padding="same", dilation=3), nn.ELU()), (2, 9)),
    "conv2d": lambda: (head(nn.Conv2d(4, 6, (3, 2), (2, 3), (1, 2), (1, 2), 2)), (4, 6, 7)),
    "conv3d": lambda: (head(nn.Conv3d(2, 3, 2, 2, 1), nn.MaxPool3d(2)), (2, 4, 3, 5)),
    "reflected": lambda: (head(nn.Conv2d(2, 2, 3, 1, 1, padding_mode="reflect")), (2, 4, 4)),
    "transposed1d": lambda: (head(nn.ConvTranspose1d(2, 3, 3, 2)), (2, 4)),
    "transposed2d": lambda: (head(nn.ConvTranspose2d(4, 6, 3, 2, 2, 1, 2, dilation=2)), (4, 3, 4)),
    "transposed3d": lambda: (head(nn.ConvTranspose3d(2, 2, 2, (1, 2, 3))), (2, 2, 3, 2)),
    "video": lambda: (
        Model(lambda m, x: m.a(x.flatten(0, 1)).reshape(len(x), -1), a=nn.Conv2d(1, 1, 2)),
        (2, 1, 2, 3),
    ),
    "norms": lambda: (
        head(
            *(nn.BatchNorm1d(4), nn.SiLU(), nn.GroupNorm(2, 4), nn.Mish(), nn.LayerNorm((4, 5))),
            *(nn.GELU("tanh"), nn.RMSNorm(5), nn.PReLU(4), nn.InstanceNorm1d(4, affine=True)),
        ),
        (4, 5),
    ),
    "pools": lambda: (
        head(
            *(nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(2, 1, 1, count_include_pad=False)),
            *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d((5, 3))),
            *(nn.AdaptiveMaxPool2d(3), nn.AvgPool2d(2, 1, divisor_override=3)),
        ),
        (2, 4, 4),
    ),
    "checkpointed": lambda: (
        Model(
            lambda m, x: checkpoint(m.a, m.a(x), use_reentrant=False),
            a=nn.Sequential(dense(), nn.Tanh()),
        ),
        (4,),
    ),
    "sparse": lambda: (
        Model(lambda m, x: torch.sparse.mm(x.new_ones(2, 4).to_sparse(), m.a(x).T).T, a=dense()),
        (4,),
    ),
    "tied": lambda: (Model(lambda m, x: m.a(m.a(x).tanh()) @ m.a.weight, a=dense()), (4,)),
    "shared": lambda: (nn.Sequential(a := dense(), nn.Softplus(2), a), (4,)),
    "tied_layers": lambda: (tied_layers(), (4,)),
    "addmm": lambda: (
        Model(lambda m, x: torch.addmm(m.b, x, m.w, beta=2), w=torch.randn(4, 2), b=torch.randn(2)),
        (4,),
    ),
    "repeated_rows": lambda: (
        Model(lambda m, x: F.linear(x, m.w[[0, 1, 0]]), w=torch.randn(3, 4)),
        (4,),
    ),
    "tokens": lambda: (
        Model(tokens, token=torch.randn(1, 1, 3), position=torch.randn(3, 3), gain=torch.randn(3)),
        (2, 3),
    ),
    "fills_a_blank": lambda: (Model(fills_a_blank, a=dense(), scale=torch.randn(6)), (4,)),
    "arithmetic": lambda: (Model(arithmetic, a=dense(4, 6), shift=torch.randn(3)), (4,)),
    "encoder": lambda: (head(encoder()), (3, 4)),
    "pre_norm_encoder": lambda: (head(encoder(norm_first=True, activation="gelu")), (3, 4)),
    "sequence_first": lambda: (
        Model(sequence_first, attention=nn.MultiheadAttention(4, 2, add_bias_kv=True)),
        (3, 4),
    ),
    "cross_attention": lambda: (
        head(
            Model(
                cross_attention,
                attention=nn.MultiheadAttention(
                    4, 2, add_zero_attn=True, kdim=3, vdim=2, batch_first=True
                ),
            )
        ),
        (3, 4),
    ),
    "masked_attention": lambda: (head(Model(masked_attention, a=dense(4, 8))), (3, 4)),
    "no_rule_in_place": lambda: (head(dense(), nn.Threshold(0.1, 2.0, inplace=True)), (4,)),
    "no_rule": lambda: (
        head(dense(), Model(lambda m, x: torch.fft.rfft(x).abs().sort().values), nn.Hardswish()),
        (4,),
    ),
}


class Cube(torch.autograd.Function):
    """Its backward pass leaves torch, so it cannot run under vmap."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return scale * x**3

    @staticmethod
    def backward(ctx, grad):
        (x, scale), grad = ctx.saved_tensors, grad.new_tensor(grad.detach().cpu().numpy())
        return 3 * grad * scale * x**2, (grad * x**3).sum(0)


# In these, some gradient is a sum over the examples.
ONE_AT_A_TIME = {
    "lstm": lambda: (
        Model(lambda m, x: m.a(m.rnn(x)[0][:, -1]), rnn=nn.LSTM(2, 4, batch_first=True), a=dense()),
        (3, 2),
    ),
    "weight_norm": lambda: (nn.utils.parametrizations.weight_norm(dense()), (4,)),
    "autograd_function": lambda: (
        Model(lambda m, x: Cube.apply(m.a(x), m.scale) * m.scale, a=dense(), scale=torch.randn(4)),
        (4,),
    ),
    "standardised_weights": lambda: (
        Model(
            lambda m, x: x @ F.batch_norm(m.w[None], None, None, training=True)[0].T,
            w=torch.randn(2, 4),
        ),
        (4,),
    ),
    "batch_mean": lambda: (Model(lambda m, x: m.a(x) - m.a(x).tanh().mean(0), a=dense()), (4,)),
}


def prepared(model, shape, device, rows=3):
    x = torch.randn(rows, *shape, dtype=torch.float64, device=device)
    model.to(device, torch.float64).eval()(x.clone())  # lazy layers get their sizes
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_floating_point():  # norms start as the identity, which would hide errors
                tensor += 0.1 * torch.rand_like(tensor)
    return model, x


@pytest.mark.parametrize("name", BATCHED)
def test_operations(name, device, in_one_batch):
    model, x = prepared(*BATCHED[name](), device)
    assert_linearises(model, x)
    with torch.no_grad():  # the check's own J eps must be right too, or it would overrule Q
        *_, report = wg.propagate(model, x, 1e-7, 1e-7, draws=2, report=True)
    assert set(report.ways) == {"closed form"} and report.variance_error.max() < 1e-4


@pytest.mark.parametrize("name", ONE_AT_A_TIME)
def test_operations_that_hide_the_examples(name, device):
    assert_linearises(*prepared(*ONE_AT_A_TIME[name](), device))


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_the_batch_is_found_among_dimensions_of_its_size(rows, device, in_one_batch):
    """Only the first token matters, so most gradients are zero."""
    model = Model(sequence_first, attention=nn.MultiheadAttention(4, 2))
    assert_linearises(*prepared(model, (rows, 4), device, rows))


def test_a_batch_along_the_second_dimension(device):
    model = Model(lambda m, x: m.rnn(x)[0][-1], rnn=nn.GRU(2, 2))
    assert_linearises(*prepared(model, (3, 2), device))


def test_in_place_operations_equal_the_others(device):
    layers = {"a": dense(), "b": dense()}
    x = torch.randn(5, 4, dtype=torch.float64, device=device)
    before = x.clone()
    models = [
        Model(function, **layers).to(device, torch.float64)
        for function in (overwrites_its_input, the_same_out_of_place)
    ]
    found, expected = (closed_form(model, x, 1e-5, 1e-5)[1] * 1e10 for model in models)
    torch.testing.assert_close(found, expected)
    assert torch.equal(x, before)


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_sum_over_repeated_tokens(tied, device, in_one_batch):
    def forward(m, ids):
        h = m.table(ids)
        h += m.position(torch.arange(4, device=ids.device))
        h = h.tanh().sum(1)
        return F.linear(h, m.table.weight)[:, :3] if tied else h

    model = Model(forward, table=nn.Embedding(20, 3), position=nn.Embedding(9, 3))
    ids = torch.tensor([[1, 1, 2, 1], [2, 5, 19, 5]], device=device)
    assert_linearises(model.to(device, torch.float64), ids, noisy_input=False)


def test_an_embedding_that_is_overwritten_in_part(device):
    def forward(m, ids):
        h = m.table(ids)
        h[:, 0].mul_(2)
        return h.tanh().sum(1)

    model = Model(forward, table=nn.Embedding(5, 3)).to(device, torch.float64)
    assert_linearises(model, torch.tensor([[1, 1], [2, 4]], device=device), noisy_input=False)


def _timm(name, **options):
    return pytest.importorskip("timm").create_model(name, num_classes=2, **options)


LIBRARY_MODELS = {
    "resnet": lambda: torchvision.models.ResNet(
        torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=2
    ),
    "vit": lambda: torchvision.models.VisionTransformer(32, 16, 1, 2, 8, 8, num_classes=2),
    "timm_vit": lambda: _timm("test_vit", img_size=32, depth=2),
    "timm_convnext": lambda: _timm("test_convnext"),
}


@pytest.mark.parametrize("name", LIBRARY_MODELS)
def test_library_models(name, device, in_one_batch, monkeypatch):
    monkeypatch.setattr("widegauss.propagation.covariance.batching.CPU_BUDGET", 2**40)
    assert_linearises(*prepared(LIBRARY_MODELS[name](), (3, 32, 32), device, 2), scale=1e-12)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "gpt2", "llama"])
def test_a_text_classifier_called_with_keywords(kind, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 30}
    inner = {"distilbert": "hidden_dim", "gpt2": "n_inner"}.get(kind, "intermediate_size")
    config = transformers.AutoConfig.for_model(kind, pad_token_id=0, **sizes, **{inner: 8})
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    ids = torch.tensor([[3, 7, 7, 2], [3, 9, 2, 0]], device=device)
    x = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    model.to(device, torch.float64).eval()
    assert_linearises(model, x, noisy_input=False, outputs=lambda result: result.logits)
