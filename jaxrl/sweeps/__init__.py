"""Many runs, trained here or on SLURM, and their status."""
