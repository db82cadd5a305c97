"""From an ordinary module to a stochastic network that is the same function."""
