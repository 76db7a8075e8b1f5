"""EnvPool and Gymnasium behind one interface."""
