"""Replay memory on the host: one ring of rows, and priorities over it."""
