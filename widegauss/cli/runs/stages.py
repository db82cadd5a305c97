"""A recipe as the arguments of `run_pipeline`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from widegauss._utils import files
from widegauss._utils.writing import StrPath
from widegauss.cli.recipes import Recipe
from widegauss.cli.recipes.building import (
    recipe_data,
    recipe_network,
    training_options,
    wide_options,
)
from widegauss.cli.recipes.tables import recipe_table
from widegauss.cli.runs.folder import POSTERIOR_CHECKPOINT, PRIOR_CHECKPOINT
from widegauss.data.examples import Examples, as_examples
from widegauss.tables.prior import TablePrior, learn_table_prior
from widegauss.training import checkpoint
from widegauss.workflows import LearnedPrior, learned_means

_DELTA, _DELTA_MC = 0.025, 0.01


@dataclass(frozen=True)
class Task:
    """A recipe's data, and its network or the way to learn its prior."""

    prior: nn.Module | LearnedPrior
    classes: list[str]
    examples: Examples
    test: Examples | None

    @property
    def counted(self) -> Examples:
        """The examples that the prior does not see."""
        if not isinstance(self.prior, LearnedPrior):
            return self.examples
        return self.examples.subset(self.prior.split.rows(len(self.examples))[1])


def array_task(
    recipe: Recipe, path: StrPath | None, device: torch.device, work: Path, progress: bool
) -> Task:
    data = recipe_data(recipe, path)
    net = recipe_network(recipe, data).to(device)
    classes = [str(label) for label in range(net.out_features)]
    test = None if data.test is None else as_examples(*data.test, net.out_features)
    examples = as_examples(*data.train, net.out_features)
    if recipe.learned_prior is None:
        return Task(net, classes, examples, test)
    options = training_options(recipe.learned_prior, classes)
    prior = learned_means(net, **options, checkpoint=work / PRIOR_CHECKPOINT, progress=progress)
    return Task(prior, classes, examples, test)


def table_task(recipe: Recipe, path: StrPath | None, device: torch.device, progress: bool) -> Task:
    table = recipe_table(recipe, path)
    options = training_options(recipe.learned_prior or {}, table.schema.classes)
    options.pop("share", None)
    options |= {"model": wide_options(recipe), "device": device, "progress": progress}
    options["groups"] = table.split.prior_groups()

    def learn(seen: Examples, held_out: Examples, sample_weight: None) -> TablePrior:
        prior = learn_table_prior(table.schema.spec(), seen, held_out, **options)
        prior.net.provenance.prior_choices = recipe.prior_choices
        return prior

    names = [column.name for column in table.schema.columns]
    prior = LearnedPrior(table.split, learn, column_names=names)
    return Task(prior, table.schema.classes, table.examples, table.test)


def _drop_if_of_an_earlier_encoder(path: Path) -> None:
    """A table's prior has no checkpoint. Up to format 3, its encoder held exact cells, so it is not
    made again, and the few epochs of the posterior start anew."""
    if path.exists() and files.read_tensors(path, "checkpoint", checkpoint.FORMAT_VERSION)[2] <= 3:
        path.unlink()


def posterior_options(
    recipe: Recipe, task: Task, work: Path, progress: bool
) -> dict[str, Any] | None:
    if recipe.is_table and recipe.certify.get("single"):
        return None  # the single network is the prior's, so a posterior would go unused
    if recipe.is_table:
        _drop_if_of_an_earlier_encoder(work / POSTERIOR_CHECKPOINT)
    return {
        "delta": recipe.certify.get("delta", _DELTA),
        **training_options(recipe.fit, task.classes),
        "checkpoint": work / POSTERIOR_CHECKPOINT,
        "progress": progress,
    }


def check_certifying(recipe: Recipe) -> None:
    if recipe.certify.get("by_class") and not recipe.certify.get("single"):
        raise ValueError("bounds by class are for a single network: pass --single too")
    if "group" in recipe.data and not recipe.certify.get("single"):
        raise ValueError("a bound for rows in groups is for a single network: pass --single too")


def certifying_options(recipe: Recipe, task: Task, progress: bool) -> dict[str, Any]:
    options = dict(recipe.certify)
    of_single: dict[str, Any] = {
        key: options.pop(key) for key in ("by_class", "candidates") if key in options
    }
    shared = {
        "class_names": task.classes if recipe.is_table else None,
        "assume_independent": options.pop("assume_independent", False),
        "progress": progress,
    }
    if not options.pop("single", False):
        return options | shared
    # The same confidence as without --single. Nothing is sampled, so delta_mc is free to spend.
    delta = options.get("delta", _DELTA)
    if options.get("method") != "berry_esseen":
        delta += options.get("delta_mc", _DELTA_MC)
    return {"delta": delta, **of_single, **shared}
