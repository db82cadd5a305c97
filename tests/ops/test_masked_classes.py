"""A masked class changes nothing for the others, in any op that takes logits."""

import math

import pytest
import torch
from op_cases import Random, assert_near, both, every_dtype, values_and_gradients

import widegauss as wg
from widegauss.ops import factored

MASKS = {
    "-inf": lambda _: -math.inf,
    "min": lambda dtype: torch.finfo(dtype).min,
    "-1e9": lambda _: -1e9,
}
CALLS = {
    "error": lambda ops, M, Q, y: ops.error_probability(M, Q, y, seed=0),
    "log_correct": lambda ops, M, Q, y: ops.log_correct_probability(M, Q, y, seed=0),
    "loss": lambda ops, M, Q, y: ops.expected_cross_entropy(M, Q, y),
    "smoothed": lambda ops, M, Q, y: ops.expected_cross_entropy(M, Q, y, label_smoothing=0.1),
    "soft": lambda ops, M, Q, _: ops.expected_cross_entropy(M, Q, M.detach().softmax(1)),
    "softmax": lambda ops, M, Q, _: ops.class_probabilities(M, Q, "softmax")[:, :4],
    "argmax": lambda ops, M, Q, _: ops.class_probabilities(M, Q)[:, :4],
}


def with_and_without(call, ops, mask, full, dtype, device):
    """The last of five classes is masked. In one row it has no variance."""
    random = Random(device, dtype)
    (M, Q), y = random.gaussians(3, 5), random.labels(3, 4)
    M[:, 4], Q[0, 4], Q[0, :, 4] = MASKS[mask](dtype), 0, 0

    def of_first(classes):
        def function(M, Q):
            Q = Q[:, :classes, :classes]
            return (CALLS[call](ops, M[:, :classes], Q if full else Q.diagonal(0, 1, 2), y),)

        return values_and_gradients(function, [M, Q])

    return of_first(5), of_first(4)


@both
@every_dtype
@pytest.mark.parametrize("full", [False, True], ids=["variances", "full"])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("call", CALLS)
def test_values_and_gradients(call, mask, full, dtype, ops, device):
    # On the lattice, each class's shift follows from the number of classes.
    tolerance = 0.02 if full and call == "argmax" else 2e-5
    assert_near(*with_and_without(call, ops, mask, full, dtype, device), tolerance)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("call", ["error", "log_correct"])
def test_where_a_library_factorises(call, mask, device, monkeypatch):
    monkeypatch.setitem(factored.LIBRARY_CLASSES, device.type, 3)
    assert_near(*with_and_without(call, wg, mask, True, torch.float32, device))


@both
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("full", [False, True], ids=["variances", "full"])
def test_a_masked_label_is_wrong_and_a_lone_one_is_right(ops, classes, full, device):
    M, Q = Random(device, torch.float32).gaussians(2, classes)
    M[0, 0], M[1, 1:] = -math.inf, -math.inf
    Q, y = Q if full else Q.diagonal(0, 1, 2), torch.zeros(2, dtype=torch.long, device=device)
    assert ops.error_probability(M, Q, y).tolist() == pytest.approx([1, 0])
    wrong, right = ops.expected_cross_entropy(M, Q, y).tolist()
    assert wrong > 1e29 and right == pytest.approx(0, abs=1e-20)


def test_half_precisions_lowest_number_masks_too(device):
    M, y = torch.tensor([1.0, 2, 3, -65504], device=device).half(), torch.tensor(0, device=device)
    losses = [wg.expected_cross_entropy(M[:q], 1.0, y, label_smoothing=0.1) for q in (4, 3)]
    torch.testing.assert_close(*losses)
