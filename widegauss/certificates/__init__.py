"""Rigorous bounds on a network's true error."""

from widegauss.certificates.certificate import Certificate
from widegauss.certificates.certify import RedrawWarning, certify, evaluate
from widegauss.certificates.verify import VerificationError, verify

__all__ = ["Certificate", "RedrawWarning", "VerificationError", "certify", "evaluate", "verify"]
