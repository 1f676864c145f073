"""A task's Compose file: reading it, keeping it from the host, and running it many times at once."""
