"""From an ordinary module to a stochastic network that is the same function."""

from widegauss.apps.conversion.stochastic import stochastic

__all__ = ["stochastic"]
