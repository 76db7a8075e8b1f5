"""Neural networks, from raw observations to heads."""
