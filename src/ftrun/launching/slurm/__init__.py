"""Submitting to Slurm, and running in its jobs."""
