import pytest
import torch

from widegauss.propagation.covariance.batching import Batches


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def in_one_batch(monkeypatch):
    """Fails the test if the batch is split, as it is when the examples cannot be told apart."""
    monkeypatch.setattr(Batches, "_split", lambda *_, **__: pytest.fail("the batch was split"))
