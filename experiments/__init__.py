"""One file per experiment: a tuned config and one call."""
