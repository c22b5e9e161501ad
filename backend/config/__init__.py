"""The schema of a run's config, and loading it with every error at once."""
