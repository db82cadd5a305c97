"""Checks that a network's prior and its frozen tensors have not changed."""
