"""The path that every model call takes. Start with `call`. Nothing here imports ADK."""
