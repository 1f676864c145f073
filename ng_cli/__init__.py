"""The ng_* commands: launcher, head server and collector."""
