"""Feature maps against SciPy, against geometry, and on awkward input."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from scipy import fft, ndimage, stats

from widegauss.features import (
    Affine,
    Deskew,
    FeatureMap,
    LowFrequencies,
    Normalize,
    OrientedGradients,
    Power,
    Sharpen,
    SharpenChannels,
)

CHAIN = (
    Deskew(size=6, aspect=0.5),
    OrientedGradients(orientations=12, cells=7),
    Power(0.5),
    Sharpen(),
    SharpenChannels(),
    Normalize(center=True),
)
STEPS = (Affine(3, 2), Deskew(), LowFrequencies(5), *CHAIN)
every_step = pytest.mark.parametrize("step", STEPS, ids=lambda step: step.kind)


def images(count=4, height=20, width=24):
    return torch.from_numpy(np.random.default_rng(0).uniform(0, 255, (count, height, width)))


def bar(tall, wide, slant=0.0, center=(0.0, 0.0)):
    """A Gaussian bar with these standard deviations, sheared and moved."""
    y, x = np.meshgrid(np.arange(64) - 31.5, np.arange(72) - 35.5, indexing="ij")
    y, x = y - center[0], x - center[1]
    return torch.from_numpy(np.exp(-((y / tall) ** 2 + ((x - slant * y) / wide) ** 2) / 2))[None]


def test_affine_and_power():
    x = torch.tensor([[-4.0, 0.0, 9.0]])
    assert Affine(shift=1, scale=2)(x).tolist() == [[-2.5, -0.5, 4.0]]
    assert Power(0.5)(x).tolist() == [[-2.0, 0.0, 3.0]]


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_normalize(scale):
    x = images().flatten(1)
    scaled = (x * scale).float()
    np.testing.assert_allclose(Normalize(center=True)(scaled), stats.zscore(x, axis=1), atol=1e-5)
    np.testing.assert_allclose(Normalize(3)(scaled).square().mean(1), 9, rtol=1e-5)


def test_a_constant_example_centres_to_zero():
    assert not Normalize(center=True)(torch.full((2, 777), 0.1)).any()


def test_low_frequencies_match_scipy():
    x = images()
    expected = fft.dctn(x.numpy(), axes=(1, 2), norm="ortho")[:, :5, :5].reshape(4, 25)
    np.testing.assert_allclose(LowFrequencies(5, constant=True)(x), expected, atol=1e-9)
    np.testing.assert_allclose(LowFrequencies(5)(x), expected[:, 1:], atol=1e-9)
    np.testing.assert_allclose(LowFrequencies(5)(x[None])[0], expected[:, 1:].ravel(), atol=1e-9)


@pytest.mark.parametrize(
    ("step", "tall", "wide"),
    [
        (Deskew(), 6, 3),
        (Deskew(size=8), 8, 4),
        (Deskew(size=8, aspect=0.5), 8, 32**0.5),
        (Deskew(size=8, aspect=1), 8, 8),
    ],
)
def test_deskew_stands_a_sheared_bar_upright(step, tall, wide):
    leaning = bar(6, 3, slant=0.4, center=(2.0, -3.5))
    np.testing.assert_allclose(step(leaning), bar(tall, wide), atol=0.025)


def test_oriented_gradients_match_scipy():
    x = images(1)[0].numpy()
    down, right = (
        ndimage.gaussian_filter(x, 1.0, order=order, mode="constant", truncate=5)
        for order in [(1, 0), (0, 1)]
    )
    # Cells are 5 by 6 pixels.
    rows = stats.norm.pdf(np.arange(20), np.array([[2], [7], [12], [17]]), 2.5)
    columns = stats.norm.pdf(np.arange(24), np.array([[2.5], [8.5], [14.5], [20.5]]), 3)
    actual = OrientedGradients(6, cells=4, smoothing=1, pooling=0.5)(images(1))[0]
    for k in range(6):
        turned = (right + 1j * down) * np.exp(-1j * k * np.pi / 3)
        votes = np.abs(turned) * np.maximum(0, 1 - np.abs(np.angle(turned)) / (np.pi / 3))
        np.testing.assert_allclose(actual[k], rows @ votes @ columns.T, atol=1e-4)


def test_sharpen_matches_scipy():
    def blur(x):
        return ndimage.gaussian_filter(x, (0, 1, 1), mode="constant", truncate=5)

    x = images().numpy()
    expected = x - 0.6 * blur(x) / blur(np.ones_like(x))
    np.testing.assert_allclose(Sharpen(0.6, 1)(images()), expected, atol=1e-9)


def test_sharpen_channels_matches_scipy():
    x = images().numpy()
    expected = x - 0.6 * ndimage.gaussian_filter1d(x, 1, axis=1, mode="wrap", truncate=5)
    np.testing.assert_allclose(SharpenChannels(0.6, 1)(images()), expected, atol=1e-9)


@every_step
def test_rows_are_independent(step):
    x = images()
    alone = torch.cat([step(row[None]) for row in x])
    torch.testing.assert_close(step(x), alone)
    x[0] = torch.nan
    torch.testing.assert_close(step(x)[1:], alone[1:])


@every_step
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_degenerate_images_give_finite_features(step, dtype):
    x = torch.zeros(5, 1, 20, 24, dtype=dtype)  # Blank, a dot, a line, full, negative.
    x[1, 0, 0, 0] = x[2, 0, 7] = x[3] = 255
    x[4] = -1
    before = x.clone()
    out = step(x)
    assert out.dtype == dtype
    assert out.isfinite().all()
    assert torch.equal(x, before)
    assert step(x[:0]).shape == (0, *out.shape[1:])


@every_step
def test_the_device_is_kept(step):
    assert step(images().to("meta")).is_meta


def test_a_map_is_its_steps_in_order_whatever_the_chunks():
    x = expected = images(1200)
    for step in CHAIN:
        expected = step(expected)
    features = FeatureMap(*CHAIN)
    torch.testing.assert_close(features(x), expected.flatten(1))
    assert features(x[:0]).shape == (0, 12 * 7 * 7)
    assert not features(torch.zeros(1, 28, 28)).any()
    assert not features.state_dict()


def test_bytes_and_a_channel_axis_give_the_same_features():
    x = images().to(torch.uint8)
    features = FeatureMap(*CHAIN)
    torch.testing.assert_close(
        features(x[:, None]), features(x.double()).float(), atol=1e-4, rtol=0
    )
    assert torch.equal(FeatureMap()(x), x.flatten(1).float())


def test_specs_survive_json():
    steps = (*STEPS, LowFrequencies(np.int64(3)), Power(np.float32(2)))
    specs = json.loads(json.dumps(FeatureMap(*steps).specs()))
    assert specs[0] == {"kind": "affine", "shift": 3, "scale": 2}
    assert FeatureMap.from_specs(specs).steps == steps
    assert FeatureMap.from_specs([{"kind": "deskew"}]).steps == (Deskew(),)


def test_steps_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Deskew().size = 3


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        ({"kind": "deskw"}, ValueError, "'deskw'.*did you mean 'deskew'"),
        ({"kind": ["deskew"]}, ValueError, "unknown kind"),
        ({"kind": "normalize", "centre": True}, ValueError, "did you mean 'center'"),
        ({"size": 3}, ValueError, "needs a 'kind'"),
        ("deskew", TypeError, r"specs\[0\] must be a dict"),
        ({"kind": "affine", "scale": 0}, ValueError, "scale must be .* above 0, got 0"),
        ({"kind": "affine", "shift": float("nan")}, ValueError, "shift must be a finite"),
        ({"kind": "power", "exponent": "2"}, TypeError, "exponent must be .*, got '2'"),
        ({"kind": "deskew", "aspect": 0.5}, ValueError, "unless a size is given"),
        ({"kind": "sharpen", "amount": 2}, ValueError, "from 0 to 1, got 2"),
        ({"kind": "normalize", "center": 1}, TypeError, "True or False"),
        ({"kind": "oriented_gradients", "cells": 2.5}, TypeError, "cells must be an integer"),
        ({"kind": "low_frequencies", "size": 1}, ValueError, "at least 2, got 1"),
    ],
)
def test_bad_specs(spec, error, message):
    with pytest.raises(error, match=message):
        FeatureMap.from_specs([spec])


@pytest.mark.parametrize(
    ("step", "x", "error", "message"),
    [
        (Deskew(), torch.zeros(2, 784), ValueError, r"\[B, H, W\].*got \[2, 784\]"),
        (OrientedGradients(), torch.zeros(2, 3, 8, 8), ValueError, r"\[B, 1, H, W\]"),
        (OrientedGradients(cells=9), torch.zeros(2, 8, 8), ValueError, "at most 8"),
        (LowFrequencies(9), torch.zeros(2, 8, 12), ValueError, "at most 8"),
        (Affine(), torch.zeros(3), ValueError, "must be a batch"),
        (Affine(), np.zeros((3, 2)), TypeError, "must be a tensor"),
        (Affine(), torch.zeros(3, 2, dtype=torch.complex64), TypeError, "must be real"),
    ],
)
def test_bad_input(step, x, error, message):
    with pytest.raises(error, match=message):
        FeatureMap(step)(x)


def test_steps_and_specs_are_not_confused():
    with pytest.raises(TypeError, match="from_specs"):
        FeatureMap({"kind": "deskew"})
    with pytest.raises(TypeError, match="list of dicts"):
        FeatureMap.from_specs({"kind": "deskew"})
