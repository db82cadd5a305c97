"""The user's model as a pure function of its tensors, and draws of its noise."""
