"""A window in which a policy or a person plays."""
