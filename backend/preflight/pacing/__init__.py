"""Where a run's time will go: its likely costs, the spacing of evaluations and saves, and batches that starve a GPU."""
