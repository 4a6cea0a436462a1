"""Runs a batch case by case."""
