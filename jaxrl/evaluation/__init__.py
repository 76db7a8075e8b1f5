"""Scores and videos of a saved run."""
