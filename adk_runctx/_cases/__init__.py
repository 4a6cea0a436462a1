"""From a user's files to an agent, its cases and its metrics.

`loading` leads through the steps. The first of them read and check the files, and do not import
ADK: `files`, `set_files`, `tables`, `rows` and `split`.
"""

import logging

input_log = logging.getLogger("adk_runctx.project")
"""Warnings about input that is allowed but may be a mistake."""
