"""A fixed network that never saw the counted rows, under the binomial bound or by betting."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from widegauss import audit
from widegauss.certificates.betting import betting_bound, histogram
from widegauss.certificates.fixed import (
    FixedKind,
    Part,
    require_same_tensors,
    rounding_of,
    single_for,
)
from widegauss.certificates.guards import exact_evaluation
from widegauss.certificates.inequalities import binomial_bound
from widegauss.certificates.kind import Figures, Request
from widegauss.certificates.measuring import Measured
from widegauss.certificates.record import Record, require
from widegauss.certificates.sample import Sample
from widegauss.certificates.stochastic import redo_prior, redo_sample
from widegauss.data.examples import ROUNDED, Examples, as_examples
from widegauss.data.row_sets import RowSet
from widegauss.data.unseen import Counted, Evidence, count_unseen, share_rows
from widegauss.nn.fixed_model import hash_of
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import Network
from widegauss.nn.single import SingleNet

_REFUSAL = "a hold-out bound needs rows that the network never learned from"
_AS_THE_PRIOR = f"{_REFUSAL}, and here it counts as the prior: "
_BINOMIAL = "the exact binomial (Clopper-Pearson) one"
Overlap = Callable[[Tensor, RowSet], bool]  # of some rows' keys with recorded rows


def set_prior_means(single: SingleNet) -> None:
    single.set_weights(tensor.prior_mean for tensor in gaussians(single.source))


def _singles(model: nn.Module) -> list[SingleNet]:
    return [part for part in model.modules() if isinstance(part, SingleNet)]


def _unseen(single: SingleNet, given: Examples, fresh: bool) -> Counted:
    try:
        counted = count_unseen(given, single.provenance.rows, features=single.features, fresh=fresh)
    except ValueError as error:
        raise ValueError(f"{_AS_THE_PRIOR}{error}") from None
    if counted.evidence == Evidence.REMOVED:
        raise ValueError(
            f"{_REFUSAL}, but these overlap the {len(single.provenance.rows.seen):,} that it saw"
        )
    return counted


def _were_at_hand(single: SingleNet, given: Examples, overlap: Overlap | None) -> bool:
    """Whether it was certified on these rows, or they `overlap` those held out from its prior."""
    if single.certificate is not None and single.certificate.data_hash == given.sha256():
        return True
    rows = single.provenance.rows.recognising(given.row_keys)
    return overlap is not None and overlap(given.row_keys, rows.held_out | rows.trained)


def _may_share_rows(keys: Tensor, rows: RowSet) -> bool:
    """A summary cannot rule it out."""
    return bool(rows.without_keys) or share_rows(keys[:, ROUNDED], rows.keys[:, ROUNDED])


def _evidence(
    single: SingleNet, given: Examples, fresh: bool, grouped: bool
) -> tuple[Counted, Evidence]:
    split_by_group = single.certificate is not None and single.certificate.method == "grouped"
    if split_by_group and not grouped:
        raise ValueError(
            "the network learned from rows in groups, so its bound needs groups= too. If each row "
            "is a group of its own, number the rows"
        )
    counted = _unseen(single, given, fresh)
    if grouped and counted.evidence == Evidence.HELD_OUT and not split_by_group and not fresh:
        raise ValueError(
            f"{_REFUSAL}, and of groups that it never met, but these rows were held out one by "
            "one: train with the groups. If you did split by group, pass fresh=True"
        )
    try:
        single.certified()
    except ValueError as error:  # so its record of rows may be incomplete
        if not fresh and _were_at_hand(single, given, _may_share_rows):
            raise ValueError(
                f"{_REFUSAL}, but {error}, and these rows may have been at hand then. If they had "
                "no part in the change, pass fresh=True"
            ) from None
        return counted, Evidence.DECLARED
    return counted, counted.evidence


def new_sample(request: Request) -> Sample:
    """All the examples. Any single network inside the model refuses rows that it learned from."""
    model, given, groups = request.model, request.examples, request.groups
    singles = _singles(model)
    found = [_evidence(single, given, request.fresh, groups is not None) for single in singles]
    # Nothing records what another module learned from, or which groups a network has met.
    recorded = isinstance(model, SingleNet) and groups is None
    outputs = Measured(model, request.loss).outputs(given)
    examples = as_examples(given, None, request.loss.targets(outputs))
    return Sample(
        examples,
        Counted(examples, found[0][1] if recorded else Evidence.DECLARED),
        outputs,
        request.loss,
        groups,
        # For a module that records no rows, asking for the bound is itself the user's word.
        declared=request.fresh or not any(len(single.provenance.rows.seen) for single in singles),
        compared=tuple(counted for counted, _ in found),
        refusal=_AS_THE_PRIOR,
    )


def least_choices(model: nn.Module, sample: Sample, overlap: Overlap | None) -> int:
    """A network that was picked from several pays for that on any rows that helped to pick it."""
    evidence, choices = sample.counted.evidence, 1
    for single in _singles(model):
        if single.certificate is None:
            choices *= single.source.prior.choices
        elif evidence == Evidence.HELD_OUT or _were_at_hand(single, sample.given, overlap):
            choices *= max(single.source.prior.choices, single.certificate.prior_choices)
        elif not len(single.provenance.rows.seen):
            choices *= single.source.prior.choices
    return choices


def require_same_weights(cert: Record, model: nn.Module) -> None:
    require(
        hash_of(model) == cert.weights_hash,
        "the weights were changed: their hash is not the certified model's",
    )


def redo_prior_means(single: SingleNet) -> list[str]:
    with exact_evaluation(single.source):
        prior = redo_prior(single.source)
        require_same_tensors(single, set_prior_means, "the prior's means")
    return [prior, "the weights are the prior's means"]


def redo_new_sample(cert: Record, request: Request) -> Sample:
    sample = new_sample(request)
    sample.require_as_in(cert)
    require(
        cert.prior_choices >= least_choices(request.model, sample, None),
        "prior_choices was changed: the model declares more",
    )
    return sample


def _prior_means(network: Network, sample: Sample) -> SingleNet:
    """They saw the prior's rows only. The counted ones are noted, as they may help to pick it."""
    single = single_for(network, sample)
    set_prior_means(single)
    own = single.provenance
    own.copy_from(single.source.provenance)
    own.rows = replace(own.rows, trained=own.rows.trained | RowSet.of(sample.examples.row_keys))
    return single


