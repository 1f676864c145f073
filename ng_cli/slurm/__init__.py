"""`ng_slurm`: the batch script, and what runs in the job and on each of its nodes."""
