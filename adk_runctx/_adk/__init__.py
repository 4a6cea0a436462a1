"""Adapts ADK's models, optimizers and evaluation to the layers below."""
