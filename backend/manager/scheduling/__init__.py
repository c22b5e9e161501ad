"""Who gets which device: the queue, leases, the launcher and Slurm."""
