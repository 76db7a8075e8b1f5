"""What agents learn from again and again: a replay buffer, and data sets that fill one."""
