"""Reads and checks a user's files. `loading` and `files` can be imported without ADK."""

import logging

input_log = logging.getLogger("adk_runctx.project")
"""Warnings about input that is allowed but may be a mistake."""
