"""The certificate: its fields, its arithmetic, its wording and its file."""

import json
import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, cast

from widegauss._utils import files
from widegauss._utils.files import StrPath
from widegauss.ops.kl_inverse import kl_inverse
from widegauss.training.objectives import confidence_cost

FORMAT_VERSION = 1
METHODS = ("monte_carlo", "berry_esseen")
_UP = 1 + 2**-48  # covers the rounding of a few float64 operations


def monte_carlo_upper(errors: int, draws: int, delta_mc: float, attempts: int = 1) -> float:
    """Hoeffding's bound, in its kl form, on the mean of `draws` independent losses."""
    budget = (math.log(attempts) - math.log(delta_mc)) / draws
    return kl_inverse(min(1.0, errors / draws * _UP), budget * _UP)


def pac_bayes_bound(
    empirical_upper: float, kl: float, examples: int, delta: float, prior_choices: int
) -> float:
    return kl_inverse(
        empirical_upper, (kl + confidence_cost(examples, delta, prior_choices)) / examples * _UP
    )


def _percent(share: float, rounding: str) -> str:
    return f"{(math.ceil if rounding == 'up' else math.floor)(round(share * 1e4, 9)) / 100:g}%"


@dataclass(frozen=True)
class Certificate:
    """With probability `confidence`, the stochastic network's true error is at most `bound`."""

    bound: float
    vote_bound: float  # for the plurality vote of real draws
    confidence: float
    method: str
    empirical_risk: (
        float  # the share of draws that erred, or the sum of the Gaussian margins' risks
    )
    empirical_upper: float  # a bound on the expected error over the examples
    kl: float
    examples: int
    excluded: int  # rows left out because the prior saw them
    passes: int
    draws: int  # passes * examples
    errors: int
    allowance: float  # in empirical_upper, for the generator's cut-off tails and for rounding
    delta: float
    delta_mc: float
    prior_choices: int
    attempts: int
    seed: int | None
    replayed: bool  # the caller chose the seed
    data_hash: str
    weights_hash: str
    versions: dict[str, str]

    def __str__(self) -> str:
        how = f"{self.draws:,} independent draws" if self.draws else "Berry-Esseen, no sampling"
        lines = [
            f"With confidence {_percent(self.confidence, 'down')}, the stochastic network errs "
            f"on at most {_percent(self.bound, 'up')} of new examples",
            "from the distribution that the data was independently drawn from. That network draws",
            "its weights afresh for each prediction. A plurality vote of such draws errs on at "
            "most",
            f"{_percent(self.vote_bound, 'up')}. The network with the mean weights is not covered.",
            f"  bound           {math.ceil(self.bound * 1e5) / 1e5:.5f}",
            f"  empirical risk  {self.empirical_risk:.5f}, at most "
            f"{math.ceil(self.empirical_upper * 1e5) / 1e5:.5f} ({how})",
            f"  KL              {self.kl:,.1f}, and {math.log2(self.prior_choices):.4g} bits "
            "for the choice of prior",
            f"  examples        {self.examples:,}"
            + (f", without the {self.excluded:,} that the prior saw" if self.excluded else ""),
        ]
        if self.replayed:
            lines.append(
                "The seed was given: this holds only if it was picked without regard to the result."
            )
        return "\n".join(lines)

    def save(self, path: StrPath) -> None:
        record = {
            "format": "widegauss.certificate",
            "format_version": FORMAT_VERSION,
            **asdict(self),
        }
        files.write_atomically(
            path, (json.dumps(record, indent=2, allow_nan=False) + "\n").encode()
        )

    @classmethod
    def load(cls, path: StrPath) -> "Certificate":
        """Reads the file. Only `verify` says whether its contents are true."""
        try:
            record = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is cut off, or is not a certificate: {error}") from None
        if not isinstance(record, dict) or record.get("format") != "widegauss.certificate":
            raise ValueError(f"{path} is not a widegauss certificate")
        files.check_version(path, record.get("format_version"), FORMAT_VERSION)
        for field in fields(cls):
            kind: Any = {float: int | float, dict[str, str]: dict}.get(
                cast(Any, field.type), field.type
            )
            if field.name not in record or not isinstance(record[field.name], kind):
                raise ValueError(f"the certificate {path} has no valid {field.name}")
        return cls(**{field.name: record[field.name] for field in fields(cls)})
