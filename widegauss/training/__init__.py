"""Training a posterior, or the means of a prior."""

from widegauss.training.advice import TrainingWarning
from widegauss.training.augment import Jitter
from widegauss.training.loop import History, fit
from widegauss.training.priors import learn_prior

__all__ = ["History", "Jitter", "TrainingWarning", "fit", "learn_prior"]
