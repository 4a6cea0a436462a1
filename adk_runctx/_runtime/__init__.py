"""A run in an event loop: its context, supervisor and threads, and what its tasks inherit."""
