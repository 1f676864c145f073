"""A sweep: one training run or collection for each combination of some settings."""
