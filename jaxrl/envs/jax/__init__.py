"""The back end for environments that are written in JAX."""
