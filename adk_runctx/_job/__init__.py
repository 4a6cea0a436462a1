"""`Job` and `Comparison`. Start with their `run` methods, and then `session`."""
