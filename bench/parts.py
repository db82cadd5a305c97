"""The command line of a benchmark that has several parts."""

import argparse
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from widegauss.bench.machine import write_json

Record = dict[str, Any]
Part = Callable[[argparse.Namespace], Iterable[Record]]


def run_parts(parser: argparse.ArgumentParser, parts: Mapping[str, Part], out: str) -> None:
    """Prints each record of the parts that are asked for, and writes all so far to `--out`."""
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path(out))
    options, results = parser.parse_args(), {}
    for part in options.only:
        results[part] = []
        for record in parts[part](options):
            print(json.dumps(record, default=vars), flush=True)
            results[part].append(record)
            write_json(options.out, results, options.device)
