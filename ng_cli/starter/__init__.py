"""`ng_init`, and the files that it writes."""
