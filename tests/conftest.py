import os
import sys
from pathlib import Path

import pytest
import torch

# A kernel test must fail, not pass on the reference, when the kernels cannot be built.
os.environ.setdefault("WIDEGAUSS_BACKEND", "native")


def pytest_addoption(parser):
    parser.addoption(
        "--toolchain", action="store_true", help="also run the slow builds and examples"
    )


def pytest_itemcollected(item):
    """So that `-m gpu` selects all that runs on a GPU."""
    if hasattr(item, "callspec") and item.callspec.params.get("device") == "cuda":
        item.add_marker(pytest.mark.gpu)


def pytest_collection_modifyitems(config, items):
    """Deselects what cannot run here, so that a skip in the report always means something."""
    gpu, toolchain = torch.cuda.is_available(), config.getoption("--toolchain")

    def runs(item):
        if item.get_closest_marker("toolchain") and not toolchain:
            return False
        return gpu or not item.get_closest_marker("gpu")

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)


@pytest.fixture(autouse=True)
def _nothing_certified_yet():
    """A certificate depends on what its process has certified, and a test must not."""
    if redrawing := sys.modules.get("widegauss.certificates.redrawing"):
        redrawing.forget()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def mnist_folder():
    if named := os.environ.get("WIDEGAUSS_MNIST"):
        if not Path(named).is_dir():
            pytest.fail(f"WIDEGAUSS_MNIST is {named}, which is not a folder")
        return Path(named)
    beside = Path(__file__).resolve().parents[2] / "shared" / "data" / "mnist"
    if not beside.is_dir():
        pytest.skip("MNIST not found: set WIDEGAUSS_MNIST to a folder of its IDX files")
    return beside
