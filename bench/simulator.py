"""Serves the CUDA ops from nvcc's PTX, in GPGPU-Sim, through the emulator's driver.

The simulator's folder holds `toolchain/`, a conda environment with CUDA 12.9 and g++, and
`gpgpu-sim/`, a built checkout. docs/cuda.md has the details.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from widegauss.native import build

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path[:0] = [str(TESTS), str(TESTS / "cuda")]
from emulator import SHIM, Emulator, EmulatorError  # noqa: E402

GPU = "configs/tested-cfgs/SM86_RTX3070/gpgpusim.config"
# One multiprocessor, and no time for the launch. The GPU's file leaves a shuffle's timing unset.
SETTINGS = [
    "-gpgpu_n_clusters 1",
    "-gpgpu_kernel_launch_latency 0",
    "-ptx_opcode_latency_int 4,4,4,4,21,32",
    "-ptx_opcode_initiation_int 2,2,2,2,2,4",
]
VALUES_ONLY = "-gpgpu_ptx_sim_mode 1"
LOWEST_LATENCY = "-ptx_opcode_latency_fp 1,1,1,1,39"
COPY_CONSTRUCTOR = "arg_buffer_t(const arg_buffer_t &a) : m_src_op(a.m_src_op) { make_copy(a); }"
_COMPLAINT = re.compile(r".*(?:ERROR|Execution error|Syntax error|Parse error|unpredictable).*")


@dataclass(frozen=True)
class Launch:
    kernel: str
    cycles: int
    instructions: int  # summed over the threads
    registers: int
    spilled_bytes: int


def compile_driver(simulator: Path, sources: Path, folder: Path) -> Path:
    """The emulator's driver and the kernels in `sources`, as one program in `folder`."""
    tools = simulator / "toolchain" / "bin"
    if not (tools / "nvcc").is_file() or not (simulator / "gpgpu-sim" / GPU).is_file():
        raise FileNotFoundError(f"{simulator} must hold toolchain/bin/nvcc and gpgpu-sim/{GPU}")
    header = simulator / "gpgpu-sim" / "src" / "cuda-sim" / "ptx_ir.h"
    if not re.search(r"arg_buffer_t\(const arg_buffer_t &\w+\)", header.read_text()):
        raise ValueError(
            "this simulator frees a device function's arguments twice. Add this line to the class "
            f"arg_buffer_t in {header}, and build it again:\n{COPY_CONSTRUCTOR}"
        )
    nvcc = [str(tools / "nvcc"), "-ccbin", str(tools / "x86_64-conda-linux-gnu-g++"), "-arch=sm_86"]
    flags = ["-std=c++20", "-O2", "-DNDEBUG", "-Xptxas=-v", f"-I{sources}", "-x", "cu", "-c"]
    files = sorted((sources / "cuda").glob("*.cu"))
    objects = {
        f"{path.stem}.o": [*nvcc, *flags, str(path), "-o", f"{path.stem}.o"]
        for path in [*files, SHIM / "driver.cpp"]
    }
    # With the new tags, LD_LIBRARY_PATH can put the simulator in the place of CUDA's runtime.
    link = [
        *nvcc,
        "--cudart",
        "shared",
        "-Xlinker=--enable-new-dtags",
        *objects,
        "-o",
        build.LIBRARY,
    ]
    folder.mkdir(parents=True, exist_ok=True)
    return build.run(build.Plan(objects, link), folder, folder / "build.log")


class Simulator(Emulator):
    """Has the ops of the emulator. `launches` gets the figures of the last op's kernels."""

    def __init__(self, simulator: Path, program: Path, *settings: str, **geometry: Any) -> None:
        super().__init__(program, **geometry)
        self.simulator, self.folder = simulator, program.parent
        self.log, self.log_read = self.folder / "simulator.log", 0
        self.launches: list[Launch] = []
        gpu = (simulator / "gpgpu-sim" / GPU).read_text()
        (self.folder / "gpgpusim.config").write_text("\n".join([gpu, *SETTINGS, *settings, ""]))

    def _start(self, **pipes: Any) -> subprocess.Popen[bytes]:
        self.log.write_bytes(b"")
        self.log_read = 0
        tools = self.simulator / "toolchain"
        variables = {
            "GPGPUSIM_LOG": str(self.log),
            "CUDA_INSTALL_PATH": str(tools),
            "CUOBJDUMP_SIM_FILE": "unused",
            "CUDA_LAUNCH_BLOCKING": "1",
            "LD_LIBRARY_PATH": f"{self.simulator / 'gpgpu-sim' / 'lib'}:{tools / 'lib'}",
        }
        return subprocess.Popen(
            [self.program], cwd=self.folder, env=os.environ | variables, **pipes
        )

    def _exchange(self, request: bytes, size: int) -> bytes:
        reply = super()._exchange(request, size)
        with self.log.open(errors="replace") as log:
            log.seek(self.log_read)
            news, self.log_read = log.read(), log.tell()
        if complaint := _COMPLAINT.search(news):  # after which it may go on, with wrong values
            raise EmulatorError(complaint[0])
        timed = r"^kernel_name = (\w+).*?^gpu_sim_cycle = (\d+).*?^gpu_sim_insn = (\d+)"
        self.launches = [self._launch(*found) for found in re.findall(timed, news, re.M | re.S)]
        return reply

    def _launch(self, symbol: str, cycles: str, instructions: str) -> Launch:
        report = (self.folder / "build.log").read_text().split(f"entry function '{symbol}'")[1]
        spilled, registers = re.search(
            r"(\d+) bytes spill stores.*?Used (\d+)", report, re.S
        ).groups()
        name = subprocess.check_output(["c++filt", "-p", symbol], text=True)
        kernel = re.search(r"\w+_kernel.*", name)[0]
        return Launch(kernel, int(cycles), int(instructions), int(registers), int(spilled))
