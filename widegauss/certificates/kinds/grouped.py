"""A hold-out bound for rows in groups, where the groups are independent and their rows are not.

Each counted group has the mean loss of its rows, which lies in [0, 1]. Betting bounds the
expectation of that from m groups. The binomial bound would not hold.
"""

import math
from typing import Any

from torch import Tensor

from widegauss._utils.hashing import hash_tensors
from widegauss.certificates.fixed import Part, rounding_of
from widegauss.certificates.guards import check_network, exact_evaluation
from widegauss.certificates.inequalities import monte_carlo_upper
from widegauss.certificates.kind import Figures, Request
from widegauss.certificates.kinds.held_out import (
    HeldOut,
    redo_new_sample,
    redo_prior_means,
    require_same_weights,
)
from widegauss.certificates.measuring import Measured
from widegauss.certificates.record import Record, require
from widegauss.certificates.sample import Sample
from widegauss.data.examples import EXACT, Examples
from widegauss.data.row_sets import digest_of
from widegauss.data.split import Split
from widegauss.data.unseen import Counted, Evidence
from widegauss.losses import ERROR
from widegauss.nn.network import Network
from widegauss.nn.single import SingleNet


def split_sample(net: Network, given: Examples, split: Split) -> Sample:
    """The groups that `split` holds out, if the prior saw the rows of the others and no more."""
    assert split.groups is not None
    prior_rows, rest = split.rows(len(given))
    seen = [part.exact_digest for part in net.provenance.rows.seen.summaries]
    require(
        seen == [digest_of(given.row_keys[prior_rows], EXACT)],
        "the prior's rows are not those that this split of the groups gives it",
    )
    counted = Counted(
        given.subset(rest).with_targets(ERROR.targets(net.out_features)), Evidence.REMOVED
    )
    check_network(net, counted.examples)
    return Sample(given, counted, net.out_features, ERROR, split.groups[rest])


class Grouped(HeldOut):
    method, counts_groups = "grouped", True
    population = (
        "new examples, each a random row of a new group from the distribution that the groups were "
        "independently drawn from"
    )

    def covers(self, cert: Record) -> str:
        return (
            "It is deterministic. This is a hold-out bound in which each group counts once, by its "
            f"mean {cert.risk_name}, and it needs groups that are new to the network."
        )

    def independent_losses(self, sample: Sample, losses: Tensor, rows: Tensor | slice) -> Tensor:
        assert sample.groups is not None
        sizes, sums = sample.groups[rows].bincount(), sample.groups[rows].bincount(losses[rows])
        return sums[sizes > 0].double() / sizes[sizes > 0]

    def _tallies(self, sample: Sample, losses: Tensor) -> list[tuple[float, int]]:
        """The sum of the groups' mean losses, and their number, for each of the `parts`."""
        parts = self.parts(sample, losses, sample.classes)
        return [(math.fsum(means.tolist()), len(means)) for means in parts]

    def sample(self, request: Request) -> Sample:
        if request.split is None:
            return super().sample(request)
        request.model.check_prior()
        return split_sample(request.model, request.examples, request.split)

    def details(self, request: Request, sample: Sample, losses: Tensor) -> dict[str, Any]:
        assert request.groups is not None
        (errors, count), *classes = self._tallies(sample, losses)
        found = {
            "groups": count,
            "group_errors": errors,
            "class_groups": [count for _, count in classes],
            "class_group_errors": [errors for errors, _ in classes],
            "groups_hash": hash_tensors({"groups": request.groups}),
            "histograms": self.histograms(sample, losses, request.by_class),
        }
        if request.split is None:
            return found
        return {"split": {"share": float(request.split.share), "seed": request.split.seed}, **found}

    def tallies(self, cert: Figures) -> list[tuple[float, int]]:
        of_rows, own = super().tallies(cert), cert.details
        classes = zip(own.get("class_group_errors", ()), own.get("class_groups", ()), strict=True)
        found = [(own.get("group_errors", -1), own.get("groups", 0)), *classes]
        fit = all(0 <= errors <= count for errors, count in found)
        if not (fit and len(found) == len(of_rows) and found[0][1] > 0):
            raise ValueError("the counts of the groups do not fit together")
        return found

    def bound_of(self, cert: Figures, part: Part) -> float:
        if "histograms" in cert.details:
            return super().bound_of(cert, part)
        # Certificates of formats 3 and 4 rest on Hoeffding's inequality, in its kl form.
        return monte_carlo_upper(part.errors, part.examples, part.delta, cert.prior_choices)

    def figures(self, cert: Record) -> dict[str, str]:
        risk = f"{cert.empirical_risk:.5f}, the mean over {cert.details['groups']:,} groups"
        return {**super().figures(cert), "empirical risk": risk}

    def redo(self, cert: Record, request: Request) -> list[str]:
        model, groups, held = request.model, request.groups, []
        assert groups is not None
        require(
            hash_tensors({"groups": groups}) == cert.details.get("groups_hash"),
            "the groups were changed: their hash is not the certified groups'",
        )
        with exact_evaluation(model):
            require_same_weights(cert, model)
            if "split" in cert.details and isinstance(model, SingleNet):
                held = redo_prior_means(model)
                split = Split(**cert.details["split"], groups=groups)
                sample = split_sample(model.source, request.examples, split)
                sample.require_as_in(cert)
                require(
                    cert.prior_choices >= model.source.prior.choices,
                    "prior_choices was changed: the model declares more",
                )
                held.append("the prior saw no row of a counted group")
            else:
                sample = redo_new_sample(cert, request)
            losses = Measured(model, sample.loss).losses(sample.examples)
        least, most = self._tallies(sample, losses[0]), self._tallies(sample, losses[-1])
        rounding = rounding_of(sample)
        for (errors, count), low, high in zip(self.tallies(cert), least, most, strict=True):
            require(count == low[1], f"the number of groups was changed: it is {low[1]:,}")
            require(
                low[0] - rounding <= errors <= high[0] + rounding,
                "the groups' mean error was changed",
            )
        return [*held, self.redo_count(cert, sample, losses)]
