"""The parts of `adk_runctx.redis`."""
