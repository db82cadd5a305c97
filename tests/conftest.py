import os
from pathlib import Path

import pytest
import torch

# A kernel test must fail, not pass on the reference, when the kernels cannot be built.
os.environ.setdefault("WIDEGAUSS_BACKEND", "native")


def pytest_addoption(parser):
    parser.addoption(
        "--toolchain", action="store_true", help="also run the tests that compile the kernels again"
    )


def pytest_ignore_collect(collection_path):
    # pytest passes over any folder named "build" unless told otherwise.
    return False if collection_path == Path(__file__).parent / "build" else None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--toolchain"):
        return
    skip = pytest.mark.skip(reason="compiles the kernels again; pass --toolchain to run it")
    for item in items:
        if item.get_closest_marker("toolchain"):
            item.add_marker(skip)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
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
