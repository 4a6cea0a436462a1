"""A job's record of scores, and all that follows from it. Nothing here does I/O or needs ADK."""
