"""From a recipe to a certified model."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from widegauss import saving
from widegauss._utils import writing
from widegauss._utils.writing import StrPath
from widegauss.certificates import Certificate, VerificationError, evaluate, verify
from widegauss.certificates.certify import METHODS
from widegauss.certificates.sample import own_names
from widegauss.cli.recipes import Recipe, read_recipe
from widegauss.cli.recipes.building import recipe_data, recipe_network, wide_options
from widegauss.cli.recipes.tables import read_labelled
from widegauss.cli.runs import folder, report, stages
from widegauss.cli.runs.report import history_png
from widegauss.cli.runs.shipping import load_single
from widegauss.data.examples import Examples, as_examples
from widegauss.data.readers.sources import Data
from widegauss.nn import Network, TableEncoder, WideNet
from widegauss.tables.doubts import ALLOWABLE, Doubts
from widegauss.tables.prior import table_network
from widegauss.tables.schema import Schema
from widegauss.workflows import run_pipeline


@dataclass(frozen=True)
class Run:
    folder: Path
    certificate: Certificate
    test_error: float | None
    seconds: float


def usable_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"the device {name!r} cannot be used: {str(error).splitlines()[0]}"
        ) from None


def train_run(
    recipe: Recipe,
    *,
    data: StrPath | None = None,
    out: StrPath | None = None,
    device: str = "cpu",
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Run:
    """Trains and certifies `recipe`, and writes the run folder `out`."""
    started = time.perf_counter()
    stages.check_certifying(recipe)
    run = folder.default_folder(recipe.name, resume, overwrite) if out is None else Path(out)
    with folder.working_folder(run, resume=resume, overwrite=overwrite) as work:
        place = usable_device(device)
        writing.write_atomically(work / folder.RECIPE_FILE, recipe.text.encode())
        if recipe.is_table:
            task = stages.table_task(recipe, data, place, progress)
        else:
            task = stages.array_task(recipe, data, place, work, progress)
        result = run_pipeline(
            task.prior,
            task.examples,
            stages.posterior_options(recipe, task, work, progress),
            stages.certifying_options(recipe, task, progress),
            single=recipe.certify.get("single", False),
            after_training=lambda net: saving.save(net, work / saving.MODEL_FILE),
        )
        cert, history = result.certificate, result.history
        if result.single is not None:
            saving.save(result.single, work / folder.SINGLE_FILE)
        certified = result.net if result.single is None else result.single
        test_error = None if task.test is None else evaluate(certified, task.test)
        cert.save(work / folder.CERTIFICATE_FILE)

        plot = history_png(history, recipe.name, cert.bound, result.prior_history)
        writing.write_atomically(work / folder.PLOT_FILE, plot)
        page = report.render(
            recipe, task, cert, certified, run=run, data=data, test_error=test_error, plot=plot
        )
        writing.write_atomically(work / folder.REPORT_FILE, page.encode())
        seconds = time.perf_counter() - started
        summary = {
            "test_error": test_error,
            "seconds": seconds,
            "history": history,
            "prior_history": result.prior_history,
        }
        writing.write_atomically(work / folder.HISTORY_FILE, json.dumps(summary, indent=1).encode())
    return Run(run, cert, test_error, seconds)


def _training_examples(
    recipe: Recipe, net: Network, data: StrPath | None
) -> tuple[Examples, Tensor | None]:
    """With their groups, if they have any."""
    if isinstance(net.scaler, TableEncoder):
        schema = Schema.from_spec(net.scaler.schema)
        # The certificate's hash says whether these are the rows that training read.
        table = read_labelled(data, schema.target, Doubts(ALLOWABLE))[0]
        return table.coded(schema), table.groups(schema.group)
    return as_examples(*recipe_data(recipe, data).train), None


def _prior_of(recipe: Recipe, net: Network, examples: Examples) -> Network:
    if isinstance(net.scaler, TableEncoder):
        return table_network(net.scaler, **wide_options(recipe))
    return recipe_network(recipe, Data(examples.spread(1), None))


def _settings(net: Network) -> dict[str, Any]:
    return {key: value for key, value in net.describe().items() if key != "scaler"}


def verify_run(
    run: StrPath, *, data: StrPath | None = None, device: str = "cpu", progress: bool = True
) -> tuple[Certificate, list[str]]:
    """`verify` on a run folder, whose prior must also be its recipe's."""
    folder.require(run, folder.CERTIFICATE_FILE, folder.RECIPE_FILE, saving.MODEL_FILE)
    cert = Certificate.load(Path(run, folder.CERTIFICATE_FILE))
    recipe, net = read_recipe(Path(run, folder.RECIPE_FILE)), saving.load(run)
    examples, groups = _training_examples(recipe, net, data)
    if cert.prior_choices < recipe.prior_choices:
        raise VerificationError("prior_choices was changed: the recipe declares more")
    certified: Any = net if cert.method in METHODS else load_single(run)
    certified.to(usable_device(device))
    held = verify(cert, certified, examples, progress=progress, groups=groups)
    if cert.class_names not in ((), own_names(certified)):
        raise VerificationError("the class names were changed: they are not the model's")
    if certified is not net and net.weights_hash() != certified.source.weights_hash():
        raise VerificationError(f"{saving.MODEL_FILE} was changed: it is not the single network's")
    if isinstance(net, WideNet) and _settings(net) != _settings(_prior_of(recipe, net, examples)):
        raise VerificationError("the prior or the recipe was changed: their settings differ")
    return cert, held
