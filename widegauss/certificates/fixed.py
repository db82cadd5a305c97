"""What the certificates of one fixed network share: its count of errors, and bounds by class."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss._utils.hashing import hash_tensors
from widegauss.certificates.guards import PROBED_ROWS, check_rows_are_separate
from widegauss.certificates.kind import Figures, Kind, Request, percent
from widegauss.certificates.record import Record, require
from widegauss.certificates.redrawing import count_tried, prior_identity
from widegauss.certificates.sample import Sample, by_class
from widegauss.certificates.stochastic import counted_sample
from widegauss.data.examples import Examples
from widegauss.data.tensors import UNKNOWN
from widegauss.nn import description
from widegauss.nn.base import finite
from widegauss.nn.body import run_body
from widegauss.nn.network import Network
from widegauss.nn.sampling.network import leads
from widegauss.nn.single import SingleNet

_SLACK = 64  # machine epsilons of the summed size of the last layer's terms
# Errors are counted at half the slack, at the slack, and at twice it. Another machine rounds
# differently, and its two outer counts enclose this one's middle count.
_MARGINS = (0.5, 1.0, 2.0)


def hash_of(model: nn.Module) -> str:
    if isinstance(model, SingleNet):
        return model.weights_hash()
    return hash_tensors(description.tensors(model), type(model).__qualname__)


class Classifier:
    """A fixed module as logits [rows, classes]. One logit stands for two classes."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.only_probabilities = True  # whether its one output has stayed from 0 to 1

    def place(self, x: Tensor) -> Tensor:
        if isinstance(self.model, SingleNet):
            return self.model.place(x)
        tensors = (*self.model.parameters(), *self.model.buffers())
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        if like is None:
            return x
        return x.to(like.device) if x.dtype in (torch.int32, torch.int64) else x.to(like)

    def __call__(self, x: Tensor) -> Tensor:
        outputs = self.model(x) if isinstance(self.model, SingleNet) else run_body(self.model, x)
        if not outputs.is_floating_point() or outputs.dim() > 2 or outputs.shape[:1] != x.shape[:1]:
            raise ValueError(
                f"the model gives {outputs.dtype} of shape {tuple(outputs.shape)} for {len(x)} "
                "examples, but must give logits [B, classes], and not [B, T, classes] or labels"
            )
        if outputs.numel() > len(x):
            self.only_probabilities = False
            return finite(outputs)
        self.only_probabilities &= bool(((outputs >= 0) & (outputs <= 1)).all())
        return nn.functional.pad(finite(outputs).reshape(-1, 1), (1, 0))

    def classes(self, examples: Examples) -> int:
        """It also checks that the module treats each row alone."""
        x = self.place(examples.spread(2 * PROBED_ROWS)[0])
        check_rows_are_separate(self, x, "the model")
        return self(x).shape[1]

    def _with_slack(self, examples: Examples) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        last: list[Any] = []

        def remember(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            last[:] = layer, inputs, output

        with ExitStack() as hooks:
            for layer in self.model.modules():
                if isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(remember))
            for _, x, y in examples.batches(_rows_at_once(self.model)):
                last.clear()
                logits = self(self.place(x))
                size = logits.abs().amax(1)
                if last and last[1] and last[2].shape[:-1] == size.shape:
                    size = torch.maximum(size, _size_of_terms(last[0], last[1][0]))
                yield logits, y.to(logits.device), size * (_SLACK * torch.finfo(logits.dtype).eps)

    def errors(self, sample: Sample) -> Tensor:
        """[margins, examples]: whether each is an error. A win within rounding counts as one."""
        before = hash_of(self.model)
        wrong = []
        for logits, y, slack in self._with_slack(sample.examples):
            lead = leads(logits[:, None], y)[:, 0]
            close = torch.stack([lead <= margin * slack for margin in _MARGINS])
            wrong.append((close | (y == UNKNOWN)).cpu())
        if hash_of(self.model) != before:
            raise ValueError("the model changes its own tensors as it runs, so it is not fixed")
        if self.only_probabilities:
            raise ValueError(
                "the model's one output is always from 0 to 1, as a probability is, but must be a "
                "logit, which is above 0 for class 1: leave the closing sigmoid off"
            )
        return torch.cat(wrong, 1)


def _rows_at_once(model: nn.Module) -> int:
    return model.source.batch_rows() if isinstance(model, SingleNet) else 256


def _size_of_terms(layer: nn.Linear, x: Tensor) -> Tensor:
    size = x.abs() @ layer.weight.abs().amax(0)
    return size if layer.bias is None else size + layer.bias.abs().max()


