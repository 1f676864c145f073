"""The embedded engine. `embedded.py` is the way in, and `scheduler.py` decides what each step does."""
