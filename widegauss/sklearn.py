"""A scikit-learn classifier that comes with a certificate."""

from widegauss.apps.sklearn import CertifiedClassifier

__all__ = ["CertifiedClassifier"]
