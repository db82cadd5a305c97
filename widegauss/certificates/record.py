"""The fields of a certificate, which every kind shares, and the error if they do not hold."""

import math
from dataclasses import dataclass, field
from typing import Any

from widegauss._utils.hashing import hash_tensors


@dataclass(frozen=True)
class Record:
    """A `Certificate` without its text and its file. A new field needs a default."""

    bound: float
    vote_bound: float  # for the plurality vote of real draws
    confidence: float
    method: str
    empirical_risk: float  # the share of draws that erred, or the Gaussian margins' summed risks
    empirical_upper: float  # a bound on the expected error over the examples
    kl: float  # for one drawn network, the log of its density ratio
    examples: int
    excluded: int  # rows left out because the prior saw them
    passes: int
    draws: int  # passes * examples
    errors: float  # the sum of the losses, each as a share of the largest
    allowance: float  # for the generator's cut-off tails, and for rounding
    delta: float
    delta_mc: float
    prior_choices: int
    attempts: int
    seed: int | None
    replayed: bool  # the caller chose the seed
    data_hash: str
    weights_hash: str
    versions: dict[str, str]
    evidence: str = "unrecorded"  # why the examples are taken to be new to the prior
    copied_rows: int = 0  # that look like copies of others
    class_counts: tuple[int, ...] = ()
    class_errors: tuple[float, ...] = ()  # the measured share of each class that is missed
    class_bounds: tuple[float, ...] = ()
    class_names: tuple[str, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)  # what only this method records
    dependence: tuple[str, ...] = ()  # other signs that the rows are not independent
    notes_hash: str = ""  # `hash_of_notes` when it was issued
    assume_independent: bool = False  # the user declared the rows an independent sample
    unpaid_models: int = 0  # certified on these rows in the same process, beyond those paid for
    loss: dict[str, Any] = field(default_factory=dict)  # what is bounded, unless it is the error
    real_targets: bool = False

    @property
    def by_class(self) -> bool:
        """Whether each class has a bound of its own."""
        return bool(self.class_bounds)

    @property
    def risk_name(self) -> str:
        return "loss" if self.loss else "error"

    def hash_of_notes(self) -> str:
        """Of the fields that `verify` cannot measure again, so that an edit to one shows."""
        notes: list[object] = [self.class_names, self.copied_rows, self.dependence]
        if self.assume_independent or self.unpaid_models:  # format 3 hashed neither
            notes += [self.assume_independent, self.unpaid_models]
        if self.loss:
            notes += [self.loss, self.real_targets]
        return hash_tensors({}, notes)


class VerificationError(ValueError):
    """A certificate does not hold for this model and data. The message names the cause."""


def require(condition: bool, cause: str) -> None:
    if not condition:
        raise VerificationError(cause)


def close(recorded: float, found: float, tolerance: float = 1e-12) -> bool:
    return math.isclose(recorded, found, rel_tol=tolerance, abs_tol=tolerance)
