"""The ng_* commands: launcher, head server and collector."""

import atexit
import gc

# Imports and parsed JSON make few cycles, yet at the default threshold the garbage collector keeps scanning them, and
# it scans everything again at exit. This comes before any other import, in commands and in servers alike.
gc.set_threshold(20_000, 10, 10)
atexit.register(gc.freeze)
