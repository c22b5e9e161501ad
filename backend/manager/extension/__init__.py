"""Training on from a run that has ended, as a new run."""
