"""Scoring candidates with ADK's evaluation."""
