"""A measurement beside its target, and the command line of a benchmark made of such rows."""

import argparse
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from widegauss.bench.machine import write_json


@dataclass(frozen=True)
class Row:
    work: str
    measure: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def met(self) -> bool:
        high_enough = self.at_least is None or self.value >= self.at_least
        return high_enough and (self.at_most is None or self.value <= self.at_most)

    def __str__(self) -> str:
        goal, verdict = "", "met" if self.met else "missed"
        if self.at_least is not None:
            goal = f"≥ {self.at_least:.4g}"
        elif self.at_most is not None:
            goal = f"≤ {self.at_most:.4g}"
        else:
            verdict = ""
        return f"| {self.work} | {self.measure} | {goal} | {self.value:.4g} | {verdict} |"


def parse(parser: argparse.ArgumentParser, groups: Mapping[str, Any], out: str) -> Any:
    """Adds the choice of groups and of the output file to `parser`, and parses."""
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(groups))
    parser.add_argument("--out", type=Path, default=Path(out))
    options = parser.parse_args()
    if unknown := [name for name in options.groups if name not in groups]:
        parser.error(f"{unknown[0]} is not one of {', '.join(groups)}")
    options.groups = options.groups or list(groups)
    return options


def report(measure: Callable[[str], Iterator[Row]], options: Any, device: str = "cpu") -> None:
    """Prints and saves each row as it comes, so a run that is cut short keeps its rows."""
    print("| work | measure | target | measured | |\n|---|---|---|---|---|")
    rows, start = [], time.perf_counter()
    for group in options.groups:
        for row in measure(group):
            print(row, flush=True)
            rows.append({"group": group, **vars(row), "met": row.met})
            seconds = round(time.perf_counter() - start)
            write_json(options.out, {"seconds": seconds, "rows": rows}, device)
