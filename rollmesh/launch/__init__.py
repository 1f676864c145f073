"""Start servers as processes, on this machine or under Ray, keep them running, and say where they are."""
