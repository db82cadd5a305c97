"""Keeps the module paths of earlier releases importable, for programs and for pickles."""

import functools
import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each released module, and the modules that now hold what it had. All are under `widegauss`.
_HOMES = {
    **{name: f"_utils.{name}" for name in ("checks", "files", "hashing", "progress", "ranks")},
    **{name: f"reference.{name}" for name in ("arguments", "lattice", "linear")},
    **{f"recipes{part}": f"cli.recipes{part}" for part in ("", ".building", ".recipe")},
    **{f"runs{part}": f"cli.runs{part}" for part in ("", ".folder", ".plot", ".run")},
    "bounds": "ops.kl_inverse",
    "certificates.berry_esseen": "certificates.kinds.berry_esseen",
    "certificates.certificate": "certificates.inequalities certificates.certify",
    "certificates.certify": "certificates.redrawing certificates.guards",
    "certificates.monte_carlo": "certificates.kinds.monte_carlo",
    "certificates.precision": "certificates.guards",
    "examples": "data.examples",
    "nn.deep": "nn.conversion",
    "nn.description": "nn.formats.format2 nn.formats.layers",
    "nn.gaussian": "nn.fixed",
    "nn.head": "nn.heads",
    "nn.likeness": "data.likeness",
    "nn.per_example": "nn.sampling.per_example",
    "nn.tail": "nn.conversion.tail",
    "objectives": "training.objectives",
    "priors": "workflows",
    "saving": "nn.saving",
    "selftest": "ops.selftest",
}
HOMES = {f"widegauss.{old}": homes.split() for old, homes in _HOMES.items()}


def _find(old: str, name: str) -> Any:
    for home in () if name.startswith("__") and name != "__all__" else HOMES[old]:
        module = importlib.import_module(f"widegauss.{home}")
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module {old!r} has no attribute {name!r}")


class _Forwarder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if fullname in HOMES else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_find, module.__name__)


def forward_old_paths() -> None:
    """Call it once the package is imported: a module that still exists forwards what it lost."""
    forwarder = _Forwarder()
    for name in HOMES.keys() & sys.modules.keys():
        forwarder.exec_module(sys.modules[name])
    sys.meta_path.append(forwarder)
