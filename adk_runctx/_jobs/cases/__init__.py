"""Runs a batch case by case, and keeps each candidate's scores."""
