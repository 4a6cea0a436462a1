"""ADK's optimizers, under a run context."""

from typing import Literal

OptimizerName = Literal["gepa-prompt", "gepa-root", "simple"]
"""Defined here and not in `table`, so that the command can list them without importing ADK."""
