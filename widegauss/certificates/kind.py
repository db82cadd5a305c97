"""What a kind of certificate is asked, and what it must supply. Each is one file in kinds/."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar

from torch import Tensor, nn

from widegauss._utils import checks
from widegauss._utils.ranks import Ranks
from widegauss.certificates.record import Record
from widegauss.certificates.redrawing import given_seed, in_first_order, paid_seed
from widegauss.certificates.sample import Sample
from widegauss.data.examples import Examples
from widegauss.data.split import Split
from widegauss.losses import ERROR, Loss


def declaration(name: str, value: Any) -> bool:
    """Only True gives the user's word: the text "no" would otherwise give it too."""
    if value not in (True, False):
        raise TypeError(f"{name} is {value!r}, but must be True or False")
    return bool(value)


@dataclass(frozen=True)
class Request:
    """What is to be certified or verified. A kind reads the options that apply to it.

    The options are those of `certify`, `certify_single` and `certify_held_out`.
    """

    model: Any  # a Network, or a fixed module
    examples: Examples
    delta: float
    prior_choices: int = 1
    fresh: bool = False
    assume_independent: bool = False
    class_names: Sequence[Any] | None = None
    by_class: bool = False
    groups: Tensor | None = None  # the number of each example's group
    split: Split | None = None  # the split of groups on which the network's prior was learned
    attempts: int = 1
    seed: int | None = None
    candidates: int = 1
    delta_mc: float = 0.0
    mc_error: float = 0.001
    passes: int | None = None
    ranks: Ranks = field(default_factory=Ranks)  # the processes that share out the rows
    progress: bool = False
    loss: Loss = ERROR
    cap: tuple[str, float, int | None] | None = None  # a threshold's rate, level and positive class

    def __post_init__(self) -> None:
        checked = {
            "fresh": declaration("fresh", self.fresh),
            "assume_independent": declaration("assume_independent", self.assume_independent),
            "delta": checks.probability("delta", self.delta),
            "prior_choices": checks.integer("prior_choices", self.prior_choices),
            "attempts": checks.integer("attempts", self.attempts),
            "seed": given_seed(self.seed),
            "candidates": checks.size("candidates", self.candidates, "candidates"),
            "mc_error": checks.probability("mc_error", self.mc_error),
        }
        if self.passes is not None:
            checked["passes"] = checks.size("passes", self.passes, "passes")
        vars(self).update(checked)

    @cached_property
    def data_hash(self) -> str:
        return self.examples.sha256()

    @cached_property
    def network_hash(self) -> str:
        """Of a stochastic network. Processes that share one all get the first one's."""
        gathered = self.model.whole()
        own = "" if gathered is None else gathered.weights_hash()
        return str(self.model.shards.gather(own)[0])

    @property
    def network_choices(self) -> int:
        """The choices of a stochastic network's prior. Its own record counts if it is larger."""
        return max(self.prior_choices, int(self.model.prior.choices))

    def rows_and_seed(self, method: str, rows: Examples) -> tuple[Examples, int]:
        """What to draw for, and from. A repeat gets new draws only if `attempts` pays for them."""
        if self.seed is not None:
            return rows, self.seed
        subject, net = (method, self.network_hash), self.model
        seed = paid_seed(subject, rows, self.attempts, net, self.ranks)
        return in_first_order(subject, rows, net, self.ranks), seed


# While a certificate is issued, only the fields that were asked for or measured exist.
Figures = Record | SimpleNamespace


class Kind:
    """The certificates of one `method`. `issue` and `verify` run its steps."""

    method: ClassVar[str]
    counts_groups: ClassVar[bool] = False
    _all: ClassVar[dict[str, "Kind"]] = {}

    def __init_subclass__(cls) -> None:
        if "method" in vars(cls):
            Kind._all[cls.method] = cls()

    @staticmethod
    def of(method: str) -> "Kind":
        return Kind._all[checks.choice("method", method, sorted(Kind._all))]

    def sample(self, request: Request) -> Sample:
        """The examples that count. Raises ValueError if the theorem does not apply."""
        raise NotImplementedError

    def measure(self, request: Request, sample: Sample) -> tuple[nn.Module, dict[str, Any]]:
        """The model that the bound will cover, and the fields that come from running it."""
        raise NotImplementedError

    def derived(self, cert: Figures) -> dict[str, Any]:
        """The fields that follow from the measured ones. Raises ValueError on impossible ones."""
        raise NotImplementedError

    def in_units(self, cert: Figures) -> dict[str, Any]:
        """`derived`, whose risks and bounds are shares of the largest loss, in the loss's units."""
        found, high = self.derived(cert), checks.positive("high", cert.loss.get("high", 1.0))

        def scaled(share: float) -> float:
            return share if high == 1 else min(high, math.nextafter(share * high, math.inf))

        for name in found.keys() - {"confidence"}:
            value = found[name]
            found[name] = tuple(map(scaled, value)) if isinstance(value, tuple) else scaled(value)
        return found

    def loss_of(self, cert: Record) -> Loss:
        return Loss.from_spec(cert.loss)

    def guarantee(self, cert: Record) -> str:
        """What is promised, in plain words."""
        raise NotImplementedError

    def figures(self, cert: Record) -> dict[str, str]:
        """Its own lines of the printed table."""
        raise NotImplementedError

    def redo(self, cert: Record, request: Request) -> list[str]:
        """Measures again on the certified data. Lists what held, or raises VerificationError."""
        raise NotImplementedError
