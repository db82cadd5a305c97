"""What a run's single network is for: predicting, certifying on new rows, and exporting."""

import csv
import os
import shutil
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import IO

import torch

from widegauss import saving
from widegauss._utils import writing
from widegauss._utils.writing import StrPath
from widegauss.certificates import Certificate, VerificationError, certify_held_out
from widegauss.certificates.wording import class_name
from widegauss.cli.recipes import read_recipe
from widegauss.cli.runs import folder
from widegauss.cli.runs.rows import NewRows
from widegauss.exporting import exported_certificate, exported_content
from widegauss.nn import SingleNet, TableEncoder
from widegauss.tables.cells import as_spreadsheet_text

_BATCH_ROWS = 512


def load_single(run: StrPath) -> SingleNet:
    folder.require(run, folder.CERTIFICATE_FILE, folder.RECIPE_FILE)
    path = Path(run, folder.SINGLE_FILE)
    if not path.is_file():
        raise FileNotFoundError(
            f"{run} has no single network: train it with --single. The bound of a stochastic "
            "network does not cover its mean weights"
        )
    net = saving.load(path)
    if not isinstance(net, SingleNet):
        raise ValueError(f"{path} is not a single network")
    return net


def _certified_single(run: StrPath) -> SingleNet:
    net = load_single(run)
    if net.certified() != Certificate.load(Path(run, folder.CERTIFICATE_FILE)):
        raise VerificationError(
            f"{folder.CERTIFICATE_FILE} or {folder.SINGLE_FILE} was changed: they do not belong "
            "together"
        )
    return net


def _new_rows(
    run: StrPath, data: StrPath, device: torch.device, decimal: str | None, allow: Collection[str]
) -> NewRows:
    recipe = read_recipe(Path(run, folder.RECIPE_FILE))
    return NewRows(_certified_single(run).to(device), recipe, data, decimal, allow)


def _check_writable(
    out: StrPath | None, overwrite: bool, run: StrPath, data: StrPath | None = None
) -> None:
    """Only `overwrite` replaces a file, and never one that the command reads."""
    if out is None:
        return
    inputs = [Path(run, name) for name in folder.RUN_FILES] + ([Path(data)] if data else [])
    if Path(out).resolve() in [path.resolve() for path in inputs]:
        raise FileExistsError(f"{out} is the data, or a file of the run: choose another --out")
    if Path(out).is_dir():
        raise IsADirectoryError(f"{out} is a folder, but --out must name a file")
    if os.path.lexists(out) and not overwrite:
        raise FileExistsError(f"{out} already exists: choose another --out, or pass --overwrite")


def _write_predictions(rows: NewRows, file: IO[str]) -> int:
    net, count = rows.net, 0
    target = net.scaler.schema["target"] if isinstance(net.scaler, TableEncoder) else "label"
    classes = (class_name(net.certificate, number) for number in range(net.out_features))
    cells = [[as_spreadsheet_text(name)] for name in classes]
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([as_spreadsheet_text(target)])
    for chunk in rows.inputs():
        for x in chunk.split(_BATCH_ROWS):
            writer.writerows(cells[label] for label in net.predict(x).tolist())
        count += len(chunk)
    return count


def predict_run(
    run: StrPath,
    data: StrPath,
    *,
    out: StrPath | None = None,
    device: torch.device | str = "cpu",
    decimal: str | None = None,
    allow: Collection[str] = (),
    overwrite: bool = False,
) -> int:
    """Writes a CSV of one column, to `out` or to standard output, and returns its length."""
    _check_writable(out, overwrite, run, data)
    rows = _new_rows(run, data, torch.device(device), decimal, allow)
    if out is None:
        # A table can be refused at its last row, and must then leave no predictions behind.
        with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as held:
            count = _write_predictions(rows, held)
            held.seek(0)
            shutil.copyfileobj(held, sys.stdout)
        return count
    with (
        writing.replacing(out, overwrite=overwrite) as temporary,
        temporary.open("w", encoding="utf-8", newline="") as file,
    ):
        return _write_predictions(rows, file)


def certify_run(
    run: StrPath,
    data: StrPath,
    *,
    fresh: bool = False,
    by_class: bool = False,
    out: StrPath | None = None,
    device: torch.device | str = "cpu",
    decimal: str | None = None,
    allow: Collection[str] = (),
    overwrite: bool = False,
    assume_independent: bool = False,
) -> Certificate:
    """A hold-out bound on new labelled rows, at the run's confidence. The run stays as it is."""
    _check_writable(out, overwrite, run, data)
    rows = _new_rows(run, data, torch.device(device), decimal, allow)
    own = rows.net.certificate
    cert = certify_held_out(
        rows.net,
        rows.examples(),
        delta=own.delta,
        by_class=by_class,
        fresh=fresh,
        class_names=own.class_names or None,
        groups=rows.groups(),
        assume_independent=assume_independent,
    )
    if out is not None:
        writing.write_atomically(out, cert.to_json(), overwrite=overwrite)
    return cert


def export_run(
    run: StrPath, out: StrPath, *, overwrite: bool = False, assume_independent: bool = False
) -> Certificate:
    """Returns the certificate as the file states it."""
    _check_writable(out, overwrite, run)
    net = _certified_single(run)
    content = exported_content(net, out, None, assume_independent)
    writing.write_atomically(out, content, overwrite=overwrite)
    return exported_certificate(net, assume_independent)
