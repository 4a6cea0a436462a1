"""ADK's optimizers under a run context, and the means to govern any other."""
