"""Guesses about a user's rows: that a prior has seen them, or that they depend on each other.

Both are refused, the second unless the user declares the rows independent. Neither changes a bound,
and `verify` never guesses again, so a detector may change between releases.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from widegauss.audit import clusters, copies, interpolation, order
from widegauss.audit.cells import Cells, Sign
from widegauss.audit.overlap import overlaps, part_of_training, refuse_overlap
from widegauss.data.examples import Examples
from widegauss.data.split import one_of_each

__all__ = ["Findings", "audit", "overlaps", "part_of_training", "refuse_overlap"]

_FEWEST_ROWS = 50  # for any sign but exact copies


@dataclass(frozen=True)
class Findings:
    """The signs that some rows are no independent sample."""

    copied_rows: int
    signs: tuple[Sign, ...]  # all but the copies

    def refuse(self) -> None:
        """Raises if there is any sign, with the evidence and the cure of each."""
        copied = [copies.sign_of_copies(self.copied_rows)] if self.copied_rows else []
        if found := [f"{sign.evidence} Cure: {sign.cure}." for sign in (*copied, *self.signs)]:
            raise ValueError(
                "the rows do not look like an independent sample, and without one the bound is "
                f"false. {' '.join(found)} If you know that they are one, pass "
                "assume_independent=True, which the certificate will state."
            )


def audit(
    examples: Examples, column_names: Sequence[str] | None = None, groups: Tensor | None = None
) -> Findings:
    """Looks for each sign that the rows, or else their `groups`, depend on each other."""
    examples = (examples.with_all_texts or examples).with_labels()
    if groups is not None:
        examples = one_of_each(examples, groups)
    copied, signs = copies.copied_rows(examples), []
    if len(examples) >= _FEWEST_ROWS and (cells := Cells.of(examples, column_names)).names:
        copied = copied or copies.count_copies(cells)
        signs = [order.telling_counter(cells)]
        if not copied:  # or the copies would show again as each of these
            signs.append(
                copies.numbered_copies(cells)
                or interpolation.interpolated_rows(cells)
                or clusters.grouping_column(cells)
                or order.similar_neighbours(Cells.of(examples, column_names, in_order=True))
                or clusters.tight_clusters(cells)
            )
    return Findings(copied, tuple(sign for sign in signs if sign is not None))
