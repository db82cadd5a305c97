"""Labelled examples: reading them, splitting them at random, and which of them a prior saw."""
