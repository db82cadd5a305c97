"""Keeps the module paths of earlier releases importable, for programs and for pickles."""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def _moved(old: str, new: str, modules: str) -> dict[str, str]:
    return {old + name: new + name for name in modules.split()}


def _joined(old: str, modules: str, new: str) -> dict[str, str]:
    return {old + name: new for name in modules.split()}


_ARGUMENTS = (
    "ops.arguments ops.kl ops.probability _utils.precision reference.linear reference.diagonal"
)
# Each released module, and the modules that now hold what it had. All are under `widegauss`.
_HOMES = {
    **_moved("", "_utils.", "checks files hashing progress ranks"),
    **_moved("", "reference.", "lattice linear"),
    **_moved("", "apps.", "export saving"),
    **_moved("", "apps.cli.", "recipes recipes.building recipes.recipe runs runs.folder runs.run"),
    "arguments": _ARGUMENTS,
    "bounds": "ops.kl_inverse",
    "examples": "data.examples",
    "objectives": "training.objectives",
    "priors": "workflows",
    "runs.plot": "apps.cli.runs.report",
    "selftest": "ops.selftest",
    **_moved("certificates.", "certificates.kinds.", "berry_esseen monte_carlo"),
    "certificates.certificate": "certificates.inequalities certificates.certify",
    "certificates.certify": "certificates.redrawing certificates.guards",
    "certificates.kind": "certificates.record",
    "certificates.precision": "certificates.guards",
    "certificates.single": "certificates.certify",
    "certificates.stochastic": "_compat.old_files",
    "cli": "apps.cli",
    **_moved("cli.", "apps.cli.", "commands kernels recipes runs"),
    **_moved("cli.recipes.", "apps.cli.recipes.", "building recipe schema tables"),
    **_moved("cli.runs.", "apps.cli.runs.", "folder report rows run shipping stages"),
    "cli.runs.plot": "apps.cli.runs.report",
    **_moved("data.", "apps.readers.", "idx npz sources stored"),
    "data.schema": "apps.tables.schema",
    "data.cells": "apps.tables.cells _utils.text",
    **_joined("data.", "likeness overlap split", "data.unseen audit.overlap"),
    "data.repeats": "audit.copies",
    "data.table": "apps.tables.csv_file",
    "features": "apps.features",
    **_joined("features.", "contrast deskew frequencies gradients windows", "apps.features.images"),
    **_joined("features.", "scaling step", "apps.features.step"),
    "features.feature_map": "apps.features.feature_map",
    **_moved("native.", "native.", "architectures cuda_library"),
    **_moved("nn.", "apps.", "conversion conversion.check conversion.stochastic conversion.tail"),
    "nn.conversion.twins": "apps.conversion.layers",
    "nn.deep": "apps.conversion",
    **_joined("nn.", "formats formats.format2 formats.layers", "nn.description"),
    "nn.formats.format1": "_compat.format1",
    "nn.gaussian": "nn.fixed",
    **_joined("nn.", "head heads heads.base heads.deep heads.linear heads.wide", "nn.heads"),
    "nn.likeness": "data.unseen audit.overlap",
    "nn.pipeline": "nn.base",
    **_joined("nn.", "sampling sampling.networks", "nn.network_sampling nn.network"),
    "nn.sampling.heads": "nn.head_sampling",
    "nn.sampling.per_example": "nn.per_example",
    "nn.saving": "apps.saving",
    "nn.table": "apps.tables.encoder",
    "nn.tail": "apps.conversion.tail",
    **_joined("ops.moments.", "contraction shared", "ops.arguments ops.moments.contraction"),
    "ops.moments.tiles": "ops.moments.tiles",
    "ops.products": "ops.moments.contraction",
    "reference.activations": "ops.plain reference.activation ops.moments.layer",
    "reference.arguments": _ARGUMENTS,
    "reference.deep": "ops.plain ops.moments.deep",
    **_joined("reference.", "kl moments", "ops.plain"),
    "reference.kl_inverse": "ops.plain reference.divergence ops.kl_inverse",
    **_moved("reference.", "reference.", "linear tiles"),
    "reference.losses": "ops.plain",
    "reference.maximum": "ops.moments.maximum",
    "reference.probability": "ops.plain reference.orthant",
    "reference.windows": "ops.plain ops.moments.windows",
    "sklearn": "apps.sklearn",
    "training.advice": "training.loop",
    "training.augment": "training.batches",
    "training.committee": "apps.tables.committee",
    **_joined("training.", "optimiser parallel step", "training.step"),
    "training.table": "apps.tables.prior",
    "_utils.checks": "_utils.checks",
}
HOMES = {f"widegauss.{old}": homes.split() for old, homes in _HOMES.items()}
# Tried where the old name is not found.
_RENAMED = {
    "CARD_ELEMENTS": "GPU_ELEMENTS",
    "Lead": "ArgumentChecker",
    "Network": "NetworkTensors",
    "Pipeline": "BaseNetwork",
    "Step": "TrainingStep",
    "Twins": "LayerConverter",
    "beside": "like",
    "exact": "to_float64",
    "for_cards": "for_gpus",
    "is_for_the_blas": "uses_products",
    "of_card": "of_gpu",
    "on_inputs": "warn_of_input_scale",
    "on_result": "warn_of_poor_result",
    "plain_product": "dense",
    "whole": "integer",
}


def _find(old: str, name: str) -> Any:
    if not name.startswith("__") or name == "__all__":
        for candidate in (name, _RENAMED.get(name, name)):
            for home in HOMES[old]:
                names = vars(importlib.import_module(f"widegauss.{home}"))
                if candidate in names:
                    return names[candidate]
        if f"{old}.{name}" in HOMES:
            return importlib.import_module(f"{old}.{name}")
    raise AttributeError(f"module {old!r} has no attribute {name!r}")


class _KeepsNames(ModuleType):
    """A module that has its own use for the name of an old submodule, such as `export`.

    Importing the submodule would overwrite that name.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if not (isinstance(value, ModuleType) and isinstance(value.__loader__, _Forwarder)):
            super().__setattr__(name, value)


class _Forwarder(Loader):
    """Runs a module's own code, if it still exists, and forwards the names that it lacks."""

    def __init__(self, own: Any) -> None:
        self.own = own

    def exec_module(self, module: ModuleType) -> None:
        if self.own is not None:
            module.__loader__ = module.__spec__.loader = self.own  # type: ignore[union-attr]
            self.own.exec_module(module)
        else:
            package, _, name = module.__name__.rpartition(".")
            parent = sys.modules[package]
            if name in vars(parent) or name in getattr(parent, "__all__", ()):
                parent.__class__ = _KeepsNames
        _forward(module)


def _forward(module: ModuleType) -> None:
    vars(module)["__getattr__"] = functools.partial(_find, module.__name__)
    if any(old.startswith(f"{module.__name__}.") for old in HOMES):
        vars(module).setdefault("__path__", [])


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        if name not in HOMES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:  # a folder of stale bytecode has no loader
            spec = ModuleSpec(name, None)
        spec.loader = _Forwarder(spec.loader)
        return spec


def forward_old_paths() -> None:
    for name in HOMES.keys() & sys.modules.keys():
        _forward(sys.modules[name])
    sys.meta_path.insert(0, _Finder())
