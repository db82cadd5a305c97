"""The cache and its lock, on a one-line library that compiles at once."""

import ctypes
import json
import multiprocessing
import os
import shutil
import signal
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import pytest
import torch

from widegauss.native import build, cache, cpu_plan, loader
from widegauss.native.build import LIBRARY, BuildError, Plan

# A forked process has torch imported already, and runs none of its threaded code here.
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


class Toy:
    """A library whose `answer` is 42, and a count of the times that it was compiled."""

    def __init__(self, folder):
        self.folder = folder
        self.source, self.tally = folder / "toy source.cpp", folder / "tally"
        self.source.write_text('extern "C" int answer() { return 42; }\n')
        self.tally.touch()
        self.compiler = cpu_plan.find_compiler()

    def plan(self, first=":"):
        counted = ["/bin/sh", "-c", f'echo >> "$0"/tally; {first}; exec "$@"', str(self.folder)]
        compile_it = [*counted, *self.compiler, "-fPIC", "-c", str(self.source), "-o", "toy.o"]
        return Plan({"toy.o": compile_it}, [*self.compiler, "-shared", "toy.o", "-o", LIBRARY])

    def library(self, first=":", **target):
        return cache.library("cpu", target, lambda: self.plan(first))

    def works(self, first=":"):
        assert ctypes.CDLL(str(self.library(first))).answer() == 42

    @property
    def builds(self):
        return len(self.tally.read_bytes())


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_CACHE_DIR", str(tmp_path / "cache"))
    return Toy(tmp_path)


@pytest.fixture
def blocked(tmp_path):
    """A folder that cannot be made, even by root: it lies below a file."""
    (tmp_path / "file").touch()
    return tmp_path / "file" / "folder"


def exit_codes(processes):
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes]


def test_it_builds_once_and_says_so_once(toy, capsys):
    toy.works()
    toy.works()
    assert toy.builds == 1 and capsys.readouterr().err.count("compiling the CPU kernels") == 1


def test_eight_processes_build_once(toy):
    barrier = FORK.Barrier(8)

    def start():
        barrier.wait()
        toy.works("sleep 0.5")  # long enough for all eight to find the cache empty

    assert exit_codes([FORK.Process(target=start) for _ in range(8)]) == [0] * 8
    assert toy.builds == 1


def test_a_killed_build_does_not_hang_the_next(toy, tmp_path):
    note = tmp_path / "compiler.pid"
    stall = f'echo $$ > "{note}.new"; mv "{note}.new" "{note}"; exec sleep 300'
    first = FORK.Process(target=toy.works, args=(stall,))
    first.start()
    while not note.exists():
        assert first.is_alive()
        time.sleep(0.01)
    try:
        os.kill(first.pid, signal.SIGKILL)  # its ninja and its compiler live on
        first.join()
        assert exit_codes([FORK.Process(target=toy.works)]) == [0]
    finally:
        os.kill(int(note.read_text()), signal.SIGKILL)
    assert toy.builds == 2 and not list(toy.library().parent.glob("work-*"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:1000]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"answer", b"anger!")),
        lambda path: path.unlink(),
        lambda path: path.with_name("library.sha256").write_bytes(b"\xff"),
        lambda path: shutil.rmtree(path.parent),
    ],
    ids=["cut off", "changed", "deleted", "bad checksum", "folder deleted"],
)
def test_a_damaged_library_is_rebuilt(toy, damage):
    damage(toy.library())
    toy.works()
    assert toy.builds == 2


def test_cpus_and_torch_versions_share_a_cache(toy, monkeypatch):
    def libraries():
        found = []
        for version, capability in [("2.11.0", "AVX2"), ("2.11.0", "AVX512"), ("2.12.0", "AVX2")]:
            monkeypatch.setattr(torch, "__version__", version)
            monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda c=capability: c)
            found.append(toy.library(**cpu_plan.target()))
        return found

    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    first = libraries()
    assert len(set(first)) == 3 and libraries() == first and toy.builds == 3
    identity = json.loads(first[1].with_name("identity.json").read_text())
    assert identity["instructions"] == "avx512" and identity["torch"].startswith("2.11.0")


