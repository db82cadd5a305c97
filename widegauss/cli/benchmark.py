"""The command `widegauss bench`."""

import itertools
import math
import os
import re
import secrets
import tempfile
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from widegauss._utils.writing import write_atomically
from widegauss.activations import resolve
from widegauss.cli.runs.run import usable_device
from widegauss.training.step import chosen_covariance

Dtype = StrEnum("Dtype", "float32 float64 bfloat16 float16")
_WIDTHS, _QUICK_WIDTHS = "1024,4096,16384,65536", "1024,16384"
_FILES = ("scaling.json", "scaling.partial.json", "scaling-time.png", "scaling-memory.png")
_CAP, _QUICK_CAP = 20.0, 1.5  # seconds for one call
_QUICK_START = 55.0  # seconds, after which a last shape still has time to compile and run


def _sizes(flag: str, text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch("[1-9][0-9]{0,9}", word) for word in words):
        raise ValueError(
            f"--{flag} is {text!r}, but must list whole numbers from 1 to 9999999999, "
            "such as 1024,65536, with no commas inside a number"
        )
    return sorted(set(map(int, words)))


def bench(
    inputs: Annotated[str, typer.Option(help="The number of inputs.")] = "784",
    width: Annotated[
        str | None, typer.Option(help="The hidden layer's.", show_default=_WIDTHS)
    ] = None,
    classes: Annotated[str, typer.Option(help="The number of outputs.")] = "10",
    batch: Annotated[str, typer.Option(help="The number of examples.")] = "256",
    activation: Annotated[str, typer.Option(help="relu, sin, gelu, ...")] = "relu",
    dtype: Annotated[Dtype, typer.Option(help="Of every tensor.")] = Dtype.float32,
    autocast: Annotated[
        bool, typer.Option("--autocast", help="Run every contender under autocast, in bfloat16.")
    ] = False,
    covariance: Annotated[
        str, typer.Option(help="full, diagonal, or auto: full up to 16 classes, as in training.")
    ] = "auto",
    scalar_std: Annotated[
        bool, typer.Option(help="One fixed deviation for the first layer, or one for each weight.")
    ] = True,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:1, ...")] = "cpu",
    quick: Annotated[
        bool, typer.Option("--quick", help="End within two minutes, and skip what would not.")
    ] = False,
    cap: Annotated[
        float | None,
        typer.Option(help="Skip calls of more seconds.", min=0, show_default=f"{_CAP:g}"),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder for the results; by default a new one in runs/.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace earlier results in that folder.")
    ] = False,
) -> None:
    """Time network_moments beside eager torch and torch.compile. Each size may be a list: 2,10."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # the ops have 2 MiB pages, so rivals do too
    from widegauss.bench import report, scaling
    from widegauss.bench.problems import Problem

    width = (_QUICK_WIDTHS if quick else _WIDTHS) if width is None else width
    given = {"width": width, "classes": classes, "inputs": inputs, "batch": batch}
    sizes = {name: _sizes(name, text) for name, text in given.items()}
    axis = next((name for name, listed in sizes.items() if len(listed) > 1), "width")
    resolve(activation)
    settings: dict[str, Any] = {"activation": activation, "scalar_std": scalar_std}
    settings |= {"device": str(usable_device(device)), "dtype": getattr(torch, dtype)}
    if autocast and dtype != Dtype.float32:
        raise ValueError(f"--autocast is for float32 tensors, but --dtype is {dtype}")
    sweeps = []
    for shape in itertools.product(*{**sizes, axis: sizes[axis][-1:]}.values()):
        largest = dict(zip(sizes, shape, strict=True))
        form = chosen_covariance(covariance, largest["classes"])
        base = Problem(**{**largest, **settings}, covariance=form, autocast=autocast)
        sweeps.append(scaling.Sweep(base, axis, sizes[axis]))

    folder = Path("runs", time.strftime("bench-%Y%m%d-%H%M%S")) if out is None else out
    if not overwrite and (earlier := [name for name in _FILES if os.path.lexists(folder / name)]):
        raise FileExistsError(
            f"{folder / earlier[0]} already exists: choose another --out, or pass --overwrite"
        )
    cap = (_QUICK_CAP if quick else _CAP) if cap is None else cap
    seconds = _QUICK_START if quick else math.inf
    # Until it is published, the result has a name that nothing else can have taken.
    measured = folder / f"scaling.{secrets.token_hex(4)}"
    results = scaling.run(sweeps, measured, cap=cap, seconds=seconds)
    print(report.tables(results))
    write_atomically(folder / "scaling.json", measured.read_bytes(), overwrite=overwrite)
    measured.unlink()
    with tempfile.TemporaryDirectory() as drawn:
        for plot in report.draw(results, Path(drawn, "scaling")):
            write_atomically(folder / plot.name, plot.read_bytes(), overwrite=overwrite)
    print(f"\nSaved in {folder}: scaling.json, scaling-time.png and scaling-memory.png.")
