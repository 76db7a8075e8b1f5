"""Environments that jaxrl builds or adapts itself."""
