"""Values, errors and counters. Nothing here waits, and nothing here imports ADK."""
