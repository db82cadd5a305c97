"""From an ordinary module to a stochastic network that is the same function."""

from widegauss.nn.conversion.stochastic import stochastic

__all__ = ["stochastic"]
