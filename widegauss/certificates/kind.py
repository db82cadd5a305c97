"""What a kind of certificate must supply. Each is one file in kinds/, and is found there."""

import importlib
import math
import pkgutil
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

from widegauss._utils import checks
from widegauss.data.examples import Examples

if TYPE_CHECKING:
    from widegauss.certificates.certificate import Certificate


class VerificationError(ValueError):
    """A certificate does not hold for this model and data. The message names the cause."""


def require(condition: bool, cause: str) -> None:
    if not condition:
        raise VerificationError(cause)


def close(recorded: float, found: float, tolerance: float = 1e-12) -> bool:
    return math.isclose(recorded, found, rel_tol=tolerance, abs_tol=tolerance)


def percent(share: float, *, up: bool = True) -> str:
    return f"{(math.ceil if up else math.floor)(round(share * 1e4, 9)) / 100:g}%"


def rounded_up(value: float) -> str:
    return f"{math.ceil(value * 1e5) / 1e5:.5f}"


class Kind:
    """The arithmetic, the wording and the verification of the certificates of one `method`."""

    method: ClassVar[str]
    _all: ClassVar[dict[str, "Kind"]] = {}

    def __init_subclass__(cls) -> None:
        if "method" in vars(cls):
            Kind._all[cls.method] = cls()

    @staticmethod
    def of(method: str) -> "Kind":
        if method not in Kind._all:
            folder = importlib.import_module("widegauss.certificates.kinds")
            for module in pkgutil.iter_modules(folder.__path__, f"{folder.__name__}."):
                importlib.import_module(module.name)
        return Kind._all[checks.choice("method", method, sorted(Kind._all))]

    def derived(self, cert: "Certificate") -> dict[str, Any]:
        """The fields that follow from the measured ones. Raises ValueError on impossible ones."""
        raise NotImplementedError

    def guarantee(self, cert: "Certificate") -> str:
        """What is promised, in plain words."""
        raise NotImplementedError

    def figures(self, cert: "Certificate") -> dict[str, str]:
        """Its own lines of the printed table."""
        raise NotImplementedError

    def redo(
        self, cert: "Certificate", net: nn.Module, given: Examples, progress: bool
    ) -> list[str]:
        """Measures again on the certified data. Lists what held, or raises VerificationError."""
        raise NotImplementedError
