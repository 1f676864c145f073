"""Saved runs, as export, re-scoring and the viewer read them."""
