"""Rigorous bounds on a network's true error."""

from widegauss.certificates.certificate import Certificate
from widegauss.certificates.certify import (
    Single,
    certify,
    certify_held_out,
    certify_single,
    certify_threshold,
    evaluate,
)
from widegauss.certificates.record import VerificationError
from widegauss.certificates.redrawing import RedrawWarning
from widegauss.certificates.verify import verify

__all__ = [
    "Certificate",
    "RedrawWarning",
    "Single",
    "VerificationError",
    "certify",
    "certify_held_out",
    "certify_single",
    "certify_threshold",
    "evaluate",
    "verify",
]
