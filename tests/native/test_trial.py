"""What the loader makes of a CUDA library's self-test."""

import pytest
import torch

from widegauss.native import BuildError, cache, loader, trial
from widegauss.ops import selftest

GPU, OPS = torch.device("cuda", 0), object()
ILLEGAL = "CUDA error: an illegal memory access was encountered"


class Bench:
    """A library file, and a GPU that stays lost once `error` is set."""

    def __init__(self, folder, monkeypatch):
        self.library, self.monkeypatch = folder / "cuda-0" / "library.so", monkeypatch
        self.library.parent.mkdir()
        self.library.write_bytes(b"a build")
        self.error, self.trials = None, 0
        monkeypatch.setenv("WIDEGAUSS_CACHE_DIR", str(folder))
        monkeypatch.setattr(torch.cuda, "synchronize", self.synchronize)

    def synchronize(self, device):
        if self.error:
            raise RuntimeError(self.error)

    def crash(self):
        self.error = ILLEGAL
        self.synchronize(GPU)

    def run(self, outcome=list, gpu="a GPU"):
        def find_faults(device):
            self.trials += 1
            return outcome()

        self.monkeypatch.setattr(trial, "_find_faults", find_faults)
        trial.require_pass(OPS, GPU, self.library, gpu)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def raising(error):
    def outcome():
        raise error

    return outcome


def test_the_trial_is_the_self_test(monkeypatch):
    monkeypatch.setattr(selftest, "faults", lambda device: [f"a fault on {device}"])
    assert trial._find_faults(torch.device("cpu")) == ["a fault on cpu"]


def test_the_library_serves_the_trial_alone_and_no_mode_reaches_it(bench, monkeypatch):
    monkeypatch.setattr(loader, "_backends", {})
    seen = []
    with torch.inference_mode():
        bench.run(lambda: seen.extend([loader.kernels(GPU), torch.is_grad_enabled()]) or [])
    assert seen == [OPS, True] and trial.on_trial.ops is None and not loader._backends


def test_a_pass_holds_for_one_build_and_one_kind_of_gpu(bench):
    bench.run()
    cache.forget_failures("cuda")
    bench.run()
    assert bench.trials == 1
    bench.run(gpu="another GPU")
    bench.library.write_bytes(b"another build")
    bench.run()
    assert bench.trials == 3


def test_a_wrong_result_is_remembered_until_the_next_build(bench):
    for _ in range(2):
        with pytest.raises(BuildError, match="self-test on a GPU: gaussian_kl is off"):
            bench.run(lambda: ["gaussian_kl is off"])
    assert bench.trials == 1
    cache.forget_failures("cuda")
    bench.run()


def test_nothing_takes_over_after_an_illegal_address_until_the_next_process(bench):
    with pytest.raises(RuntimeError, match=r"(?s)illegal memory.*Start it again") as caught:
        bench.run(bench.crash)
    assert not isinstance(caught.value, BuildError)  # on which the loader would fall back
    bench.error = None
    with pytest.raises(BuildError, match="illegal memory"):
        bench.run()
    assert bench.trials == 1


def test_errors_that_say_nothing_of_the_kernels_leave_no_verdict(bench):
    with pytest.raises(torch.OutOfMemoryError):
        bench.run(raising(torch.OutOfMemoryError()))
    with pytest.raises(BuildError, match="CUBLAS_STATUS_ALLOC_FAILED"):
        bench.run(raising(RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")))
    bench.error = ILLEGAL  # from a kernel of the user's
    with pytest.raises(RuntimeError, match=f"^{ILLEGAL}$"):
        bench.run()
    bench.error = None
    bench.run()
    assert bench.trials == 3
