"""Applications of the core. Each is imported on first use."""
