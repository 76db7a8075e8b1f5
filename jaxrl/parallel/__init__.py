"""Where a run computes: devices, hosts, threads, and several seeds at once."""
