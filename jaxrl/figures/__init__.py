"""Draws arrays with Matplotlib. Nothing here knows of runs or agents."""
