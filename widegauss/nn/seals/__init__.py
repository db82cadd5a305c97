"""Checks that a prior, a frozen tensor or a certified function has not changed."""
