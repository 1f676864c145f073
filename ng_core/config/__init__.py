"""From YAML files and overrides to validated servers. `load.load_config` is the way in."""
