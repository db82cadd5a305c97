"""`widegauss bench`: what it measures, skips and writes. No test here judges a speed."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from commandline import widegauss

from bench import scaling as manual
from widegauss import ACTIVATIONS
from widegauss.bench import estimates, machine, rivals, scaling, timing
from widegauss.bench.problems import Problem, require_equal

RATES = {"matmul_gflops": 100.0, "bandwidth_gb_per_s": 10.0}
SMALL = ("--inputs", 5, "--batch", 4)


@pytest.fixture
def hurried(monkeypatch, tmp_path):
    """Timings are short, and torch.compile only traces."""
    compile_ = torch.compile
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")
    monkeypatch.setattr(machine, "rates", lambda *_: RATES)
    monkeypatch.setattr(scaling, "LONG_ROUND", 0)
    monkeypatch.setattr(torch, "compile", lambda f, **k: compile_(f, backend="eager", **k))


def bench(*flags):
    status, output = widegauss("bench", *flags, "--out", "out")
    assert status == 0, status
    with open("out/scaling.json") as file:
        return output, json.load(file)["cases"]


def statuses(case):
    return {name: found["status"] for name, found in case["contenders"].items()}


def test_it_takes_the_users_shapes_and_writes_json_and_plots(hurried, tmp_path, capsys):
    output, cases = bench(*SMALL, "--width", "32, 16", "--classes", "3,20", "--dtype", "float64")
    assert [case["size"] for case in cases] == [16, 32, 16, 32]
    assert all(set(statuses(case).values()) == {"ok"} for case in cases)
    assert "5 inputs, 20 classes, batch 4, relu, float64, scalar std0, diagonal Q" in output
    assert cases[0]["limits"]["bytes"] == 8 * 16 * (5 + 2 * 3)
    assert all(word in output for word in ("torch.compile", "eager", "limit", " ms, "))
    assert "shapes 4/4" in capsys.readouterr().err
    for plot in ("time", "memory"):
        assert (tmp_path / f"out/scaling-{plot}.png").read_bytes().startswith(b"\x89PNG")


def test_a_shape_that_will_not_fit_is_skipped_with_the_reason(hurried):
    output, (fits, huge) = bench("--width", f"8,{2**32}", "--batch", 2)
    assert set(statuses(fits).values()) == {"ok"}
    assert all("GB of memory" in status for status in statuses(huge).values())
    assert "Skipped widegauss at width 4,294,967,296: it needs about" in output


def test_with_nothing_to_measure_it_still_reports(hurried):
    output, _ = bench(*SMALL, "--width", 8, "--cap", 0)
    assert output.count("over the cap of 0 s") == 3


def test_earlier_results_are_replaced_only_when_asked_and_finished(hurried, tmp_path, monkeypatch):
    flags, saved = (*SMALL, "--width", 8, "--cap", 0), tmp_path / "out" / "scaling.json"
    saved.parent.mkdir()
    saved.write_text("earlier")
    assert "--overwrite" in widegauss("bench", *flags, "--out", "out")[0]
    with monkeypatch.context() as killed:
        killed.setattr(scaling, "measure", lambda *_: sys.exit("killed"))
        assert widegauss("bench", *flags, "--out", "out", "--overwrite")[0] == "killed"
    assert saved.read_text() == "earlier"
    assert len(bench(*flags, "--overwrite")[1]) == 1
    assert len(list(saved.parent.iterdir())) == 3


def test_results_that_appear_meanwhile_are_kept(hurried, tmp_path, monkeypatch):
    theirs = tmp_path / "out" / "scaling.json"
    monkeypatch.setattr(machine, "rates", lambda *_: (theirs.write_text("theirs"), RATES)[1])
    assert "meanwhile" in widegauss("bench", *SMALL, "--width", 8, "--cap", 0, "--out", "out")[0]
    assert theirs.read_text() == "theirs"


def test_every_contender_runs_under_autocast(hurried, monkeypatch):
    seen, function = {}, Problem.function

    def watched(problem, contender):
        def call(*tensors):
            if tensors[0].is_cpu:
                seen[contender] = torch.is_autocast_enabled("cpu")
            return function(problem, contender)(*tensors)

        return call

    monkeypatch.setattr(Problem, "function", watched)
    output, (case,) = bench("--inputs", 20, "--batch", 16, "--width", 64, "--autocast")
    assert set(statuses(case).values()) == {"ok"} and "float32 under autocast" in output
    assert seen == {"fused": True, "compiled": True, "eager": True}
    assert "is for float32" in widegauss("bench", "--autocast", "--dtype", "float64")[0]


def test_on_a_gpu_the_rival_also_runs_with_tf32(hurried, monkeypatch):
    on_gpu = scaling.Sweep(Problem(8, 2, inputs=5, device="cuda"), "width", [8])
    assert on_gpu.contenders == ["fused", "compiled", "tf32", "eager"]
    seen, problem = [], Problem(8, 2, inputs=5, batch=4)
    problem.tensors[1].register_hook(lambda _: seen.append(torch.get_float32_matmul_precision()))
    for contender in ("tf32", "compiled"):
        problem.step(contender)()
    assert seen == ["high", "highest"]


def test_a_quick_run_stops_starting_shapes(hurried, monkeypatch):
    monkeypatch.setattr("widegauss.cli.benchmark._QUICK_START", 0)
    assert "the time of a quick run is spent" in bench("--quick")[0]


def test_a_rival_that_fails_or_disagrees_is_skipped_with_the_reason(hurried, monkeypatch):
    def no_compiler(*_, **__):
        raise RuntimeError("no compiler\nand more")

    monkeypatch.setattr(torch, "compile", no_compiler)
    monkeypatch.setattr(rivals, "diagonal_only", lambda variance, weight: variance @ weight.T)
    _, (case,) = bench(*SMALL, "--width", 8, "--covariance", "diagonal")
    found = statuses(case)
    assert found["fused"] == "ok" and found["compiled"].endswith("no compiler")
    assert "differs from the fused op" in found["eager"]


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--width", "1,024", "no commas inside a number"),
        ("--classes", "0", "--classes is '0'"),
        ("--batch", "", "--batch is ''"),
        ("--activation", "rleu", "rleu"),
        ("--covariance", "half", "half"),
        ("--device", "abacus", "abacus"),
    ],
)
def test_bad_flags(flag, value, message, hurried, tmp_path):
    assert message in widegauss("bench", flag, value)[0]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_rival_runs_in_16_bits(activation, dtype):
    problem = Problem(16, 3, activation, inputs=5, batch=4, dtype=dtype)
    assert {result.dtype for result in problem.step("eager")()} == {dtype}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_has_a_rival_that_agrees_and_traces(activation, hurried):
    problem = Problem(16, 3, activation, inputs=5, batch=4)
    require_equal(activation, problem.step("compiled")(), problem.step("fused")())
    assert estimates.working_bytes(problem, "eager") > estimates.trained_bytes(problem)


def test_the_limit_is_the_fastest_route(monkeypatch):
    def times(routes, **_):
        assert routes["widegauss"]() is None  # the real kernel, which writes its result in place
        return {name: timing.Timing.of([0.1 if name == "widegauss" else 1.0]) for name in routes}

    monkeypatch.setattr(machine, "interleaved", times)
    rates = machine.rates("cpu")
    assert rates["matmul_gflops"] == pytest.approx(10 * rates["routes_gflops"]["torch.mm"])


def test_the_manuals_sweeps_run_through_it(hurried, tmp_path):
    sweeps = [replace(sweep, sizes=[4]) for sweep in manual.sweeps("cpu", quick=True)]
    cases = scaling.run(sweeps, tmp_path / "scaling.json", cap=20)["cases"]
    assert [list(statuses(case).values()) for case in cases] == [["ok"] * n for n in (4, 3, 4)]
