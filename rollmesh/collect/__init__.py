"""`ng_collect_rollouts`: a dataset in, scored rollouts out."""
