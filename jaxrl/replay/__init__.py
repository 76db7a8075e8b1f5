"""The replay buffer, on the host or on the device."""
