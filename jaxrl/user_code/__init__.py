"""Code and values that a user names: when they may be imported, and how they are stored."""
