"""The package's logger."""

import logging

logger = logging.getLogger("adk_runctx")
