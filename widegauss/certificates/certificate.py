"""`Certificate`: a record with its text and its file."""

import json
import typing
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from widegauss._migrations import old_files, old_state
from widegauss._utils import files, writing
from widegauss._utils.writing import StrPath
from widegauss.certificates import wording
from widegauss.certificates.kind import Kind
from widegauss.certificates.record import Record
from widegauss.ops.sampling import GENERATOR_VERSION
from widegauss.version import __version__

FORMAT_VERSION = 5
# What a file holds in the fields that its method has no use for.
_NOT_APPLICABLE = {
    "kl": 0.0, "allowance": 0.0, "delta_mc": 0.0, "passes": 0, "draws": 0, "errors": 0,
    "attempts": 1, "seed": None, "replayed": False,
}  # fmt: skip


@dataclass(frozen=True)
class Certificate(Record):
    """With probability `confidence`, the true error, or the mean `loss`, is at most `bound`.

    `method` says which model it is about, and which theorem gives the bound. docs/api.md lists
    the fields.
    """

    @classmethod
    def issue(cls, method: str, **measured: Any) -> "Certificate":
        """From the fields that were asked for or measured. Its kind works out the bounds."""
        versions = {
            "widegauss": __version__,
            "torch": str(torch.__version__),
            "generator": str(GENERATOR_VERSION),
        }
        derived = Kind.of(method).in_units(SimpleNamespace(**measured))
        measured.pop("by_class", None)
        cert = cls(**{**_NOT_APPLICABLE, **measured, **derived}, method=method, versions=versions)
        return replace(cert, notes_hash=cert.hash_of_notes())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(old_state.of_certificate(state))

    def __str__(self) -> str:
        return wording.text(self)

    def guarantee(self) -> str:
        """What is promised, in plain words."""
        return wording.guarantee(self)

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
        """Writes it to the JSON file `path`, atomically."""
        writing.write_atomically(path, self.to_json())

    @classmethod
    def load(cls, path: StrPath) -> "Certificate":
        """Reads the file. Only `verify` says whether its contents are true."""
        return cls.from_json(Path(path).read_bytes(), path)

    def to_json(self) -> bytes:
        """The contents of its file."""
        record = {
            "format": "widegauss.certificate",
            "format_version": FORMAT_VERSION,
            **asdict(self),
        }
        return (json.dumps(record, indent=2, allow_nan=False) + "\n").encode()

    @classmethod
    def from_json(cls, content: bytes, origin: StrPath) -> "Certificate":
        """The inverse of `to_json`, for any released format. An error names `origin`."""
        try:
            record = json.loads(content)
        except ValueError as error:
            raise ValueError(f"{origin} is cut off, or is not a certificate: {error}") from None
        if not isinstance(record, dict) or record.get("format") != "widegauss.certificate":
            raise ValueError(f"{origin} is not a widegauss certificate")
        files.check_version(origin, record.get("format_version"), FORMAT_VERSION)
        return cls.from_dict(record, record["format_version"], f"the certificate {origin}")

    @classmethod
    def from_dict(
        cls, record: Mapping[str, Any], version: int, name: str = "the certificate"
    ) -> "Certificate":
        """From the JSON of that format version. An error calls it `name`.

        Format 5 takes new fields: one that a file lacks gets its default.
        """
        names = {each.name for each in fields(cls)}
        # A field that this release does not know may change what the bound is about.
        if version >= 5 and (later := set(record) - names - {"format", "format_version"}):
            raise ValueError(
                f"{name} has the field {min(later)!r}, which widegauss {__version__} does not "
                "know: a later release may read it"
            )
        values, required = dict[str, Any](), old_files.fields_of_format(version)
        for each in fields(cls):
            key, annotation = each.name, each.type
            if key not in required and (version < 5 or key not in record):
                continue
            if key not in record or not _is_a(record[key], annotation):
                raise ValueError(f"{name} has no valid {key}")
            values[key] = tuple(record[key]) if isinstance(record[key], list) else record[key]
        return cls(**values)


def _is_a(value: object, annotation: Any) -> bool:
    """For a value from JSON, which has lists for tuples and may write 1.0 as 1."""
    if typing.get_origin(annotation) is tuple:
        item = typing.get_args(annotation)[0]
        return isinstance(value, list) and all(_is_a(each, item) for each in value)
    if typing.get_origin(annotation) is dict:
        return isinstance(value, dict)
    return isinstance(value, int | float if annotation is float else annotation)
