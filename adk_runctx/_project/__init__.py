"""Reads and checks a user's files. `loading` and `files` can be imported without ADK."""

import logging

input_log = logging.getLogger("adk_runctx.project")
"""For input that may be a mistake, and may be fine."""
