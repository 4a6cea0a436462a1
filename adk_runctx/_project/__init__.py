"""Reads and checks the files that a user gives to the command."""
