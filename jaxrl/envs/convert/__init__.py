"""Converts between an environment's observations, actions and masks, and an agent's arrays."""
