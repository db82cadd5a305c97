"""A fixed network that never saw the counted rows, under the exact binomial bound."""

import math

from torch import nn

from widegauss.certificates.certificate import Certificate
from widegauss.certificates.fixed import Classifier, FixedKind, Part, hash_of, require_same_tensors
from widegauss.certificates.guards import exact_evaluation
from widegauss.certificates.inequalities import binomial_bound
from widegauss.certificates.kind import require
from widegauss.certificates.sample import Sample
from widegauss.certificates.stochastic import redo_prior, redo_sample
from widegauss.data.examples import Examples, as_examples
from widegauss.data.unseen import Counted, Evidence, count_unseen
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import unwrapped
from widegauss.nn.single import SingleNet


def set_prior_means(single: SingleNet) -> None:
    single.set_weights(tensor.prior_mean for tensor in gaussians(single.source))


def _singles(model: nn.Module) -> list[SingleNet]:
    return [part for part in model.modules() if isinstance(part, SingleNet)]


def _evidence(single: SingleNet, given: Examples, fresh: bool) -> Evidence:
    refusal = "a hold-out bound needs rows that the network never learned from"
    try:
        counted = count_unseen(
            given, single.provenance.rows(), features=single.features, fresh=fresh
        )
    except ValueError as error:
        raise ValueError(f"{refusal}, and here it counts as the prior: {error}") from None
    if counted.evidence == Evidence.REMOVED:
        raise ValueError(
            f"{refusal}, but these overlap the {len(single.provenance.seen):,} that it saw"
        )
    return counted.evidence


def new_sample(model: nn.Module, given: Examples, *, fresh: bool) -> Sample:
    """All of `given`. Any single network inside `model` refuses the rows that it learned from."""
    found = {_evidence(single, given, fresh) for single in _singles(model)}
    weakest_first = (Evidence.DECLARED, Evidence.HELD_OUT)
    evidence = next((each for each in weakest_first if each in found), Evidence.NOTHING_SEEN)
    classes = Classifier(model).classes(given)
    examples = as_examples(given, None, classes)
    return Sample(examples, Counted(examples, evidence), classes)


def least_choices(model: nn.Module, sample: Sample) -> int:
    """A prior that was picked by its result on its held-out part pays for that there."""
    if sample.counted.evidence == Evidence.DECLARED:
        return 1
    return math.prod(single.source.prior.choices for single in _singles(model))


class HeldOut(FixedKind):
    method = "held_out"
    covers = (
        "It is deterministic, and never saw the counted examples: this is a hold-out bound, the "
        "exact binomial (Clopper-Pearson) one."
    )

    def bound_of(self, cert: Certificate, part: Part) -> float:
        return binomial_bound(part.errors, part.examples, part.delta, cert.prior_choices)

    def figures(self, cert: Certificate) -> dict[str, str]:
        bits = f"{math.log2(cert.prior_choices):.4g} bits for the choice of network"
        return {**super().figures(cert), **({"choices": bits} if cert.prior_choices > 1 else {})}

    def redo(self, cert: Certificate, net: nn.Module, given: Examples, progress: bool) -> list[str]:
        model, held = unwrapped(net), []
        with exact_evaluation(model):
            require(
                hash_of(model) == cert.weights_hash,
                "the weights were changed: their hash is not the certified model's",
            )
            if cert.details.get("of") == "prior" and isinstance(model, SingleNet):
                with exact_evaluation(model.source):
                    held += [redo_prior(model.source), "the weights are the prior's means"]
                    sample = redo_sample(cert, model.source, given)
                    require_same_tensors(model, set_prior_means, "the prior's means")
            else:
                sample = new_sample(model, given, fresh=cert.evidence == Evidence.DECLARED)
                sample.require_as_in(cert)
                require(
                    cert.prior_choices >= least_choices(model, sample),
                    "prior_choices was changed: the model declares more",
                )
            return [*held, self.redo_count(cert, model, sample)]
