"""The Gymnasium back end."""
