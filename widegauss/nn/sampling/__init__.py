"""Draws of the real network, with weights of their own for every example."""
