"""What makes a function an op of torch: its schema, fakes, vmap rule, autograd and back end."""
