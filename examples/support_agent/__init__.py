"""A support agent that needs a better prompt, and a file of cases for it."""

from . import agent as agent
