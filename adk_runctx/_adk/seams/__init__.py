"""Every use of a private name of ADK's, so that an upgrade has one folder to check."""
