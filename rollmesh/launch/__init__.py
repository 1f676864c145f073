"""Start servers as processes on this machine, and keep them running."""
