"""The ng_* commands, the terminal and the viewer."""

from rollmesh.tuning import relax_gc

# This comes before any other import of a command.
relax_gc()
