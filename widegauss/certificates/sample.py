"""The examples that a certificate counts, and what it records of them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from widegauss import audit
from widegauss._compat import old_files
from widegauss.certificates.record import Record, require
from widegauss.data.examples import Examples
from widegauss.data.split import first_rows
from widegauss.data.unseen import Counted, Evidence
from widegauss.nn.base import BaseNetwork
from widegauss.nn.single import SingleNet


class DeclaredRowsWarning(UserWarning):
    """Nothing but the user's word says that the examples are new to the network."""


def own_names(model: nn.Module) -> tuple[str, ...]:
    """The names that a model of ours has for its outputs, if any."""
    if isinstance(model, BaseNetwork) and model.scaler is not None and model.scaler.class_names:
        return model.scaler.class_names
    if isinstance(model, SingleNet) and model.certificate is not None:
        return tuple(model.certificate.class_names)
    return ()


def checked_names(
    class_names: Sequence[Any] | None, classes: int, model: nn.Module
) -> tuple[str, ...]:
    """They may rename the model's classes, but not give one the name of another."""
    if class_names is None:
        return ()
    names, own = tuple(map(str, class_names)), own_names(model)
    if len(names) != classes:
        raise ValueError(f"class_names has {len(names)} names, but there are {classes} classes")
    if any(name != ours and name in own for name, ours in zip(names, own, strict=False)):
        raise ValueError(f"class_names is {list(names)}, but the model's order is {list(own)}")
    return names


def by_class(labels: Tensor, classes: int, values: Tensor | None = None) -> Tensor:
    """Float64 [classes + 1] on the CPU: the sum of `values` for each class, then for `UNKNOWN`."""
    sums = torch.zeros(classes + 1, dtype=torch.float64, device="cpu")
    values = sums.new_ones(len(labels)) if values is None else values.to(sums)
    return sums.index_add_(0, labels.cpu() % (classes + 1), values)


@dataclass(frozen=True)
class Sample:
    """The `given` examples, and those of them that are `counted`."""

    given: Examples
    counted: Counted
    classes: int
    groups: Tensor | None = None  # the number of each counted example's group
    declared: bool = False  # whether the user has said that the rows are new
    compared: tuple[Counted, ...] = ()  # with each record of seen rows, for the audit
    refusal: str = ""  # what the audit's refusal begins with

    @property
    def examples(self) -> Examples:
        return self.counted.examples

    def class_counts(self) -> tuple[int, ...]:
        return tuple(by_class(self.examples.labels(), self.classes)[:-1].long().tolist())

    def class_errors(self, errors: Tensor, passes: int = 1) -> tuple[float, ...]:
        """The share of each class that is missed, from errors as `by_class` gives them."""
        pairs = zip(errors.tolist(), self.class_counts(), strict=False)
        return tuple(missed / max(1, count * passes) for missed, count in pairs)

    def refuse_overlap(self) -> None:
        """Raises if the audit finds that the counted rows hold ones that the model has seen."""
        try:
            for counted in self.compared:
                audit.refuse_overlap(counted, grouped=self.groups is not None)
        except ValueError as error:
            raise ValueError(f"{self.refusal}{error}") from None

    def audited_fields(self, model: nn.Module) -> dict[str, Any]:
        """For a new certificate. It runs the audit, and warns of what it must take on trust."""
        self.refuse_overlap()
        if self.counted.evidence == Evidence.DECLARED and not self.declared:
            warnings.warn(
                "the rows that the network saw were not found in these examples, which are not its "
                "recorded held-out part either. If they hold those rows in any altered form, the "
                "certificate is false. If they are new, say so with fresh=True",
                DeclaredRowsWarning,
                stacklevel=4,
            )
        # Rows of one group may depend on each other, so one row stands for each group.
        units = self.given if self.groups is None else self.examples.subset(first_rows(self.groups))
        scaler = model.scaler if isinstance(model, BaseNetwork) else None
        findings = audit.audit(units, None if scaler is None else scaler.column_names)
        return {
            "examples": len(self.examples),
            "excluded": len(self.given) - len(self.examples),
            "evidence": self.counted.evidence.value,
            "copied_rows": findings.copied_rows,
            "dependence": findings.dependence,
            "class_counts": self.class_counts(),
        }

    def require_as_in(self, cert: Record) -> None:
        count = len(self.examples)
        require(
            (cert.examples, cert.excluded) == (count, len(self.given) - count),
            f"the number of examples was changed: {count:,} can be counted",
        )
        found = self.counted.evidence
        cert = old_files.with_evidence(cert, found, self.class_counts())
        require(cert.evidence == found, f"the evidence was changed: it is {found}")
        require(tuple(cert.class_counts) == self.class_counts(), "the class counts were changed")
