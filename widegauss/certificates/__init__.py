"""Rigorous bounds on a network's true error."""

from widegauss.audit import DependenceWarning
from widegauss.certificates.certificate import Certificate
from widegauss.certificates.certify import certify, evaluate
from widegauss.certificates.kind import VerificationError
from widegauss.certificates.redrawing import RedrawWarning
from widegauss.certificates.sample import DeclaredRowsWarning
from widegauss.certificates.single import Single, certify_held_out, certify_single
from widegauss.certificates.verify import verify
from widegauss.data.repeats import RepeatsWarning

__all__ = [
    "Certificate",
    "DeclaredRowsWarning",
    "DependenceWarning",
    "RedrawWarning",
    "RepeatsWarning",
    "Single",
    "VerificationError",
    "certify",
    "certify_held_out",
    "certify_single",
    "evaluate",
    "verify",
]
