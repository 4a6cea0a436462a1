"""Values, errors, normalization, endings and the ledger. Nothing here waits or does I/O."""
