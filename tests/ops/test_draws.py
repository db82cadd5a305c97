"""Philox, standard_normal and conditional_moments."""

import math

import pytest
import torch
from op_cases import Random, assert_near, assert_same, doubled, every_activation, every_dtype
from scipy import stats

import widegauss as wg
from widegauss.activations import resolve
from widegauss.formulas import sampling as plain_sampling
from widegauss.formulas.sampling import philox
from widegauss.ops.sampling import conditional_moments, standard_normal

# Counter, key and result: the known answers of Random123 for philox4x32-10.
KNOWN = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def seed_of(bits, device):
    return torch.tensor(bits - 2**64 if bits >= 2**63 else bits, device=device)


def conditional(tensors, where=(2, 0, 0, 0), count=6, activation="relu"):
    phi, seed = resolve(activation), seed_of(11, tensors[0].device)
    return conditional_moments(*tensors, seed, list(where), count, *phi.kernel_arguments)


@pytest.mark.parametrize(("counter", "key", "words"), KNOWN)
def test_philox_known_answers(counter, key, words, device):
    seed = seed_of(key[0] | key[1] << 32, device)
    assert philox(seed, torch.tensor(counter, device=device).unbind()).tolist() == words


@every_dtype
def test_the_kernel_turns_the_known_answer_into_normals(dtype, device):
    u = [(word + 0.5) / 2**32 for word in KNOWN[0][2]]
    expected = [
        math.sqrt(-2 * math.log(u[i])) * f(2 * math.pi * (u[i + 1] - 0.5))
        for i in (0, 2)
        for f in (math.cos, math.sin)
    ]
    normals = standard_normal(seed_of(0, device), [0, 0, 0, 0], 1, 4, 1, dtype)
    assert normals.flatten().tolist() == pytest.approx(expected, abs=20 * torch.finfo(dtype).eps)


@every_dtype
@pytest.mark.parametrize("where", [[1, 0, 0, 0], [2**32 - 1, 2**32 - 3, 2**32 - 531, 2**32 - 8]])
def test_normals_match_the_reference(where, dtype, device):
    seed = seed_of(0xFEDCBA9876543210, device)
    expected = plain_sampling.standard_normal(seed, where, 3, 7, 531, torch.float64)
    assert_near([standard_normal(seed, where, 3, 7, 531, dtype)], [expected])


@every_dtype
def test_normals_are_standard_and_independent(dtype, device):
    z = standard_normal(seed_of(5, device), [1, 0, 0, 0], 100, 40, 250, dtype).double().cpu()
    limit = 4.5 / z.numel() ** 0.5
    assert stats.kstest(z.flatten().numpy(), "norm").pvalue > 1e-3
    assert z.mean().abs() < limit and (z.var() - 1).abs() < limit * 2**0.5
    assert (
        stats.binomtest(int((z.abs() > 3.5).sum()), z.numel(), 2 * stats.norm.sf(3.5)).pvalue > 1e-3
    )
    others = [z.roll(step, dim) for dim in range(3) for step in (1, 2, 4)]
    for seed, stream in [(5, 2), (6, 1), (5 + 2**32, 1)]:
        others.append(
            standard_normal(seed_of(seed, device), [stream, 0, 0, 0], *z.shape, dtype).cpu()
        )
    for other in others:
        assert (z * other).mean().abs() < limit
        assert ((z * z - 1) * (other * other - 1)).mean().abs() < 2 * limit


@every_dtype
def test_a_draw_does_not_depend_on_the_batch(dtype, device):
    seed = seed_of(5, device)
    whole = standard_normal(seed, [1, 0, 0, 0], 9, 14, 700, dtype)
    assert torch.equal(
        standard_normal(seed, [1, 4, 13, 8], 3, 5, 600, dtype), whole[4:7, 8:13, 13:613]
    )


@pytest.mark.parametrize(
    "where", [[1, 0, 0, 2], [1, -1, 0, 0], [1, 2**32 - 1, 0, 0], [2**32, 0, 0, 0]]
)
def test_a_counter_may_not_wrap_round(where, device):
    for draw in (standard_normal, plain_sampling.standard_normal):
        with pytest.raises(ValueError, match=r"2\^32|multiple of 4"):
            draw(seed_of(0, device), where, 2, 4, 2, torch.float32)


@every_dtype
@every_activation
def test_conditional_moments_match_the_reference(activation, dtype, device):
    tensors, where = Random(device, dtype).output(5, 531, 10), [2, 7, 3, 4]
    expected = plain_sampling.conditional_moments(
        *doubled(tensors), seed_of(11, device), where, 6, resolve(activation)
    )
    assert_near(conditional(tensors, where, 6, activation), expected)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1), (3, 40, 130, 9), (0, 5, 2, 4), (2, 5, 2, 0)], ids=str
)
@pytest.mark.parametrize("shared", [False, True])
def test_conditional_moments_at_awkward_sizes(sizes, shared, device):
    mean, var, weight, std = Random(device).output(*sizes[:3])
    if shared:
        var, std = var[:, :1].expand_as(var), std[:1].expand_as(std)
    expected = plain_sampling.conditional_moments(
        mean, var, weight, std, seed_of(11, device), [2, 0, 0, 0], sizes[3], resolve("relu")
    )
    assert_near(conditional([mean, var, weight, std], count=sizes[3]), expected)


@every_activation
def test_conditional_moments_average_to_the_exact_ones(activation, device):
    tensors, count = Random(device, torch.float32).output(2, 6, 3), 20_000
    centre, spread = doubled(conditional(tensors, count=count, activation=activation))
    M, Q = wg.output_moments(*tensors, activation=activation)
    offset = centre - M[:, None]
    products = offset[..., None] * offset[..., None, :] + torch.diag_embed(spread)
    for samples, expected in [(centre, M), (products, Q)]:
        assert ((samples.mean(1) - expected).abs() < 4.5 * samples.std(1) / count**0.5).all()


def test_conditional_moments_do_not_depend_on_the_batch(device):
    mean, var, weight, std = Random(device, torch.float32).output(9, 700, 10)
    whole = conditional([mean, var, weight, std], count=14)
    part = conditional([mean[4:7], var[4:7], weight, std], (2, 4, 0, 8), 5)
    assert_same(part, [tensor[4:7, 8:13] for tensor in whole])
    halves = [
        conditional([t[:, cut] for t in (mean, var, weight, std)], (2, 0, cut.start, 0), 14)
        for cut in (slice(0, 301), slice(301, 700))
    ]
    assert_near([a + b for a, b in zip(*halves, strict=True)], whole)


@every_activation
@pytest.mark.parametrize(("which", "value"), [(0, math.nan), (1, math.nan), (1, -1.0)])
def test_a_bad_value_is_never_sampled_away(activation, which, value, device):
    tensors = Random(device, torch.float32).output(2, 20, 3)
    tensors[which][1, 17] = value
    for result in conditional(tensors, activation=activation):
        assert result[1].isnan().all() and result[0].isfinite().all()
