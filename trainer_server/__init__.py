"""The trainer server. Start at `loop.py`."""
