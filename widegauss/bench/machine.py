"""What this machine is, what it can do at best, and how much memory a call takes."""

import ctypes
import gc
import json
import os
import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from widegauss import native
from widegauss.bench.timing import Work, interleaved


def _product_routes(left: Tensor, right: Tensor) -> dict[str, Work]:
    out, kernels = torch.empty_like(left), native.kernels(left.device)
    routes: dict[str, Work] = {"torch.mm": lambda: torch.mm(left, right, out=out)}
    if left.is_cpu and left.dtype == torch.float32:
        if kernels is not None:
            packed = kernels.matrix_product.default
            routes["widegauss"] = lambda: packed(left, right, False, 1.0, None, out, False, False)
        if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
            linear = torch.ops.mkldnn._linear_pointwise
            routes["oneDNN"] = lambda: linear(left, right, None, "none", [], "")
    return routes


def rates(device: str, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    """The rate of a matrix product by its fastest route, and a copy's bytes read plus written."""
    size = 8192 if torch.device(device).type == "cuda" else 2048
    routes = _product_routes(*torch.randn(2, size, size, device=device, dtype=dtype))
    source, copy = torch.ones(2, 2**26, device=device)
    times = interleaved({**routes, "copy": lambda: copy.copy_(source)}, device=device)
    gflops = {route: 2 * size**3 / times[route].low / 1e9 for route in routes}
    return {
        "matmul_gflops": max(gflops.values()),
        "bandwidth_gb_per_s": 2 * source.nbytes / times["copy"].low / 1e9,
        "routes_gflops": gflops,
    }


def _field(path: str, name: str) -> int:
    line = next(s for s in Path(path).read_text().splitlines() if s.startswith(f"{name}:"))
    return int(line.split()[1]) * 1024


def free_bytes(device: str) -> int:
    if torch.device(device).type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    try:
        free = _field("/proc/meminfo", "MemAvailable")
    except OSError:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return free
    return min(free, limit - _field("/proc/self/status", "VmRSS"))


def peak_bytes(work: Work, device: str) -> int | None:
    """The most that `work` adds to the memory in use, its results included.

    On a CPU this is resident memory, so it counts the kernels' own scratch. None without Linux.
    """
    gc.collect()
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or freed pages would be reused without being counted
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    except (OSError, AttributeError):
        work()
        return None
    before = _field("/proc/self/status", "VmRSS")
    work()
    return max(0, _field("/proc/self/status", "VmHWM") - before)


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return platform.processor()
    fields = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    name = fields.get("model name", platform.machine())
    if "cpu family" not in fields:
        return name
    return f"{name} (family {fields['cpu family']}, model {fields['model']})"


def _torch_has_huge_pages() -> bool:
    """It reads THP_MEM_ALLOC_ENABLE at its first allocation, and then aligns blocks to pages."""
    return torch.empty(2**24, device="cpu").data_ptr() % os.sysconf("SC_PAGE_SIZE") == 0


def environment(device: torch.device | str = "cpu") -> dict[str, Any]:
    """The hardware and the versions."""
    info = native.backend_info(device)
    found = {
        "processor": _processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30, 1),
        "system": f"{platform.system()} {platform.machine()} {' '.join(platform.libc_ver())}",
        "huge_pages_for_torch": _torch_has_huge_pages(),
        "python": platform.python_version(),
    }
    kept = ("widegauss", "torch", "device", "backend", "instructions", "compiler")
    found |= {key: info[key] for key in kept if key in info}
    if torch.device(device).type == "cuda":
        found["gpu"] = torch.cuda.get_device_name(device)
    return found


def write_json(path: Path, results: dict[str, Any], device: torch.device | str = "cpu") -> None:
    """Writes `results` with the environment. A `Timing` becomes an object."""
    path.parent.mkdir(parents=True, exist_ok=True)
    record = {"environment": environment(device), **results}
    path.write_text(json.dumps(record, indent=1, default=vars) + "\n")
