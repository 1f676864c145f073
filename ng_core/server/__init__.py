"""What every server process is made of. Only `app` and `listen` import the web framework."""
