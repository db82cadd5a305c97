"""Plumbing that knows nothing of networks."""
