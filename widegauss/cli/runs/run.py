"""From a recipe to a certified model."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from widegauss._utils import files
from widegauss._utils.files import StrPath
from widegauss.certificates import Certificate, VerificationError, certify, evaluate, verify
from widegauss.cli.recipes import Recipe, read_recipe
from widegauss.cli.recipes.building import recipe_data, recipe_network, training_options
from widegauss.cli.runs import folder
from widegauss.cli.runs.plot import history_png
from widegauss.data.examples import as_examples
from widegauss.nn import WideNet, saving
from widegauss.nn.description import describe
from widegauss.training import fit
from widegauss.workflows import learn_prior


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
    run = folder.default_folder(recipe.name, resume, overwrite) if out is None else Path(out)
    with folder.working_folder(run, resume=resume, overwrite=overwrite) as work:
        place, examples = usable_device(device), recipe_data(recipe, data)
        net = recipe_network(recipe, examples).to(place)
        test = None if examples.test is None else as_examples(*examples.test, net.out_features)
        files.write_atomically(work / folder.RECIPE_FILE, recipe.text.encode())
        counted = as_examples(*examples.train, net.out_features)
        options = {"delta": recipe.certify.get("delta", 0.025), **training_options(recipe.fit)}
        if recipe.learned_prior is not None:
            prior = training_options(recipe.learned_prior)
            counted = learn_prior(
                net, counted, **prior, checkpoint=work / "prior.checkpoint", progress=progress
            )
            options.setdefault("warmup_epochs", 0)
        history = fit(
            net, counted, **options, checkpoint=work / "posterior.checkpoint", progress=progress
        )
        saving.save(net, work / saving.MODEL_FILE)
        cert = certify(net, *examples.train, **recipe.certify, progress=progress)
        test_error = None if test is None else evaluate(net, test)
        cert.save(work / folder.CERTIFICATE_FILE)
        files.write_atomically(work / "history.png", history_png(history, recipe.name, cert.bound))
        seconds = time.perf_counter() - started
        summary = {"test_error": test_error, "seconds": seconds, "history": history}
        files.write_atomically(work / "history.json", json.dumps(summary, indent=1).encode())
    return Run(run, cert, test_error, seconds)


def verify_run(
    run: StrPath, *, data: StrPath | None = None, device: str = "cpu", progress: bool = True
) -> tuple[Certificate, list[str]]:
    """`verify` on a run folder, whose prior must also be its recipe's."""
    for name in (folder.CERTIFICATE_FILE, folder.RECIPE_FILE, saving.MODEL_FILE):
        if not Path(run, name).is_file():
            raise FileNotFoundError(f"{run} is not a run folder: it has no {name}")
    cert = Certificate.load(Path(run, folder.CERTIFICATE_FILE))
    recipe, net = read_recipe(Path(run, folder.RECIPE_FILE)), saving.load(run)
    examples = recipe_data(recipe, data)
    if cert.prior_choices < recipe.prior_choices:
        raise VerificationError("prior_choices was changed: the recipe declares more")
    held = verify(cert, net.to(usable_device(device)), *examples.train, progress=progress)
    if isinstance(net, WideNet) and describe(net) != describe(recipe_network(recipe, examples)):
        raise VerificationError("the prior or the recipe was changed: their settings differ")
    return cert, held
