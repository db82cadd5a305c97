"""Guesses about a user's rows: that a prior has seen them, or that they depend on each other.

The first is refused. The second gives a warning, and a caution in the certificate. Neither changes
a bound, and `verify` never guesses again, so a detector may change between releases.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from widegauss.audit import clusters, copies, order
from widegauss.audit.cells import Cells
from widegauss.audit.copies import RepeatsWarning, copied_rows
from widegauss.audit.overlap import holds_some, refuse_overlap
from widegauss.data.examples import Examples

__all__ = ["DependenceWarning", "RepeatsWarning", "audit", "holds_some", "refuse_overlap"]

_FEWEST_ROWS = 50  # for any sign but exact copies


class DependenceWarning(UserWarning):
    """Rows seem to depend on each other, and a certificate needs independent ones."""


@dataclass(frozen=True)
class Findings:
    copied_rows: int
    dependence: tuple[str, ...]  # a sentence for each other sign


def audit(examples: Examples, column_names: Sequence[str] | None = None) -> Findings:
    """Looks for each sign, and warns of those that it finds, with their cures."""
    copied, signs = copied_rows(examples), []
    if len(examples) >= _FEWEST_ROWS and (cells := Cells.of(examples, column_names)).names:
        copied = copied or copies.count_copies(cells)
        signs = [order.telling_counter(cells)]
        if not copied:  # or the copies would show again as each of these
            signs.append(
                copies.numbered_copies(cells)
                or clusters.grouping_column(cells)
                or order.similar_neighbours(cells)
                or clusters.tight_clusters(cells)
            )
    if copied:
        warnings.warn(
            f"{copied:,} of the {len(examples):,} rows repeat others, as after oversampling or a "
            "join. Copies are not independent, and make the certificate false: certify the "
            "original rows, and steer training with class_weight or sample_weight",
            RepeatsWarning,
            stacklevel=5,
        )
    found = [sign for sign in signs if sign is not None]
    for sign in found:
        warnings.warn(
            f"{sign.evidence} Rows that depend on each other make the certificate false: "
            f"{sign.cure}",
            DependenceWarning,
            stacklevel=5,
        )
    return Findings(copied, tuple(sign.evidence for sign in found))
