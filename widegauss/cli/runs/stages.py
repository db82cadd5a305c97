"""The stages of a run: the prior, the posterior, and the certificate."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from widegauss._utils.files import StrPath
from widegauss.certificates import Certificate, certify, certify_single
from widegauss.certificates.single import certify_group_split
from widegauss.cli.recipes import Recipe
from widegauss.cli.recipes.building import (
    recipe_data,
    recipe_network,
    training_options,
    wide_options,
)
from widegauss.cli.recipes.tables import recipe_table
from widegauss.data.examples import Examples, as_examples
from widegauss.data.groups import GroupSplit
from widegauss.nn import Network, SingleNet
from widegauss.training import History, fit, learn_prior
from widegauss.training.table import learn_table_prior

_DELTA, _DELTA_MC = 0.025, 0.01


@dataclass(frozen=True)
class Task:
    """A network at its prior, with its data."""

    net: Network
    classes: list[str]
    examples: Examples
    counted: Examples  # those that the prior did not see
    test: Examples | None
    prior_history: History = field(default_factory=list)
    group_split: GroupSplit | None = None


def array_task(
    recipe: Recipe, path: StrPath | None, device: torch.device, work: Path, progress: bool
) -> Task:
    data = recipe_data(recipe, path)
    net = recipe_network(recipe, data).to(device)
    classes = [str(label) for label in range(net.out_features)]
    test = None if data.test is None else as_examples(*data.test, net.out_features)
    examples = counted = as_examples(*data.train, net.out_features)
    training_options(recipe.fit, classes)  # a mistake here should not wait for the prior
    if recipe.learned_prior is not None:
        options = training_options(recipe.learned_prior, classes)
        checkpoint = work / "prior.checkpoint"
        counted = learn_prior(net, examples, **options, checkpoint=checkpoint, progress=progress)
    return Task(net, classes, examples, counted, test)


def table_task(recipe: Recipe, path: StrPath | None, device: torch.device, progress: bool) -> Task:
    table = recipe_table(recipe, path)
    options = training_options(recipe.learned_prior or {}, table.schema.classes)
    options.pop("share", None)
    prior = learn_table_prior(
        table.schema.spec(),
        table.seen,
        table.held_out,
        wide_options(recipe),
        **options,
        device=device,
        progress=progress,
    )
    prior.net.provenance.prior_choices = recipe.prior_choices
    classes = table.schema.classes
    return Task(
        prior.net,
        classes,
        table.examples,
        table.held_out,
        table.test,
        prior.history,
        table.group_split,
    )


def train_posterior(recipe: Recipe, task: Task, work: Path, progress: bool) -> History:
    if recipe.is_table and recipe.certify.get("single"):
        return []  # the single network is the prior's, so a posterior would go unused
    options = {"delta": recipe.certify.get("delta", _DELTA)}
    if recipe.is_table or recipe.learned_prior is not None:
        options["warmup_epochs"] = 0
    options |= training_options(recipe.fit, task.classes)
    checkpoint = work / "posterior.checkpoint"
    return fit(task.net, task.counted, **options, checkpoint=checkpoint, progress=progress)


def check_certifying(recipe: Recipe) -> None:
    if recipe.certify.get("by_class") and not recipe.certify.get("single"):
        raise ValueError("bounds by class are for a single network: pass --single too")
    if "group" in recipe.data and not recipe.certify.get("single"):
        raise ValueError("a bound for rows in groups is for a single network: pass --single too")


def certify_task(
    recipe: Recipe, task: Task, progress: bool
) -> tuple[Certificate, SingleNet | None]:
    options = dict(recipe.certify)
    single = {key: options.pop(key) for key in ("by_class", "candidates") if key in options}
    names = task.classes if recipe.is_table else None
    if not options.pop("single", False):
        cert = certify(task.net, task.examples, **options, class_names=names, progress=progress)
        return cert, None
    # The same confidence as without --single. Nothing is sampled, so delta_mc is free to spend.
    delta = options.get("delta", _DELTA)
    if options.get("method") != "berry_esseen":
        delta += options.get("delta_mc", _DELTA_MC)
    if task.group_split is None:
        result = certify_single(
            task.net, task.examples, delta=delta, **single, class_names=names, progress=progress
        )
    else:
        single.pop("candidates", None)
        result = certify_group_split(
            task.net, task.examples, task.group_split, delta=delta, **single, class_names=names
        )
    return result.certificate, result.net
