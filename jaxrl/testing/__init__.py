"""Probe environments and the contract that every agent passes."""
