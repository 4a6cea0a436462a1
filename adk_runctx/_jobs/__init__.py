"""`Job`: its cases, folder, receipt, journal, estimate and progress."""
