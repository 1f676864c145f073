"""A dataset in, scored rollouts out; and scoring them again, or exporting them."""