def single_for(network: Network, sample: Sample) -> SingleNet:
    """An ordinary copy of `network`, whose weights are yet to be set."""
    first = network.place(sample.given[0][0])
    single = SingleNet(network, first.shape, first.dtype)
    Classifier(single).classes(sample.examples)
    return single


@dataclass(frozen=True)
class Part:
    """The whole sample or one class of it, with its share of delta."""

    errors: float  # whole, unless the examples are groups
    examples: int
    delta: float


def _class_mistakes(cert: Figures) -> list[int]:
    pairs = zip(cert.class_errors, cert.class_counts, strict=True)
    return [round(share * count) for share, count in pairs]


def _models_tried(model: nn.Module, sample: Sample, errors: int) -> int:
    """On these rows, with this one. The `errors` tell apart models that differ only in code."""
    fixed = hash_tensors(description.tensors(model)), errors
    prior = prior_identity(model.source) if isinstance(model, SingleNet) else fixed
    return count_tried((sample.given, sample.examples), prior, fixed)


class FixedKind(Kind):
    """A subclass picks the network, and gives the bound for one part of the sample.

    With bounds by class, half of delta is the whole sample's.
    """

    covers: str  # what the bound is about, and what it is called
    population = "new examples from the distribution that the data was independently drawn from"

    def choose(self, request: Request, sample: Sample) -> tuple[nn.Module, dict[str, Any]]:
        """The fixed network, and the fields that record its choice."""
        raise NotImplementedError

    def details(self, request: Request, sample: Sample, wrong: Tensor) -> dict[str, Any]:
        """What only this method records of the errors."""
        return {}

    def bound_of(self, cert: Figures, part: Part) -> float:
        raise NotImplementedError

    def sample(self, request: Request) -> Sample:
        request.model.check_prior()
        return counted_sample(request.model, request.examples, fresh=request.fresh)

    def measure(self, request: Request, sample: Sample) -> tuple[nn.Module, dict[str, Any]]:
        model, fields = self.choose(request, sample)
        wrong = Classifier(model).errors(sample)[_MARGINS.index(1.0)]
        errors = by_class(sample.examples.labels(), sample.classes, wrong)
        paid = fields["prior_choices"] * fields.get("attempts", 1)
        return model, {
            **fields,
            "unpaid_models": max(0, _models_tried(model, sample, int(errors.sum())) - paid),
            "details": fields.get("details", {}) | self.details(request, sample, wrong),
            "by_class": request.by_class,
            "passes": 1,
            "draws": len(sample.examples),
            "errors": int(errors.sum()),
            "class_errors": sample.class_errors(errors),
            "weights_hash": hash_of(model),
        }

    def tallies(self, cert: Figures) -> list[tuple[float, int]]:
        """The errors and the independent examples: of the whole sample, then of each class."""
        mistakes, unknown = _class_mistakes(cert), cert.examples - sum(cert.class_counts)
        if not (0 <= cert.errors == sum(mistakes) + unknown <= cert.examples == cert.draws):
            raise ValueError("the counts behind the empirical risk do not fit together")
        return [(cert.errors, cert.examples), *zip(mistakes, cert.class_counts, strict=True)]

    def derived(self, cert: Figures) -> dict[str, Any]:
        delta = checks.probability("delta", cert.delta)
        (errors, examples), *of_classes = self.tallies(cert)
        classes = len(of_classes) if cert.by_class else 0
        bound = self.bound_of(cert, Part(errors, examples, delta / 2 if classes else delta))
        class_bounds = tuple(
            self.bound_of(cert, Part(missed, count, delta / 2 / classes)) if count else 1.0
            for missed, count in of_classes[:classes]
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
            f"With confidence {percent(cert.confidence, up=False)}, this one network errs on at "
            f"most {percent(cert.bound)} of {self.population}.{together} {self.covers}"
        )

    def figures(self, cert: Record) -> dict[str, str]:
        return {"empirical risk": f"{cert.empirical_risk:.5f} ({cert.errors:,} errors)"}

    def redo_count(self, cert: Record, sample: Sample, wrong: Tensor) -> str:
        """`wrong` is as `Classifier.errors` gives it."""
        labels = sample.examples.labels()
        least, middle, most = (by_class(labels, sample.classes, each)[:-1] for each in wrong)
        recorded = middle.new_tensor(_class_mistakes(cert))
        require(
            bool(((least <= recorded) & (recorded <= most)).all()),
            f"the empirical risk was changed: the network errs on {int(middle.sum()):,} examples "
            "of its classes",
        )
        return f"the network errs on {cert.errors:,} of the {cert.examples:,} examples"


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
