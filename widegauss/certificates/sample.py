"""The examples that a certificate counts, and what it records of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from widegauss import audit
from widegauss._migrations import old_files
from widegauss.certificates.record import Record, require
from widegauss.data.examples import Examples
from widegauss.data.unseen import Counted, Evidence
from widegauss.losses import Loss
from widegauss.nn.base import BaseNetwork
from widegauss.nn.network import Network
from widegauss.nn.single import SingleNet

_NAME_THEM_AGAIN = (
    ". A stored network finds the rows that `seen=` named only in a sample that it met before it "
    "was saved: convert the module again with `seen=`, and pass that to `load` as `into=`"
)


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
    """Float64 [classes + 1] on the CPU: the sum of `values` for each class, then for the rest."""
    sums = torch.zeros(classes + 1, dtype=torch.float64, device="cpu")
    values = sums.new_ones(len(labels)) if values is None else values.to(sums)
    if classes == 0:
        return values.sum(0, keepdim=True)
    return sums.index_add_(0, labels.cpu() % (classes + 1), values)


@dataclass(frozen=True)
class Sample:
    """The `given` examples, and those of them that are `counted`."""

    given: Examples
    counted: Counted
    outputs: int
    loss: Loss
    groups: Tensor | None = None  # the number of each counted example's group
    declared: bool = False  # whether the user has said that the rows are new
    compared: tuple[Counted, ...] = ()  # with each record of seen rows, for the audit
    refusal: str = ""  # what the audit's refusal begins with

    @property
    def examples(self) -> Examples:
        return self.counted.examples

    @property
    def classes(self) -> int:
        return self.outputs if self.loss.has_classes else 0

    @property
    def is_binary(self) -> bool:
        return self.loss.is_binary(self.outputs)

    def total(self, sums: Tensor) -> float:
        """Of losses as `by_class` gives them. It is a whole number if the loss is 0 or 1."""
        return int(sums.sum()) if self.is_binary else float(sums.sum())

    def class_counts(self) -> tuple[int, ...]:
        return tuple(by_class(self.examples.labels(), self.classes)[:-1].long().tolist())

    def class_errors(self, errors: Tensor, passes: int = 1) -> tuple[float, ...]:
        """The mean loss of each class as a share, from errors as `by_class` gives them."""
        pairs = zip(errors.tolist(), self.class_counts(), strict=False)
        return tuple(missed / max(1, count * passes) for missed, count in pairs)

    def _refuse_seen_rows(self) -> None:
        """Raises unless a record or the user says that they are new, and the audit agrees."""
        record, advice = self.counted.record, ""
        if record is not None and record.seen.without_keys and not len(record.held_out):
            advice = _NAME_THEM_AGAIN
        try:
            for counted in self.compared:
                audit.refuse_overlap(counted, grouped=self.groups is not None)
        except ValueError as error:
            raise ValueError(f"{self.refusal}{error}{advice}") from None
        if self.counted.evidence == Evidence.DECLARED and not self.declared:
            raise ValueError(
                "nothing shows that these examples are new to the network, and if they hold the "
                "rows that it learned from in any altered form, the bound is false. Pass the "
                "original sample or its recorded held-out part; or, if they are new, "
                f"fresh=True{advice}"
            )

    def _findings(self, model: nn.Module, fresh: bool, groups: Tensor | None) -> audit.Findings:
        scaler = model.scaler if isinstance(model, BaseNetwork) else None
        found = audit.audit(self.given, None if scaler is None else scaler.column_names, groups)
        parts = (part.source if isinstance(part, SingleNet) else part for part in model.modules())
        for record in (net.provenance.rows for net in parts if isinstance(net, Network)):
            if sign := audit.part_of_training(self.counted, record, fresh=fresh):
                return replace(found, signs=(*found.signs, sign))
        return found

    def audited_fields(
        self, model: nn.Module, groups: Tensor | None, *, fresh: bool, assume_independent: bool
    ) -> dict[str, Any]:
        """For a new certificate. Raises if the rows may not be new, or not be independent.

        `groups` numbers the group of each given example.
        """
        self._refuse_seen_rows()
        findings = self._findings(model, fresh, groups)
        if not assume_independent:
            findings.refuse()
        return {
            "examples": len(self.examples),
            "excluded": len(self.given) - len(self.examples),
            "evidence": self.counted.evidence.value,
            "copied_rows": findings.copied_rows,
            "dependence": tuple(sign.evidence for sign in findings.signs),
            "assume_independent": assume_independent,
            "class_counts": self.class_counts(),
            "loss": self.loss.spec(),
            "real_targets": self.given.has_real_targets,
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
