"""Everything that needs a GPU, in one offline run of under ten minutes.

    python -m bench.gpu_check --out gpu-check.json [--data MNIST] [--only STAGE ...]

It builds the kernels, runs the GPU tests and compute-sanitizer side by side, and then, with the
GPU to itself, a recipe and the timings. The exit status is 0 only if every step ran and passed.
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
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from widegauss.native import BuildError, cuda_plan

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-rf", "--tb=short", "-p", "no:cacheprovider"]
KERNEL_TESTS = "tests/cuda/test_gpu.py::test_matches_the_reference"
WIDEGAUSS = [sys.executable, "-m", "widegauss"]
# Seconds from the start by which each stage must end. What one leaves over goes to the next.
DEADLINES = {
    "build": 150,
    "checks": 360,
    "recipe": 420,
    "step": 450,
    "large-shapes": 510,
    "libraries": 540,
    "scaling": 590,
}
BENCHMARKS = {
    "step": ["bench.training", "step", "many-classes", "--device", "cuda"],
    "large-shapes": ["bench.gpu", "large-shapes"],
    "libraries": ["bench.gpu", "cublas", "cusolver"],
    "scaling": ["bench.scaling", "--device", "cuda", "--quick"],
}
WORST_BOUND = 0.26  # of either recipe, if it trained as it does on a CPU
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
    with ThreadPoolExecutor() as pool:
        pool.submit(run, [*WIDEGAUSS, "build"], deadline)  # a head start for the CPU's
        return run([*WIDEGAUSS, "build", "--device", "cuda"], deadline)


def tests(deadline: float) -> Step:
    """All that need a GPU. Three cores are left to the sanitizers."""
    workers = min(max((os.cpu_count() or 1) - 3, 1), 13)
    command = [*PYTEST, "-m", "gpu", "-n", str(workers), "--dist", "worksteal"]
    return run(command, deadline, OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")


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
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    return run([*command, *PYTEST, KERNEL_TESTS], deadline, **variables)


def benchmark(module: str, options: Sequence[str], deadline: float) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "results.json"
        step = run([sys.executable, "-m", module, *options, "--out", str(out)], deadline)
        return {**step, "results": json.loads(out.read_text()) if out.is_file() else None}


CHECKS = {"tests": tests, **{tool: partial(sanitize, tool) for tool in ("memcheck", "racecheck")}}
STAGES = [*CHECKS, "recipe", *BENCHMARKS]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--data", type=Path, help="MNIST's IDX files; else `digits` is trained")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, help="after the build")
    parser.add_argument("--design-shapes", action="store_true", help="only time the large shapes")
    arguments = parser.parse_args()
    out, chosen = arguments.out, ["large-shapes"] if arguments.design_shapes else arguments.only
    if not torch.cuda.is_available():
        parser.exit(2, "there is no CUDA device, so nothing was checked\n")
    os.environ["WIDEGAUSS_BACKEND"] = "native"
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
            checks = {
                name: pool.submit(check, by["checks"])
                for name, check in CHECKS.items()
                if name in chosen
            }
            for name, future in checks.items():
                record(name, future.result())
        if "recipe" in chosen:
            for name, step in recipe("cuda", arguments.data, by["recipe"]).items():
                record(name, step)
        for name, (module, *options) in BENCHMARKS.items():
            if name in chosen:
                record(name, benchmark(module, options, by[name]))
    print(f"results are in {out}")
    return int(any(step["status"] != "passed" for step in steps.values()))


if __name__ == "__main__":
    sys.exit(main())
