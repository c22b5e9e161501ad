"""The workspace, its queue, and the supervisor of each run."""
