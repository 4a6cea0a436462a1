"""The one path of a model call. Start with `call`. Nothing here imports ADK."""
