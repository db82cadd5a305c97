"""The commands that build and test the kernels."""

from typing import Annotated

import torch
import typer

from widegauss import native
from widegauss.cli.runs.run import usable_device
from widegauss.native import build as building
from widegauss.native import cpu_plan
from widegauss.ops import selftest


def doctor() -> None:
    """Show the toolchain, the cache and the back ends, and test the kernels."""
    for name, find in (
        ("C++ compiler", lambda: " ".join(cpu_plan.find_compiler())),
        ("ninja", building.find_ninja),
    ):
        try:
            print(f"{name}: {find()}")
        except native.BuildError as error:
            print(f"{name}: {error}")
    healthy, cards = True, range(torch.cuda.device_count())
    for device in ("cpu", *(f"cuda:{card}" for card in cards)):
        info = native.backend_info(device)
        print(device, *(f"  {key}: {value}" for key, value in info.items()), sep="\n")
        if info["backend"] != "native":
            healthy = False
            continue
        for op, gap in selftest.compare(torch.device(device)).items():
            passed = gap <= selftest.TOLERANCE
            healthy &= passed
            print(f"  self-test {op}: {'ok' if passed else 'FAILED'} (error {gap:.1e})")
    if not cards:
        print("cuda: no card is visible")
    raise typer.Exit(0 if healthy else 1)


def build(device: Annotated[str, typer.Option(help="cpu, cuda, cuda:1, ...")] = "cpu") -> None:
    """Compile the kernels ahead of their first use."""
    info = native.backend_info(usable_device(device))
    if info["backend"] != "native":
        raise native.BuildError(info["reason"])
    print(f"The kernels are in {info['library']}")
