"""The code that hosts an `Environment`: its sessions, its tools and its way to a sandbox."""
