"""What lets someone else repeat a run: its provenance, a copy of the user's files, and a config that runs them."""
