"""What this machine can do at best, and how much memory a call takes."""

import ctypes
import gc
import os
from pathlib import Path

import torch

from bench.timing import Work, interleaved


def rates(device: str) -> dict[str, float]:
    """The float32 matrix-product rate, and the bandwidth of a copy (read plus written)."""
    size = 8192 if torch.device(device).type == "cuda" else 2048
    left, right, product = (torch.randn(size, size, device=device) for _ in range(3))
    source, copy = (torch.ones(2**26, device=device) for _ in range(2))
    times = interleaved(
        {"product": lambda: torch.mm(left, right, out=product), "copy": lambda: copy.copy_(source)},
        device=device,
    )
    return {
        "matmul_gflops": 2 * size**3 / times["product"].median / 1e9,
        "bandwidth_gb_per_s": 2 * source.nbytes / times["copy"].median / 1e9,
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
