"""The actor and the one training loop."""
