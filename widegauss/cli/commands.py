"""The `widegauss` command."""

import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from widegauss import native
from widegauss.cli import kernels, runs
from widegauss.cli.recipes import built_in_recipes, read_recipe

app = typer.Typer(
    help="Train wide stochastic networks, and certify their error.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
DataOption = Annotated[
    Path | None, typer.Option(help="A folder of IDX files, or an .npz with x and y.")
]
DeviceOption = Annotated[str, typer.Option(help="cpu, cuda, cuda:1, ...")]


@app.command()
def train(
    recipe: Annotated[
        str, typer.Argument(help=f"A TOML file, or one of: {', '.join(built_in_recipes())}.")
    ],
    data: DataOption = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder; by default a new one under runs/.")
    ] = None,
    device: DeviceOption = "cpu",
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the last finished epoch.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier run in the folder.")
    ] = False,
) -> None:
    """Train a recipe, certify it, and print the certificate."""
    try:
        run = runs.train_run(
            read_recipe(recipe),
            data=data,
            out=out,
            device=device,
            resume=resume,
            overwrite=overwrite,
        )
    except KeyboardInterrupt:
        print("widegauss: interrupted. The same command with --resume goes on.", file=sys.stderr)
        raise typer.Exit(130) from None
    print(run.certificate)
    if run.test_error is not None:
        print(f"The stochastic network's test error is {run.test_error:.4f}.")
    print(f"Saved in {run.folder}, after {run.seconds:.0f} s.")


@app.command()
def verify(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    data: DataOption = None,
    device: DeviceOption = "cpu",
) -> None:
    """Check a run's certificate against its model and its data."""
    cert, held = runs.verify_run(run, data=data, device=device)
    print(*(f"ok: {line}" for line in held), cert, sep="\n")


app.command()(kernels.doctor)
app.command()(kernels.build)


def main() -> None:
    try:
        app(prog_name="widegauss")
    except (
        ValueError,
        TypeError,
        OSError,
        MemoryError,
        FloatingPointError,
        native.BuildError,
        torch.OutOfMemoryError,
    ) as error:
        sys.exit(f"widegauss: {error}")
