"""The kinds of GPU, and the code that runs on each. GPUs are numbers: 90 stands for sm_90."""

import os
import re
from collections.abc import Collection, Sequence

import torch

from widegauss.native.build import BuildError

# The names that TORCH_CUDA_ARCH_LIST may use.
FAMILIES = {
    "maxwell": "5.0 5.2+PTX",
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
}


def of_gpu(device: torch.device | int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def visible() -> list[int]:
    return sorted({of_gpu(i) for i in range(torch.cuda.device_count())})


def listed() -> tuple[list[int], list[int]]:
    """The GPUs in TORCH_CUDA_ARCH_LIST, and those of them that also ask for PTX."""
    given = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    words = re.findall(r"[^\s;,]+", given.lower())
    gpus, with_ptx = set(), set()
    for word in " ".join(FAMILIES.get(word, word) for word in words).lower().split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+ptx)?", word)
        if match is None:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST is {given!r}, but must list versions or families, "
                "such as '8.0;9.0+PTX' or 'Ampere;Hopper'"
            )
        gpu = int(match[1] + match[2])
        gpus.add(gpu)
        if match[3]:
            with_ptx.add(gpu)
    return sorted(gpus), sorted(with_ptx)


def codes_for(
    known: Collection[int], gpus: Sequence[int], with_ptx: Collection[int] = ()
) -> list[str]:
    """What an nvcc that knows `known` should make: sm_90 is machine code, and compute_90 is PTX.

    A GPU that is newer than it gets PTX, for its driver. One that is too old gets nothing.
    """
    codes = []
    for gpu in gpus:
        nearest = max((number for number in known if number <= gpu), default=None)
        if nearest == gpu:
            codes.append(f"sm_{gpu}")
        if nearest is not None and (nearest != gpu or gpu in with_ptx):
            codes.append(f"compute_{nearest}")
    return list(dict.fromkeys(codes))


def runs_on(codes: Sequence[str], gpu: int) -> bool:
    """Machine code runs on later GPUs of its own generation, and PTX on any later GPU."""
    for code in codes:
        kind, number = code.split("_")
        if int(number) <= gpu and (kind == "compute" or int(number) // 10 == gpu // 10):
            return True
    return False
