"""EnvPool, Gymnasium and JAX environments behind one interface."""
