"""Each kind of distribution installs outside the checkout, and trains on the compiled kernels."""

import shutil

import pytest
from processes import ROOT, python

pytestmark = pytest.mark.toolchain


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    shutil.copytree(
        ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__")
    )
    python("-m", "build", "--outdir", folder, folder / "source", PYTHONPATH="")
    return folder


def sources(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_installs_and_trains(kind, built, tmp_path):
    if kind == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    package = (
        f"git+{ROOT.as_uri()}"
        if kind == "git"
        else next(built.glob("*.whl" if kind == "wheel" else "*.tar.gz"))
    )
    site = tmp_path / "site packages"
    python("-m", "pip", "install", "--no-deps", "--target", site, package, PYTHONPATH="")
    assert sources(site / "widegauss" / "csrc") == sources(ROOT / "csrc")

    # The wheel compiles from its own sources. The others have the same, and so find them cached.
    variables = {
        "PYTHONPATH": str(site),
        "WIDEGAUSS_BACKEND": "native",
        "WIDEGAUSS_CACHE_DIR": str(built / "a cache"),
    }
    where = "from widegauss.native.build import source_folder; print(source_folder())"
    assert python("-c", where, cwd=tmp_path, **variables).startswith(str(site))
    output = python(site / "bin" / "widegauss", "train", "digits", cwd=tmp_path, **variables)
    assert "With confidence 96.5%" in output
    assert (tmp_path / "runs" / "digits" / "certificate.json").is_file()
