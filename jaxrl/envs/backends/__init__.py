"""The simulators behind `Pool`: EnvPool, Gymnasium and JAX."""
