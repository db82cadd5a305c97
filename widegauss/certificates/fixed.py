"""What the certificates of one fixed network share: its sum of losses, and bounds by class."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss._utils.hashing import hash_tensors
from widegauss._utils.text import percent
from widegauss.certificates.kind import Figures, Kind, Request
from widegauss.certificates.measuring import MARGINS, Measured
from widegauss.certificates.record import Record, close, require
from widegauss.certificates.redrawing import count_tried, prior_identity
from widegauss.certificates.sample import Sample, by_class
from widegauss.certificates.stochastic import counted_sample
from widegauss.nn import description
from widegauss.nn.fixed_model import hash_of
from widegauss.nn.network import Network
from widegauss.nn.single import SingleNet

_ROUNDING = 1e-5  # how far another machine may move the mean of a loss that is not 0 or 1


def single_for(network: Network, sample: Sample) -> SingleNet:
    """An ordinary copy of `network`, whose weights are yet to be set."""
    first = network.place(sample.given[0][0])
    single = SingleNet(network, first.shape, first.dtype)
    Measured(single, sample.loss).outputs(sample.examples)
    return single


@dataclass(frozen=True)
class Part:
    """The whole sample or one class of it, with its share of delta."""

    errors: float  # the sum of the losses' shares
    examples: int
    delta: float
    number: int = 0  # its place among the `tallies`


def _class_mistakes(cert: Figures) -> list[float]:
    """Whole numbers come back whole."""
    sums = (share * n for share, n in zip(cert.class_errors, cert.class_counts, strict=True))
    return [round(total) if close(total, round(total), 1e-13) else total for total in sums]


def rounding_of(sample: Sample) -> float:
    """How far a sum of losses may be from the recorded one, beyond the `MARGINS`."""
    return 0.0 if sample.is_binary else _ROUNDING * len(sample.examples)


def models_tried(model: nn.Module, sample: Sample, errors: float, loss: dict[str, Any]) -> int:
    """For this loss on these rows. The `errors` tell apart models that differ only in code."""
    fixed = hash_tensors(description.tensors(model)), errors
    prior = prior_identity(model.source) if isinstance(model, SingleNet) else fixed
    return count_tried((sample.given, sample.examples), prior, fixed, loss)


class FixedKind(Kind):
    """A subclass picks the network, and gives the bound for one part of the sample.

    With bounds by class, half of delta is the whole sample's.
    """

    population = "new examples from the distribution that the data was independently drawn from"

    def covers(self, cert: Record) -> str:
        """What the bound is about, and what it is called."""
        raise NotImplementedError

    def choose(self, request: Request, sample: Sample) -> tuple[nn.Module, dict[str, Any]]:
        """The fixed network, and the fields that record its choice."""
        raise NotImplementedError

    def details(self, request: Request, sample: Sample, losses: Tensor) -> dict[str, Any]:
        """What only this method records of the losses."""
        return {}

    def bound_of(self, cert: Figures, part: Part) -> float:
        raise NotImplementedError

    def sample(self, request: Request) -> Sample:
        request.model.check_prior()
        return counted_sample(request.model, request.examples, request.loss, fresh=request.fresh)

    def measure(self, request: Request, sample: Sample) -> tuple[nn.Module, dict[str, Any]]:
        if request.by_class and not sample.classes:
            raise ValueError(f"{type(sample.loss).__name__} has no classes, so by_class cannot be")
        model, fields = self.choose(request, sample)
        losses = Measured(model, sample.loss).losses(sample.examples)[MARGINS.index(1.0)]
        errors = by_class(sample.examples.labels(), sample.classes, losses)
        tried = models_tried(model, sample, sample.total(errors), sample.loss.spec())
        paid = fields["prior_choices"] * fields.get("attempts", 1)
        return model, {
            **fields,
            "unpaid_models": max(0, tried - paid),
            "details": fields.get("details", {}) | self.details(request, sample, losses),
            "by_class": request.by_class,
            "passes": 1,
            "draws": len(sample.examples),
            "errors": sample.total(errors),
            "class_errors": sample.class_errors(errors),
            "weights_hash": hash_of(model),
        }

    def tallies(self, cert: Figures) -> list[tuple[float, int]]:
        """The errors and the independent examples: of the whole sample, then of each class."""
        mistakes, unknown = _class_mistakes(cert), cert.examples - sum(cert.class_counts)
        adds_up = not mistakes or close(cert.errors, sum(mistakes) + unknown, 1e-10)
        if not (adds_up and 0 <= cert.errors <= cert.examples == cert.draws):
            raise ValueError("the counts behind the empirical risk do not fit together")
        return [(cert.errors, cert.examples), *zip(mistakes, cert.class_counts, strict=True)]

    def derived(self, cert: Figures) -> dict[str, Any]:
        delta = checks.probability("delta", cert.delta)
        (errors, examples), *of_classes = self.tallies(cert)
        classes = len(of_classes) if cert.by_class else 0
        bound = self.bound_of(cert, Part(errors, examples, delta / 2 if classes else delta))
        class_bounds = tuple(
            self.bound_of(cert, Part(missed, count, delta / 2 / classes, number)) if count else 1.0
            for number, (missed, count) in enumerate(of_classes[:classes], 1)
        )
        risk = errors / examples
        return {
            "confidence": 1 - delta,
            "empirical_risk": risk,
            "empirical_upper": risk,
            "bound": bound,
            "vote_bound": bound,
            "class_bounds": class_bounds,
        }

    def guarantee(self, cert: Record) -> str:
        together = " The bounds for the classes hold together with it." if cert.class_bounds else ""
        return (
            f"With confidence {percent(cert.confidence, up=False)}, this one network "
            f"{self.loss_of(cert).promise(cert.bound)} {self.population}.{together} "
            f"{self.covers(cert)}"
        )

    def figures(self, cert: Record) -> dict[str, str]:
        count = "" if cert.loss else f" ({cert.errors:,} errors)"
        return {"empirical risk": f"{cert.empirical_risk:.5f}{count}"}

    def redo_count(self, cert: Record, sample: Sample, losses: Tensor) -> str:
        """`losses` is as `Measured.losses` gives it."""
        labels, mistakes = sample.examples.labels(), _class_mistakes(cert)
        least, middle, most = (by_class(labels, sample.classes, each) for each in losses)
        recorded = middle.new_tensor([*mistakes, cert.errors - sum(mistakes)])
        found = f"the network errs on {sample.total(middle):,} of the {cert.examples:,} examples"
        if cert.loss:
            found = f"the mean loss is {float(losses[1].mean()) * sample.loss.high:.5f}"
        require(
            bool((recorded - recorded.clamp(least, most)).abs().max() <= rounding_of(sample)),
            f"the empirical risk was changed: {found}",
        )
        return found


def require_same_tensors(
    found: SingleNet, rebuild: Callable[[SingleNet], object], what: str
) -> None:
    """`rebuild` sets the weights of a new network from that source. A last bit may differ."""
    again = SingleNet(found.source, found.input_shape, found.input_dtype)
    rebuild(again)
    ours, theirs = description.tensors(found), description.tensors(again)
    require(ours.keys() == theirs.keys(), f"the layers were changed: they are not those of {what}")
    for name, tensor in ours.items():
        ours_, theirs_ = tensor.cpu().double(), theirs[name].cpu().double()
        eps = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0
        size = float(theirs_.nan_to_num(0, 0, 0).abs().max()) if theirs_.numel() else 0.0
        same = torch.allclose(ours_, theirs_, rtol=2 * eps, atol=2**-46 * size, equal_nan=True)
        require(same, f"the weights were changed: they are not those of {what}")
