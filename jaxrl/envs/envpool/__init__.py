"""The EnvPool back end."""
