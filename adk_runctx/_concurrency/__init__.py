"""Scopes, threads and the path of a model call. Nothing here imports ADK."""
