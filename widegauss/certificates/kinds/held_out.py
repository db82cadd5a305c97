"""A fixed network that never saw the counted rows, under the exact binomial bound."""

import math
from dataclasses import replace

from torch import Tensor, nn

from widegauss.certificates.certificate import Certificate
from widegauss.certificates.fixed import Classifier, FixedKind, Part, hash_of, require_same_tensors
from widegauss.certificates.guards import exact_evaluation
from widegauss.certificates.inequalities import binomial_bound
from widegauss.certificates.kind import require
from widegauss.certificates.sample import Sample
from widegauss.certificates.stochastic import redo_prior, redo_sample
from widegauss.data import overlap
from widegauss.data.examples import ROUNDED, Examples, as_examples
from widegauss.data.unseen import Counted, Evidence, count_unseen
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import unwrapped
from widegauss.nn.provenance import joined
from widegauss.nn.single import SingleNet

_REFUSAL = "a hold-out bound needs rows that the network never learned from"


def set_prior_means(single: SingleNet) -> None:
    single.set_weights(tensor.prior_mean for tensor in gaussians(single.source))


def _singles(model: nn.Module) -> list[SingleNet]:
    return [part for part in model.modules() if isinstance(part, SingleNet)]


def _unseen(single: SingleNet, given: Examples, fresh: bool, grouped: bool) -> Evidence:
    try:
        counted = count_unseen(
            given, single.provenance.rows(), features=single.features, fresh=fresh, grouped=grouped
        )
    except ValueError as error:
        raise ValueError(f"{_REFUSAL}, and here it counts as the prior: {error}") from None
    if counted.evidence == Evidence.REMOVED:
        raise ValueError(
            f"{_REFUSAL}, but these overlap the {len(single.provenance.seen):,} that it saw"
        )
    return counted.evidence


def _were_at_hand(single: SingleNet, given: Examples, fresh: bool) -> bool:
    """Whether these are rows that it was certified on, or that were held out from its prior.

    `fresh` puts a few equal rows down to chance.
    """
    if single.certificate is not None and single.certificate.data_hash == given.sha256():
        return True
    known = joined(single.provenance.held_out, single.provenance.trained)[:, ROUNDED]
    rows = given.row_keys[:, ROUNDED]
    return overlap.share_rows(rows, known) and (not fresh or overlap.holds_some(rows, known))


def _evidence(single: SingleNet, given: Examples, fresh: bool, grouped: bool) -> Evidence:
    split_by_group = single.certificate is not None and single.certificate.method == "grouped"
    if split_by_group and not grouped:
        raise ValueError(
            "the network learned from rows in groups, so its bound needs groups= too. If each row "
            "is a group of its own, number the rows"
        )
    evidence = _unseen(single, given, fresh, grouped)
    if grouped and evidence == Evidence.HELD_OUT and not split_by_group and not fresh:
        raise ValueError(
            f"{_REFUSAL}, and of groups that it never met, but these rows were held out one by "
            "one: train with the groups. If you did split by group, pass fresh=True"
        )
    try:
        single.certified()
    except ValueError as error:  # so its record of rows may be incomplete
        if not fresh and _were_at_hand(single, given, fresh):
            raise ValueError(
                f"{_REFUSAL}, but {error}, and these rows were at hand then. If they had no part "
                "in the change, pass fresh=True"
            ) from None
        return Evidence.DECLARED
    return evidence


def new_sample(
    model: nn.Module, given: Examples, *, fresh: bool, groups: Tensor | None = None
) -> Sample:
    """All of `given`. Any single network inside `model` refuses the rows that it learned from."""
    found = [_evidence(single, given, fresh, groups is not None) for single in _singles(model)]
    # Nothing records what another module learned from, or which groups a network has met.
    recorded = isinstance(model, SingleNet) and groups is None
    classes = Classifier(model).classes(given)
    examples = as_examples(given, None, classes)
    counted = Counted(examples, found[0] if recorded else Evidence.DECLARED)
    return Sample(examples, counted, classes, groups)


def records_rows(model: nn.Module) -> bool:
    return any(len(single.provenance.seen) for single in _singles(model))


def least_choices(model: nn.Module, sample: Sample, *, fresh: bool) -> int:
    """A network that was picked from several pays for that on any rows that helped to pick it."""
    evidence, choices = sample.counted.evidence, 1
    for single in _singles(model):
        if single.certificate is None:
            choices *= single.source.prior.choices
        elif evidence == Evidence.HELD_OUT or _were_at_hand(single, sample.given, fresh):
            choices *= max(single.source.prior.choices, single.certificate.prior_choices)
        elif not len(single.provenance.seen):
            choices *= single.source.prior.choices
    return choices


def require_same_weights(cert: Certificate, model: nn.Module) -> None:
    require(
        hash_of(model) == cert.weights_hash,
        "the weights were changed: their hash is not the certified model's",
    )


def redo_prior_means(single: SingleNet) -> list[str]:
    with exact_evaluation(single.source):
        prior = redo_prior(single.source)
        require_same_tensors(single, set_prior_means, "the prior's means")
    return [prior, "the weights are the prior's means"]


def redo_new_sample(
    cert: Certificate, model: nn.Module, given: Examples, groups: Tensor | None = None
) -> Sample:
    sample = new_sample(model, given, fresh=cert.evidence == Evidence.DECLARED, groups=groups)
    if not cert.notes_hash and sample.counted.evidence == Evidence.DECLARED:
        cert = replace(cert, evidence=Evidence.DECLARED)  # format 2 took the user's word as known
    sample.require_as_in(cert)
    require(
        cert.prior_choices >= least_choices(model, sample, fresh=True),
        "prior_choices was changed: the model declares more",
    )
    return sample


class HeldOut(FixedKind):
    method = "held_out"
    covers = (
        "It is deterministic. This is a hold-out bound, the exact binomial (Clopper-Pearson) one, "
        "which needs examples that are new to the network."
    )

    def bound_of(self, cert: Certificate, part: Part) -> float:
        return binomial_bound(int(part.errors), part.examples, part.delta, cert.prior_choices)

    def figures(self, cert: Certificate) -> dict[str, str]:
        bits = f"{math.log2(cert.prior_choices):.4g} bits for the choice of network"
        return {**super().figures(cert), **({"choices": bits} if cert.prior_choices > 1 else {})}

    def redo(self, cert: Certificate, net: nn.Module, given: Examples, progress: bool) -> list[str]:
        model, held = unwrapped(net), []
        with exact_evaluation(model):
            require_same_weights(cert, model)
            if cert.details.get("of") == "prior" and isinstance(model, SingleNet):
                with exact_evaluation(model.source):
                    sample = redo_sample(cert, model.source, given)
                held = redo_prior_means(model)
            else:
                sample = redo_new_sample(cert, model, given)
            return [*held, self.redo_count(cert, sample, Classifier(model).errors(sample))]
