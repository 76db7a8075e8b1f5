"""Observation and action spaces: their kinds, their shapes, and choices within them."""