@pytest.mark.parametrize(("changed", "builds"), [("math/normal.h", 2), ("cuda/kernels.h", 1)])
def test_only_its_own_sources_rebuild_a_library(toy, changed, builds, tmp_path, monkeypatch):
    toy.library()
    copy = shutil.copytree(build.source_folder(), tmp_path / "csrc")
    monkeypatch.setattr(build, "source_folder", lambda: copy)
    with (copy / changed).open("a") as file:
        file.write("\n")
    toy.library()
    assert toy.builds == builds


def test_awkward_characters_in_paths(tmp_path, monkeypatch):
    folder = tmp_path / "a b: $HOME's é"
    folder.mkdir()
    monkeypatch.setenv("WIDEGAUSS_CACHE_DIR", str(folder / "the cache"))
    Toy(folder).works()


def test_ninja_need_not_be_on_the_path(toy, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for tool in ("as", "ld"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert shutil.which("ninja") is None
    toy.works()


@pytest.fixture
def no_home(toy, blocked, tmp_path, monkeypatch):
    monkeypatch.delenv("WIDEGAUSS_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(blocked))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"widegauss-{os.getuid()}"


def test_a_home_that_cannot_be_written_to(toy, no_home):
    toy.works()
    assert toy.library().is_relative_to(no_home) and toy.builds == 1


def test_code_is_not_loaded_from_a_folder_that_others_can_write_to(toy, no_home):
    no_home.mkdir()
    no_home.chmod(0o777)
    with pytest.raises(BuildError, match=r"others can write.*WIDEGAUSS_CACHE_DIR"):
        toy.library()


def test_a_chosen_cache_that_cannot_be_written_to(toy, blocked, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_CACHE_DIR", str(blocked))
    with pytest.raises(BuildError, match=r"WIDEGAUSS_CACHE_DIR .* cannot be written"):
        toy.library()


def test_a_full_cache_needs_no_compiler_and_no_writing(toy):
    folder = toy.library().parent
    (folder / "lock").unlink(missing_ok=True)
    os.utime(folder, (0, 0))
    assert cache.library("cpu", {}, lambda: pytest.fail("planned a build")).parent == folder
    assert folder.stat().st_mtime == 0


def test_a_failed_build_shows_the_error_and_its_log(toy):
    good = toy.source.read_text()
    toy.source.write_text("int answer() { return misspelt_name; }\n")
    with pytest.raises(BuildError, match=r"error: .*misspelt_name") as failure:
        toy.library()
    log = Path(str(failure.value).rpartition("The whole log is ")[2])
    assert "misspelt_name" in log.read_text() and "toy source.cpp" in log.read_text()
    toy.source.write_text(good)
    toy.works()


@pytest.mark.parametrize("change", ["source", "variable", "command", "asked again"])
def test_a_failure_is_remembered_until_something_changes(toy, change, monkeypatch):
    failing = "echo 'error: out of cheese'; exit 1"
    for ending in ("build.log", "`widegauss build --device cpu` tries again"):
        with pytest.raises(BuildError, match=f"(?s)out of cheese.*{ending}$"):
            toy.library(failing)
    assert toy.builds == 1
    if change == "source":
        toy.source.write_text("\n")
    elif change == "variable":
        monkeypatch.setenv("CPATH", "elsewhere")
    elif change == "command":
        failing += "0"
    else:
        cache.forget_failures("cpu")
    with pytest.raises(BuildError, match=r"build\.log$"):
        toy.library(failing)
    assert toy.builds == 2


@pytest.mark.parametrize(
    "report", ["Killed signal terminated program cc1plus", "No space left on device"]
)
def test_bad_luck_is_not_remembered(toy, report):
    for _ in range(2):
        with pytest.raises(BuildError, match=report):
            toy.library(f"echo 'fatal error: {report}'; exit 1")
    assert toy.builds == 2


@pytest.mark.parametrize("absent", ["Python.h", "pybind11"])
def test_only_the_facts_need_pythons_headers(toy, absent, tmp_path, monkeypatch):
    whole = cpu_plan.plan().objects
    if absent == "pybind11":
        monkeypatch.setitem(sys.modules, "pybind11", None)
    else:
        monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert set(whole) - set(cpu_plan.plan().objects) == {"facts.o"}
    assert "Python.h" in loader._compiler_facts(str(toy.library()))["compiler"]
