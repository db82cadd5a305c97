import json
import os
import struct
from pathlib import Path

import pytest
import safetensors.torch
import torch
from tasks import trained

import widegauss as wg
from widegauss._utils import files
from widegauss.cli.runs import verify_run
from widegauss.features import Affine, FeatureMap

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def saved(tmp_path):
    net, *_ = trained(epochs=1)
    wg.save(net, tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_round_trip(dtype, tmp_path):
    options = {"bias": True, "learn_std": True, "prior_std": (0.5, 2), "seed": 2**63 + 1}
    net, x, y = trained(activation=wg.LeakyReLU(0.2), features=FeatureMap(Affine(1, 2)), **options)
    wg.save(net.to(dtype), tmp_path / "model")
    twin = wg.load(tmp_path / "model")
    torch.testing.assert_close(twin.state_dict(), net.state_dict(), rtol=0, atol=0)
    assert wg.certify(twin, x, y, passes=2, seed=1) == wg.certify(net, x, y, passes=2, seed=1)
    assert wg.fit(twin, x, y, epochs=1, progress=False)[0]["kl"] != net.kl()


@pytest.mark.parametrize(
    "run", sorted(FIXTURES.glob("format*/*/")), ids=lambda p: f"{p.parent.name}-{p.name}"
)
def test_runs_of_every_released_format_still_verify(run):
    cert, _ = verify_run(run, data=run.parent / "data.npz", progress=False)
    assert cert.bound == json.loads((run / "certificate.json").read_text())["bound"] < 1


def test_there_is_a_fixture_for_each_format():
    from widegauss.saving import FORMAT_VERSION

    assert all(
        list(FIXTURES.glob(f"format{n + 1}/*/model.safetensors")) for n in range(FORMAT_VERSION)
    )


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda good: good[:-9], "cut off"),
        (lambda good: b"", "cut off"),
        (lambda good: b"not a model at all", "cut off, or is not"),
        (lambda good: struct.pack("<Q", 2**40) + good[8:], "cut off"),
        (lambda good: good[:-200] + bytes([good[-200] ^ 1]) + good[-199:], "were changed"),
        (
            lambda good: good.replace(b'"format_version":"5"', b'"format_version":"7"'),
            "format version 7",
        ),
        (lambda good: safetensors.torch.save({"w": torch.ones(1)}), "not a widegauss model"),
    ],
)
def test_damaged_and_foreign_files(saved, spoil, cause):
    saved.write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        wg.load(saved)


def test_a_header_that_claims_a_vast_width_allocates_nothing(saved):
    tensors, header, _ = files.read_tensors(saved, "model", 5)
    files.write_tensors(saved, "model", 5, tensors, {**header, "width": 10**13})
    with pytest.raises(ValueError, match="do not fit"):
        wg.load(saved)


def test_a_full_disk_leaves_the_earlier_file_whole(saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        wg.save(wg.WideNet(2, 2, 2), saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
