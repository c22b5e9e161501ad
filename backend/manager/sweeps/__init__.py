"""Sweeps: a run for each combination of some keys' values, ranked by their best checkpoints."""
