"""Routes the calls of agents, tools, judges and advisors through `_calls`, which counts them."""
