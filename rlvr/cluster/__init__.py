"""Local and SLURM jobs: starting them, finding them, requeueing them, and leaving none of them behind."""
