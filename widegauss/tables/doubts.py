"""What may be a mistake in a table, and may be right. It is refused unless the user allows it."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass

# Each kind, and the way on.
ALLOWABLE = {
    "uneven-rows": "If only empty cells are missing or added at the end, pass --allow uneven-rows",
    "multiline-cells": "If it is one cell, pass --allow multiline-cells",
    "new-categories": "If they are new, pass --allow new-categories, or set the estimator's "
    "allow_new_categories=True",
}


@dataclass(frozen=True)
class Doubts:
    allowed: Collection[str] = ()
    only_warn: bool = False  # for a model from before these refusals, which reads as it did

    def raise_unless_allowed(self, kind: str, message: str) -> None:
        if kind in self.allowed:
            return
        message = f"{message}. {ALLOWABLE[kind]}"
        if not self.only_warn:
            raise ValueError(message)
        warnings.warn(message, stacklevel=1)


STRICT = Doubts()
