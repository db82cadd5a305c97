"""The `widegauss` command."""

import io
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from widegauss import native
from widegauss.cli import benchmark, kernels, runs
from widegauss.cli.recipes import built_in_recipes, read_recipe
from widegauss.cli.runs.run import usable_device

app = typer.Typer(
    help="Train wide stochastic networks, and certify their error.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Decimal(StrEnum):
    POINT = "point"
    COMMA = "comma"


class DateOrder(StrEnum):
    DAY_FIRST = "day-first"
    MONTH_FIRST = "month-first"


class Allowable(StrEnum):
    UNEVEN_ROWS = "uneven-rows"
    MULTILINE_CELLS = "multiline-cells"
    NEW_CATEGORIES = "new-categories"


_DATA_HELP = "A CSV file, a folder of IDX files, or an .npz with x and y."
RunArgument = Annotated[Path, typer.Argument(help="A run folder.")]
DataOption = Annotated[Path | None, typer.Option(help=_DATA_HELP)]
NewDataOption = Annotated[Path, typer.Option(help=f"{_DATA_HELP} Of two splits, the test split.")]
DecimalOption = Annotated[
    Decimal | None, typer.Option(help="The decimal mark, for numbers such as 1,234 in a CSV file.")
]
AllowOption = Annotated[
    list[Allowable] | None,
    typer.Option(help="What only looks like a mistake in this table. Repeat it for several."),
]
DeviceOption = Annotated[str, typer.Option(help="cpu, cuda, cuda:1, ...")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace a file at --out.")]
IndependentOption = Annotated[
    bool,
    typer.Option(
        "--assume-independent",
        help="Declare the rows independent, whatever they look like. The bound will say so.",
    ),
]


@app.command()
def train(
    recipe: Annotated[
        str, typer.Argument(help=f"A TOML file, or one of: {', '.join(built_in_recipes())}.")
    ],
    data: DataOption = None,
    target: Annotated[str | None, typer.Option(help="The table's column to predict.")] = None,
    single: Annotated[
        bool | None,
        typer.Option(help="Certify one deterministic network, which can predict and be exported."),
    ] = None,
    by_class: Annotated[
        bool | None, typer.Option("--by-class", help="With --single, bound each class's error too.")
    ] = None,
    balanced: Annotated[
        bool, typer.Option("--balanced", help="Train as if all classes were equally common.")
    ] = False,
    text: Annotated[
        list[str] | None,
        typer.Option(help="A column of categories, whatever it holds. Repeat it for several."),
    ] = None,
    decimal: DecimalOption = None,
    allow: AllowOption = None,
    dates: Annotated[
        DateOrder | None, typer.Option(help="For dates such as 01/02/2020 that do not show it.")
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option(help="A class of the table's target, such as NA. Repeat it for every class."),
    ] = None,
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
    drop: Annotated[
        list[str] | None,
        typer.Option(help="A column to leave out, such as a row number. Repeat it for several."),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(help="The column that says which rows belong together, such as the patient."),
    ] = None,
    assume_independent: IndependentOption = False,
) -> None:
    """Train a recipe, certify it, and print the certificate."""
    settings = read_recipe(recipe).with_flags(
        target=target,
        text=text or None,
        drop=drop or None,
        group=group,
        decimal=decimal,
        dates=dates,
        classes=classes or None,
        allow=allow or None,
        single=single,
        by_class=by_class,
        assume_independent=assume_independent or None,
        class_weight="balanced" if balanced else None,
    )
    try:
        run = runs.train_run(
            settings, data=data, out=out, device=device, resume=resume, overwrite=overwrite
        )
    except KeyboardInterrupt:
        print("widegauss: interrupted. The same command with --resume goes on.", file=sys.stderr)
        raise typer.Exit(130) from None
    print(run.certificate)
    if run.test_error is not None:
        kind = "single" if settings.certify.get("single") else "stochastic"
        print(f"The {kind} network's test error is {run.test_error:.4f}.")
    print(f"Saved in {run.folder}, after {run.seconds:.0f} s. Its report.html is for a reviewer.")


@app.command()
def verify(
    run: RunArgument,
    data: DataOption = None,
    device: DeviceOption = "cpu",
) -> None:
    """Check a run's certificate against its model and its data."""
    cert, held = runs.verify_run(run, data=data, device=device)
    print(*(f"ok: {line}" for line in held), cert, sep="\n")


@app.command()
def predict(
    run: RunArgument,
    data: NewDataOption,
    out: Annotated[Path | None, typer.Option(help="A CSV file; by default it is printed.")] = None,
    decimal: DecimalOption = None,
    allow: AllowOption = None,
    device: DeviceOption = "cpu",
    overwrite: OverwriteOption = False,
) -> None:
    """Predict a class for each new row, with a run's single network."""
    place = usable_device(device)
    rows = runs.predict_run(
        run, data, out=out, device=place, decimal=decimal, allow=allow or (), overwrite=overwrite
    )
    if out is not None:
        print(f"Saved {rows:,} predictions in {out}.")


@app.command()
def certify(
    run: RunArgument,
    data: NewDataOption,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Declare that the network never learned from the rows.")
    ] = False,
    by_class: Annotated[
        bool, typer.Option("--by-class", help="Bound each class's error too.")
    ] = False,
    out: Annotated[Path | None, typer.Option(help="A JSON file for the certificate.")] = None,
    decimal: DecimalOption = None,
    allow: AllowOption = None,
    device: DeviceOption = "cpu",
    overwrite: OverwriteOption = False,
    assume_independent: IndependentOption = False,
) -> None:
    """Print a hold-out bound for a run's single network, on new labelled rows."""
    cert = runs.certify_run(
        run,
        data,
        fresh=fresh,
        by_class=by_class,
        out=out,
        device=usable_device(device),
        decimal=decimal,
        allow=allow or (),
        overwrite=overwrite,
        assume_independent=assume_independent,
    )
    print(cert)


@app.command()
def export(
    run: RunArgument,
    out: Annotated[Path, typer.Option(help="An .onnx or a .pt2 file.")],
    overwrite: OverwriteOption = False,
    assume_independent: IndependentOption = False,
) -> None:
    """Write a run's single network as a file that runs without widegauss."""
    print(runs.export_run(run, out, overwrite=overwrite, assume_independent=assume_independent))
    print(f"Saved in {out}.")


app.command()(benchmark.bench)
app.command()(kernels.doctor)
app.command()(kernels.build)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"widegauss: warning: {_in_flags(message)}", file=sys.stderr)


def _in_flags(message: object) -> str:
    text = str(message).replace("fresh=True", "--fresh")
    return text.replace("assume_independent=True", "--assume-independent")


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """A termination or a hang-up then exits as an error does, which removes unfinished files."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        fatal = []
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a table's names, whatever the locale
    try:
        with warnings.catch_warnings(), _unwinding_on_signals():
            warnings.showwarning = _show_warning
            app(prog_name="widegauss")
    except (
        ImportError,
        ValueError,
        TypeError,
        OSError,
        MemoryError,
        FloatingPointError,
        native.BuildError,
        torch.OutOfMemoryError,
    ) as error:
        sys.exit(f"widegauss: {_in_flags(error)}")
