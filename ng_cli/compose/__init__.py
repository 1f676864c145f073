"""`ng_compose`: a config as a Compose file, with one container for each server."""
