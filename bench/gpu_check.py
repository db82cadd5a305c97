"""Everything that needs a GPU, in one offline run of under ten minutes.

    python -m bench.gpu_check --out gpu-check.json [--data MNIST]

It builds the kernels, runs the GPU tests and compute-sanitizer side by side, and then, with the
card to itself, a recipe and the timings. The exit status is 0 only if every step ran and passed.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import widegauss as wg
from bench import rivals, timing
from widegauss.native import BuildError, cuda_plan

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-rf", "--tb=short", "-p", "no:cacheprovider"]
KERNEL_TESTS = "tests/cuda/test_card.py::test_matches_the_reference"
WIDEGAUSS = [sys.executable, "-m", "widegauss"]
# Seconds from the start by which each stage must end. What one leaves over goes to the next.
DEADLINES = {
    "build": 150,
    "checks": 330,
    "recipe": 410,
    "step": 440,
    "design_shapes": 510,
    "scaling": 590,
}
WORST_BOUND = 0.26  # of either recipe, if it trained as it does on a CPU
DESIGN_SHAPES = [(10, 1024, 2**18), (2, 1024, 2**18), (10, 8, 2**20)]  # outputs, rows, units
Step = dict[str, Any]


def run(command: Sequence[str], deadline: float, **variables: str) -> Step:
    start, timed_out = time.monotonic(), False
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            process.wait(max(deadline - start, 0))
        except subprocess.TimeoutExpired:
            timed_out = True
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        lines = log.read().decode(errors="replace").splitlines()
    return {
        "status": "timed out" if timed_out else "failed" if process.returncode else "passed",
        "seconds": round(time.monotonic() - start, 1),
        "command": list(command),
        "output": lines if len(lines) <= 400 else [*lines[:100], "...", *lines[-300:]],
    }


def build(deadline: float) -> Step:
    """It fails unless both libraries load, and the CUDA one passes its self-test."""
    return run([*WIDEGAUSS, "build", "--device", "cuda"], deadline)


def recipe(device: str, mnist: Path | None, deadline: float) -> dict[str, Step]:
    """Trains and certifies on `device`, and verifies on the CPU. `digits` needs no files."""
    name, data = ("digits", []) if mnist is None else ("mnist", ["--data", str(mnist.resolve())])
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / name
        command = [*WIDEGAUSS, "train", name, *data, "--out", str(out), "--device", device]
        trained = run(command, deadline)
        if trained["status"] != "passed":
            return {"train": trained}
        trained["bound"] = json.loads((out / "certificate.json").read_text())["bound"]
        if trained["bound"] > WORST_BOUND:
            trained["status"] = f"certified only {trained['bound']:.4f}"
        return {"train": trained, "verify": run([*WIDEGAUSS, "verify", str(out), *data], deadline)}


def find_sanitizer() -> str | None:
    folders = [os.environ.get("PATH", ""), str(cuda_plan.USUAL_FOLDER / "cuda" / "bin")]
    with contextlib.suppress(BuildError):
        folders.append(str(Path(cuda_plan.find_toolkit().nvcc).resolve().parent))
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def sanitize(tool: str, deadline: float) -> Step:
    program = find_sanitizer()
    if program is None:
        return {"status": "not run", "seconds": 0, "output": ["compute-sanitizer was not found"]}
    command = [program, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    # Torch's allocator would hide a stray access inside one of its large blocks.
    return run([*command, *PYTEST, KERNEL_TESTS], deadline, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def benchmark(module: str, options: Sequence[str], deadline: float) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "results.json"
        step = run([sys.executable, "-m", module, *options, "--out", str(out)], deadline)
        return {**step, "results": json.loads(out.read_text()) if out.is_file() else None}


def design_shape(outputs: int, rows: int, units: int, device: str) -> dict[str, Any]:
    """output_moments with relu in float32, forward and backward, with all four gradients."""
    options: dict[str, Any] = {"device": device, "requires_grad": True}
    mean, var = torch.randn(rows, units, **options), torch.empty(rows, units, **options)
    weights = [torch.randn(outputs, units, **options), torch.rand(outputs, units, **options)]
    tensors = (mean, torch.nn.init.uniform_(var, 0.5, 1.5), *weights)
    incoming = [torch.randn(rows, *[outputs] * rank, device=device) for rank in (1, 2)]
    spare = torch.empty_like(mean)

    def both_ways(op: Callable[..., Any]) -> timing.Work:
        return lambda: torch.autograd.grad(op(*tensors, activation="relu"), tensors, incoming)

    work = {
        "widegauss": both_ways(wg.output_moments),
        "torch.compile": both_ways(torch.compile(rivals.output_moments, dynamic=False)),
        "copy": lambda: spare.copy_(mean.detach()),
    }
    times = timing.interleaved(work, device=device)
    fused = times["widegauss"].median
    return {
        "shape": {"rows": rows, "units": units, "outputs": outputs},
        "seconds": {name: vars(found) for name, found in times.items()},
        # The op must move six such matrices (two read twice, two written), and a copy moves two.
        "share_of_copy_bandwidth": 3 * times["copy"].median / fused,
        "speedup_over_compile": times["torch.compile"].median / fused,
    }


def time_design_shapes(out: Path) -> None:
    found = []
    for outputs, rows, units in DESIGN_SHAPES:
        found.append(shape := design_shape(outputs, rows, units, "cuda"))
        timing.write_json(out, {"shapes": found}, "cuda")
        print(
            f"{rows} x {units}, {outputs} classes: "
            f"{1e3 * shape['seconds']['widegauss']['median']:.2f} ms, "
            f"{shape['share_of_copy_bandwidth']:.0%} of a copy's bandwidth, "
            f"{shape['speedup_over_compile']:.1f} times torch.compile",
            flush=True,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--data", type=Path, help="MNIST's IDX files; else `digits` is trained")
    parser.add_argument("--design-shapes", action="store_true", help="only time those shapes")
    arguments = parser.parse_args()
    out = arguments.out
    if not torch.cuda.is_available():
        parser.exit(2, "there is no CUDA device, so nothing was checked\n")
    os.environ["WIDEGAUSS_BACKEND"] = "native"
    if arguments.design_shapes:
        time_design_shapes(out)
        return 0
    out.parent.mkdir(parents=True, exist_ok=True)
    by = {stage: time.monotonic() + seconds for stage, seconds in DEADLINES.items()}
    steps: dict[str, Step] = {}
    versions = {"torch": torch.__version__, "cuda": torch.version.cuda, "python": sys.version}
    results = {"gpu": torch.cuda.get_device_name(), **versions, "steps": steps}

    def record(name: str, step: Step) -> None:
        steps[name] = step
        out.write_text(json.dumps(results, indent=1) + "\n")
        print(f"{name}: {step['status']} in {step['seconds']} s", flush=True)
        print("".join(f"    {line}\n" for line in step["output"][-6:]), end="", flush=True)

    record("build", build(by["build"]))
    if steps["build"]["status"] == "passed":
        with ThreadPoolExecutor() as pool:
            checks = {"tests": pool.submit(run, [*PYTEST, "-k", "cuda"], by["checks"])}
            for tool in ("memcheck", "racecheck"):
                checks[tool] = pool.submit(sanitize, tool, by["checks"])
            for name, future in checks.items():
                record(name, future.result())
        for name, step in recipe("cuda", arguments.data, by["recipe"]).items():
            record(name, step)
        for name, module, options in (
            ("step", "bench.training", ["step", "many-classes", "--device", "cuda"]),
            ("design_shapes", "bench.gpu_check", ["--design-shapes"]),
            ("scaling", "bench.scaling", ["--device", "cuda", "--quick"]),
        ):
            record(name, benchmark(module, options, by[name]))
    print(f"results are in {out}")
    return int(any(step["status"] != "passed" for step in steps.values()))


if __name__ == "__main__":
    sys.exit(main())
