"""Training a posterior."""

from widegauss.training.augment import Jitter
from widegauss.training.loop import History, fit

__all__ = ["History", "Jitter", "fit"]
