"""Arithmetic whose fastest form depends on the device. `switch` chooses the form."""
