"""Puts the models of agents, tools, judges and advisors on the path of a call."""
