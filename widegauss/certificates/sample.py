"""The examples that a certificate counts, and what it records of them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from widegauss.certificates.kind import require
from widegauss.data.examples import Examples
from widegauss.data.repeats import RepeatsWarning, copied_rows
from widegauss.data.unseen import Counted, Evidence

if TYPE_CHECKING:
    from widegauss.certificates.certificate import Certificate


class DeclaredRowsWarning(UserWarning):
    """Nothing but the user's word says that the examples are new to the network."""


def checked_names(class_names: Sequence[Any] | None, classes: int) -> tuple[str, ...]:
    if class_names is not None and len(class_names) != classes:
        raise ValueError(
            f"class_names has {len(class_names)} names, but there are {classes} classes"
        )
    return () if class_names is None else tuple(map(str, class_names))


def by_class(labels: Tensor, classes: int, values: Tensor | None = None) -> Tensor:
    """Float64 [classes + 1] on the CPU: the sum of `values` for each class, then for `UNKNOWN`."""
    sums = torch.zeros(classes + 1, dtype=torch.float64, device="cpu")
    values = sums.new_ones(len(labels)) if values is None else values.to(sums)
    return sums.index_add_(0, labels.cpu() % (classes + 1), values)


@dataclass(frozen=True)
class Sample:
    given: Examples
    counted: Counted
    classes: int

    @property
    def examples(self) -> Examples:
        return self.counted.examples

    def class_counts(self) -> tuple[int, ...]:
        return tuple(by_class(self.examples.labels(), self.classes)[:-1].long().tolist())

    def class_errors(self, errors: Tensor, passes: int = 1) -> tuple[float, ...]:
        """The share of each class that is missed, from errors as `by_class` gives them."""
        pairs = zip(errors.tolist(), self.class_counts(), strict=False)
        return tuple(missed / max(1, count * passes) for missed, count in pairs)

    def fields(self, *, fresh: bool) -> dict[str, Any]:
        """For a new certificate. Warns of what it must take on trust."""
        if self.counted.evidence == Evidence.DECLARED and not fresh:
            warnings.warn(
                "the rows that the network saw were not found in these examples, which are not its "
                "recorded held-out part either. If they hold those rows in any altered form, the "
                "certificate is false. If they are new, say so with fresh=True",
                DeclaredRowsWarning,
                stacklevel=3,
            )
        if copies := copied_rows(self.given):
            warnings.warn(
                f"{copies:,} of the {len(self.given):,} rows repeat others, as after oversampling. "
                "Copies are not independent, and make the certificate false: certify the original "
                "rows, and steer training with class_weight or sample_weight",
                RepeatsWarning,
                stacklevel=3,
            )
        return {
            "examples": len(self.examples),
            "excluded": len(self.given) - len(self.examples),
            "evidence": self.counted.evidence.value,
            "copied_rows": copies,
            "class_counts": self.class_counts(),
        }

    def require_as_in(self, cert: "Certificate") -> None:
        count = len(self.examples)
        require(
            (cert.examples, cert.excluded) == (count, len(self.given) - count),
            f"the number of examples was changed: {count:,} can be counted",
        )
        if cert.evidence == "unrecorded" and not cert.class_counts:  # as in format 1
            return
        found = self.counted.evidence
        require(cert.evidence == found, f"the evidence was changed: it is {found}")
        require(tuple(cert.class_counts) == self.class_counts(), "the class counts were changed")
        require(cert.copied_rows == copied_rows(self.given), "copied_rows was changed")
