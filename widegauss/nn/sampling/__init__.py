"""Draws of the real network, which certificates count the errors of."""
