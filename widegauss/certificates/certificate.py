"""The record that every kind of certificate shares, and its file."""

import dataclasses
import json
import typing
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from widegauss._utils import files
from widegauss._utils.files import StrPath
from widegauss._utils.hashing import hash_tensors
from widegauss.certificates import wording
from widegauss.certificates.kind import Kind
from widegauss.nn.single import SingleNet
from widegauss.ops.sampling import GENERATOR_VERSION
from widegauss.version import __version__

FORMAT_VERSION = 3
# What a file of each version must hold. A list never changes; a new field needs a default.
_FORMAT1 = (
    "bound", "vote_bound", "confidence", "method", "empirical_risk", "empirical_upper", "kl",
    "examples", "excluded", "passes", "draws", "errors", "allowance", "delta", "delta_mc",
    "prior_choices", "attempts", "seed", "replayed", "data_hash", "weights_hash", "versions",
)  # fmt: skip
_FORMAT2 = (
    "evidence", "copied_rows", "class_counts", "class_errors", "class_bounds", "class_names",
    "details",
)  # fmt: skip
_FORMAT3 = ("dependence", "notes_hash")
_REQUIRED = {1: _FORMAT1, 2: _FORMAT1 + _FORMAT2, 3: _FORMAT1 + _FORMAT2 + _FORMAT3}


@dataclass(frozen=True)
class Certificate:
    """With probability `confidence`, the true error of the classifier is at most `bound`.

    `method` says which classifier that is, and which theorem gives the bound.
    """

    bound: float
    vote_bound: float  # for the plurality vote of real draws
    confidence: float
    method: str
    empirical_risk: float  # the share of draws that erred, or the Gaussian margins' summed risks
    empirical_upper: float  # a bound on the expected error over the examples
    kl: float  # for one drawn network, the log of its density ratio
    examples: int
    excluded: int  # rows left out because the prior saw them
    passes: int
    draws: int  # passes * examples
    errors: int
    allowance: float  # for the generator's cut-off tails, and for rounding
    delta: float
    delta_mc: float
    prior_choices: int
    attempts: int
    seed: int | None
    replayed: bool  # the caller chose the seed
    data_hash: str
    weights_hash: str
    versions: dict[str, str]
    evidence: str = "unrecorded"  # why the examples are taken to be new to the prior
    copied_rows: int = 0  # that look like copies of others
    class_counts: tuple[int, ...] = ()
    class_errors: tuple[float, ...] = ()  # the measured share of each class that is missed
    class_bounds: tuple[float, ...] = ()
    class_names: tuple[str, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)  # what only this method records
    dependence: tuple[str, ...] = ()  # other signs that the rows are not independent
    notes_hash: str = ""  # `hash_of_notes` when it was issued; empty before format 3

    @classmethod
    def issue(cls, method: str, **measured: Any) -> "Certificate":
        """From the fields that were asked for or measured. Its kind works out the rest."""
        versions = {
            "widegauss": __version__,
            "torch": str(torch.__version__),
            "generator": str(GENERATOR_VERSION),
        }
        blank = dict.fromkeys(("bound", "vote_bound", "empirical_risk", "empirical_upper"), 1.0)
        blank |= dict.fromkeys(("confidence", "kl", "allowance", "delta_mc"), 0.0)
        unused = {
            "passes": 0,
            "draws": 0,
            "errors": 0,
            "attempts": 1,
            "seed": None,
            "replayed": False,
        }
        draft = cls(**{**blank, **unused, **measured}, method=method, versions=versions)
        derived = Kind.of(method).derived(draft)
        return dataclasses.replace(draft, **derived, notes_hash=draft.hash_of_notes())

    def hash_of_notes(self) -> str:
        """Of the fields that `verify` cannot measure again, so that an edit to one shows."""
        return hash_tensors({}, [self.class_names, self.copied_rows, self.dependence])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"details": {}, **state})  # a pickle of format 1 has none

    def __str__(self) -> str:
        return wording.text(self)

    def guarantee(self) -> str:
        """What is promised, in plain words."""
        return Kind.of(self.method).guarantee(self)

    def assumptions(self) -> list[str]:
        """What the theorem needs, and no program can check."""
        return wording.assumptions(self)

    def declarations(self) -> list[str]:
        """What rests on the user's word."""
        return wording.declarations(self)

    def cautions(self) -> list[str]:
        """What a reader of the bound alone would miss, such as a class that is given up."""
        return wording.cautions(self)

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
        return _from_record(record, record["format_version"], f"the certificate {path}")


def _is_a(value: object, annotation: Any) -> bool:
    """For a value from JSON, which has lists for tuples and may write 1.0 as 1."""
    if typing.get_origin(annotation) is tuple:
        item = typing.get_args(annotation)[0]
        return isinstance(value, list) and all(_is_a(each, item) for each in value)
    if typing.get_origin(annotation) is dict:
        return isinstance(value, dict)
    return isinstance(value, int | float if annotation is float else annotation)


def _from_record(
    record: Mapping[str, Any], version: int, name: str = "the certificate"
) -> Certificate:
    annotations = {each.name: each.type for each in fields(Certificate)}
    values: dict[str, Any] = {}
    for key in _REQUIRED[version]:
        if key not in record or not _is_a(record[key], annotations[key]):
            raise ValueError(f"{name} has no valid {key}")
        values[key] = tuple(record[key]) if isinstance(record[key], list) else record[key]
    return Certificate(**values)


SingleNet.read_certificate = _from_record
