"""Stateless mathematics that agents share."""
