"""jaxrl tune: a search for the flags with which an experiment scores best."""
