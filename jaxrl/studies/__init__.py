"""Many runs: sweeps, their status, and the statistics that compare them."""
