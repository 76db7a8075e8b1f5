"""This process and its machine: CPUs, memory, the console, signals and JAX's settings."""
