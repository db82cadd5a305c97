"""Training a posterior, or the means of a prior."""

from widegauss.training.batches import Jitter
from widegauss.training.checkpoint import History
from widegauss.training.loop import TrainingWarning, fit
from widegauss.training.priors import learn_prior

__all__ = ["History", "Jitter", "TrainingWarning", "fit", "learn_prior"]
