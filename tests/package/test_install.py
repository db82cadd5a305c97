"""Each kind of distribution installs outside the checkout, and runs on the compiled kernels."""

import json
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
    shutil.unpack_archive(next(folder.glob("*.whl")), folder / "unpacked", "zip")
    return folder


def sources(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}


def install(package, built, site):
    """Gives the variables under which Python runs that copy."""
    python("-m", "pip", "install", "--no-deps", "--target", site, package, PYTHONPATH="")
    # The first compiles from its own sources. The others have the same, and so find them cached.
    cache = str(built / "a cache")
    return {"PYTHONPATH": str(site), "WIDEGAUSS_BACKEND": "native", "WIDEGAUSS_CACHE_DIR": cache}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_installs_and_runs(kind, built, tmp_path):
    if kind == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    clone = ROOT.as_uri().replace("://", "://localhost")  # an older pip wants a host
    package = (
        f"widegauss[cuda] @ git+{clone}"
        if kind == "git"
        else next(built.glob("*.whl" if kind == "wheel" else "*.tar.gz"))
    )
    site = tmp_path / "site packages"
    variables = install(package, built, site)
    assert sources(site / "widegauss" / "csrc") == sources(ROOT / "csrc")
    where = "from widegauss.native.build import source_folder; print(source_folder())"
    assert python("-c", where, cwd=tmp_path, **variables).startswith(str(site))
    if kind != "wheel":  # it holds the wheel's files, so it need not train too
        assert sources(site / "widegauss") == sources(built / "unpacked" / "widegauss")
        assert "kernels are in" in python(site / "bin" / "widegauss", "build", **variables)
        return
    output = python(site / "bin" / "widegauss", "train", "digits", cwd=tmp_path, **variables)
    assert "With confidence 96.5%" in output
    assert (tmp_path / "runs" / "digits" / "certificate.json").is_file()


def test_a_quick_benchmark_draws_its_plots(built, tmp_path):
    site = tmp_path / "site packages"
    variables = install(next(built.glob("*.whl")), built, site)
    python(site / "bin" / "widegauss", "build", cwd=tmp_path, **variables)  # if it runs alone
    python(site / "bin" / "widegauss", "bench", "--quick", cwd=tmp_path, **variables)
    (folder,) = (tmp_path / "runs").iterdir()
    narrowest = json.loads((folder / "scaling.json").read_text())["cases"][0]["contenders"]
    assert {name: found["status"] for name, found in narrowest.items()} == dict.fromkeys(
        ["fused", "compiled", "eager"], "ok"
    )
    for plot in ("time", "memory"):
        assert (folder / f"scaling-{plot}.png").read_bytes().startswith(b"\x89PNG")
