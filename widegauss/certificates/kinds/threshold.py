"""The loosest threshold on a fixed model's score that keeps a rate under a level.

At any one threshold, the rows that the rate is about are an independent sample, so a binomial test
is exact. Thresholds are tested from strict to loose, up to the first failure, which costs nothing.
A rate among the accepted rows has too few of them at first, so it is walked from four starts,
which share delta. docs/theorem.md has the argument.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss._utils.text import percent
from widegauss.certificates.fixed import models_tried
from widegauss.certificates.guards import exact_evaluation
from widegauss.certificates.inequalities import binomial_bound
from widegauss.certificates.kind import Figures, Request
from widegauss.certificates.kinds.held_out import HeldOut, redo_new_sample, require_same_weights
from widegauss.certificates.measuring import Measured
from widegauss.certificates.record import Record, require
from widegauss.certificates.sample import Sample
from widegauss.certificates.wording import class_name
from widegauss.losses import ERROR, Loss
from widegauss.nn.fixed_model import hash_of, place
from widegauss.nn.threshold import ThresholdRule, scores

# For each rate: the promise, and what is measured beside it.
RATES = {
    "false_positive": (
        "flags at most {bound} of the new examples that are not of class {name}",
        "recall",
    ),
    "false_negative": ("misses at most {bound} of the new examples of class {name}", "specificity"),
    "false_discovery": (
        "is wrong on at most {bound} of the new examples that it flags as class {name}",
        "recall",
    ),
    "selective_error": (
        "errs on at most {bound} of the new examples on which it does not abstain",
        "coverage",
    ),
}
_AMONG_ACCEPTED, _STARTS = ("false_discovery", "selective_error"), 4


def _above(values: np.ndarray, thresholds: Any) -> Any:
    return len(values) - np.sort(values).searchsorted(thresholds, "right")


@dataclass(frozen=True)
class Scored:
    """A row is accepted if its score is above the threshold, and is a mistake if it is also `bad`.

    For false negatives the scores are negated, and to be accepted is to go unflagged.
    """

    rate: str
    scores: np.ndarray
    slack: np.ndarray
    bad: np.ndarray

    @classmethod
    def of(cls, model: nn.Module, sample: Sample, rate: str, positive: int | None) -> "Scored":
        measured, parts = Measured(model, ERROR), []
        for logits, y, slack in measured.with_slack(sample.examples):
            score = scores(logits, positive)
            if positive is None:
                bad = ERROR.shares(logits[:, None], y, slack[:, None])[:, 0]
            else:
                bad = y == positive if rate == "false_negative" else y != positive
            slack = slack + 16 * torch.finfo(score.dtype).eps  # for the log-odds' own rounding
            parts.append((-score if rate == "false_negative" else score, slack, bad))
        if positive is None:  # for the other rates, a probability is as good a score
            measured.refuse_probabilities()
        values, slacks, flags = (torch.cat(each).cpu().numpy() for each in zip(*parts, strict=True))
        # Equal scores then have one slack, and go to one side together.
        return cls(rate, values, slacks.clip(np.quantile(slacks, 0.99, method="higher")), flags)

    def counts(self, thresholds: Any) -> tuple[Any, Any]:
        """The mistakes, and the rows that they are a share of. Rounding counts against both."""
        mistakes = _above((self.scores + self.slack)[self.bad], thresholds)
        if self.rate not in _AMONG_ACCEPTED:
            return mistakes, np.full_like(mistakes, self.bad.sum())
        return mistakes, mistakes + _above((self.scores - self.slack)[~self.bad], thresholds)

    def kept(self, threshold: Any) -> float:
        """The recall, the specificity or the coverage."""
        wanted = self.scores if self.rate == "selective_error" else self.scores[~self.bad]
        return float(_above(wanted, threshold) / max(1, len(wanted)))


def _starts(rows: int, least: float) -> np.ndarray:
    """How many rows each walk starts by accepting. With no mistake, `least` would pass."""
    return np.minimum(rows, [1.1 * least, 2.2 * least, 4.5 * least, max(9 * least, rows / 5)])


def _walks(rate: str) -> int:
    return _STARTS if rate in _AMONG_ACCEPTED else 1


def _log_level(rate: str, delta: float, choices: int) -> float:
    return math.log(delta) - math.log(choices * _walks(rate))


def loosest(scored: Scored, at_most: float, log_level: float) -> np.floating[Any]:
    from scipy.stats import binom  # only here, so that importing widegauss does not load it

    thresholds = np.unique(scored.scores + scored.slack)[::-1]
    thresholds = np.append(thresholds, np.finfo(thresholds.dtype).min)
    mistakes, trials = scored.counts(thresholds)
    passes = np.append(binom.logcdf(mistakes, trials, at_most) <= log_level - 1e-6, False)
    least, starts = log_level / math.log1p(-at_most), np.zeros(1, np.int64)
    if scored.rate in _AMONG_ACCEPTED:
        accepted = _above(scored.scores, thresholds)
        starts = accepted.searchsorted(_starts(len(scored.scores), least), "right") - 1
    if ends := [start + passes[start:].argmin() - 1 for start in starts if passes[start]]:
        return thresholds[max(ends)]
    advice = _rows_that_would_do(scored, mistakes, trials, at_most, log_level)
    raise ValueError(
        f"no threshold keeps the rate {scored.rate} under {at_most:g} at this confidence, on these "
        f"{len(scored.scores):,} rows: {advice}"
    )


def _rows_that_would_do(
    scored: Scored, mistakes: np.ndarray, trials: np.ndarray, at_most: float, log_level: float
) -> str:
    """By Chernoff's bound, were each threshold's measured rate its true one."""
    hopeful = (mistakes < at_most * trials).nonzero()[0]
    if not trials.any():
        return "they hold none of the class that it is about"
    if not len(hopeful):
        return "the measured rate is higher at every threshold, so more rows are unlikely to help"
    rate = torch.from_numpy(mistakes[hopeful] / trials[hopeful])
    kl = rate.xlogy(rate / at_most) + (1 - rate) * ((1 - rate) / (1 - at_most)).log()
    factor = -log_level / float((kl.numpy() * trials[hopeful]).max())
    if scored.rate in _AMONG_ACCEPTED:  # a walk starts beyond the fewest rows that could pass
        factor = 1.5 * max(1, factor)
    return f"about {math.ceil(factor * len(scored.scores)):,} rows would do"


def _signed(threshold: Tensor, rate: str) -> Tensor:
    """From a `Scored` one's threshold to the rule's, and back. -s > t fails just where s > this."""
    if rate != "false_negative":
        return threshold
    return (-threshold).nextafter(torch.full_like(threshold, -math.inf))


class Threshold(HeldOut):
    method = "threshold"

    def measure(self, request: Request, sample: Sample) -> tuple[nn.Module, dict[str, Any]]:
        model, fields = self.choose(request, sample)
        assert request.cap is not None
        rate, at_most, positive = request.cap
        if positive is not None:
            checks.integer("positive", positive, 0, sample.classes - 1)
        scored, choices = Scored.of(model, sample, rate, positive), fields["prior_choices"]
        found = loosest(scored, at_most, _log_level(rate, request.delta, choices))
        first, (errors, trials) = place(model, sample.given[0][0]), scored.counts(found)
        threshold = _signed(torch.from_numpy(np.array(found)), rate).to(first.device)
        rule = ThresholdRule(model, threshold, positive, first.shape, first.dtype)
        loss = {"kind": rate, "at_most": at_most, "positive": positive}
        tried = models_tried(model, sample, float(scored.scores.sum()), loss)
        return rule, {
            **fields,
            "loss": loss,
            "unpaid_models": max(0, tried - choices),
            "passes": 1,
            "draws": int(trials),
            "errors": int(errors),
            "details": {"threshold": float(threshold), RATES[rate][1]: scored.kept(found)},
            "weights_hash": hash_of(rule),
        }

    def derived(self, cert: Figures) -> dict[str, Any]:
        rate = checks.choice("rate", cert.loss.get("kind"), RATES)
        at_most = checks.probability("at_most", cert.loss.get("at_most"))
        delta, trials = checks.probability("delta", cert.delta), checks.integer("draws", cert.draws)
        errors = checks.integer("errors", cert.errors, 0, trials)
        if binomial_bound(errors, trials, delta, _walks(rate) * cert.prior_choices) > at_most:
            raise ValueError(
                f"{cert.errors:,} of {cert.draws:,} do not show a rate under {at_most}"
            )
        risk = cert.errors / cert.draws
        risks = {"empirical_risk": risk, "empirical_upper": risk}
        return {"confidence": 1 - delta, "bound": at_most, "vote_bound": at_most, **risks}

    def loss_of(self, cert: Record) -> Loss:
        return ERROR

    def guarantee(self, cert: Record) -> str:
        promise, kept = RATES[cert.loss["kind"]]
        name = "" if cert.loss["positive"] is None else class_name(cert, cert.loss["positive"])
        return (
            f"With confidence {percent(cert.confidence, up=False)}, this one rule "
            f"{promise.format(bound=percent(cert.bound), name=name)}, among those from the "
            "distribution that the data was independently drawn from. It promises nothing of the "
            f"other examples, and its {kept} is only measured. This is a hold-out bound, which "
            "needs examples that are new to the network."
        )

    def figures(self, cert: Record) -> dict[str, str]:
        kept = RATES[cert.loss["kind"]][1]
        return super().figures(cert) | {
            "empirical risk": f"{cert.empirical_risk:.5f} ({cert.errors:,} of {cert.draws:,})",
            "threshold": f"{cert.details['threshold']:.6g}, in log-odds",
            kept: f"{cert.details[kept]:.1%}, measured on the same examples",
        }

    def redo(self, cert: Record, request: Request) -> list[str]:
        rule, rate = request.model, cert.loss["kind"]
        require(isinstance(rule, ThresholdRule), "this certificate is about a rule: pass its net")
        with exact_evaluation(rule):
            require_same_weights(cert, rule)
            settings = cert.loss["positive"], cert.details.get("threshold")
            require((rule.positive, float(rule.threshold)) == settings, "the rule was changed")
            sample = redo_new_sample(cert, replace(request, model=rule.model))
            scored = Scored.of(rule.model, sample, rate, rule.positive)
        threshold = _signed(rule.threshold.cpu(), rate).numpy()
        # Another machine's rounding stays within the slack that the recorded counts allowed for.
        errors, trials = replace(scored, slack=scored.slack / 2).counts(threshold)
        require(
            errors <= cert.errors and trials - errors >= cert.draws - cert.errors
            if rate in _AMONG_ACCEPTED
            else errors <= cert.errors and trials == cert.draws,
            f"the counts were changed: the rule is wrong on {errors:,} of {trials:,} examples",
        )
        kept, margin = cert.details.get(RATES[rate][1], -1), scored.slack.max()
        require(
            scored.kept(threshold + margin) <= kept <= scored.kept(threshold - margin),
            f"the {RATES[rate][1]} was changed",
        )
        level = _log_level(rate, cert.delta, cert.prior_choices)
        require(
            threshold >= loosest(scored, cert.bound, level) - 2 * margin,
            "the threshold was changed: the tests stop at a stricter one",
        )
        return [
            f"the rule is wrong on {cert.errors:,} of {cert.draws:,} examples, and passes each test"
        ]
