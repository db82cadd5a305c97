import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def in_one_batch(monkeypatch):
    """Fails the test if the batch has to be taken one example at a time."""
    from widegauss.propagation.run import Run

    monkeypatch.setattr(Run, "_can_split", lambda _: pytest.fail("the batch was split"))
