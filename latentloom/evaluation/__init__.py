"""Scores and the report for a run that has already been trained."""
