"""One run of the model on means and variances, and backward passes through its graph."""