class HeldOut(FixedKind):
    """For a fixed module, or for the means of a stochastic network's prior."""

    method = "held_out"

    def covers(self, cert: Record) -> str:
        name = "by betting" if "histograms" in cert.details else _BINOMIAL
        return (
            f"It is deterministic. This is a hold-out bound, {name}, which needs examples that are "
            "new to the network."
        )

    def sample(self, request: Request) -> Sample:
        if isinstance(request.model, Network):
            return super().sample(request)
        return new_sample(request)

    def choose(self, request: Request, sample: Sample) -> tuple[nn.Module, dict[str, Any]]:
        if isinstance(request.model, Network):
            return _prior_means(request.model, sample), {"prior_choices": request.network_choices}
        overlap = audit.overlaps if request.fresh else _may_share_rows
        choices = max(request.prior_choices, least_choices(request.model, sample, overlap))
        return request.model, {"prior_choices": choices}

    def independent_losses(self, sample: Sample, losses: Tensor, rows: Tensor | slice) -> Tensor:
        return losses[rows]

    def parts(self, sample: Sample, losses: Tensor, classes: int) -> list[Tensor]:
        """The independent losses of all the rows, and then of each of so many classes."""
        labels = sample.examples.labels()
        rows: list[Tensor | slice] = [slice(None), *(labels == label for label in range(classes))]
        return [self.independent_losses(sample, losses, each) for each in rows]

    def histograms(self, sample: Sample, losses: Tensor, by_class: bool) -> list[list[float]]:
        return [*map(histogram, self.parts(sample, losses, sample.classes if by_class else 0))]

    def details(self, request: Request, sample: Sample, losses: Tensor) -> dict[str, Any]:
        found: dict[str, Any] = {"of": "prior"} if isinstance(request.model, Network) else {}
        if not sample.is_binary:
            found["histograms"] = self.histograms(sample, losses, request.by_class)
        return found

    def bound_of(self, cert: Figures, part: Part) -> float:
        if "histograms" not in cert.details:
            errors = math.ceil(part.errors)
            return binomial_bound(errors, part.examples, part.delta, cert.prior_choices)
        if part.number >= len(histograms := cert.details["histograms"]):
            raise ValueError("there is not one histogram for each bound")
        return betting_bound(histograms[part.number], part.delta, cert.prior_choices)

    def figures(self, cert: Record) -> dict[str, str]:
        bits = f"{math.log2(cert.prior_choices):.4g} bits for the choice of network"
        return {**super().figures(cert), **({"choices": bits} if cert.prior_choices > 1 else {})}

    def redo(self, cert: Record, request: Request) -> list[str]:
        model, held = request.model, []
        with exact_evaluation(model):
            require_same_weights(cert, model)
            if cert.details.get("of") == "prior" and isinstance(model, SingleNet):
                with exact_evaluation(model.source):
                    sample = redo_sample(cert, model.source, request)
                held = redo_prior_means(model)
            else:
                sample = redo_new_sample(cert, request)
            losses = Measured(model, sample.loss).losses(sample.examples)
        require(
            sample.is_binary or "histograms" in cert.details,
            "the certificate was changed: this loss has no binomial bound",
        )
        return [*held, self.redo_count(cert, sample, losses)]

    def redo_count(self, cert: Record, sample: Sample, losses: Tensor) -> str:
        """A histogram's weight from each loss up grows with the margin too."""
        found = super().redo_count(cert, sample, losses)
        if "histograms" in cert.details:
            ends = (self.histograms(sample, losses[i], cert.by_class) for i in (0, -1))
            least, most, recorded = (
                np.array(each)[:, ::-1].cumsum(1) for each in (*ends, cert.details["histograms"])
            )
            gaps = abs(recorded - recorded.clip(least, most)) if recorded.shape == most.shape else 1
            allowed = 1e-6 + most.shape[1] * rounding_of(sample)
            require(bool(np.max(gaps) <= allowed), "the histogram of the losses was changed")
        return found
