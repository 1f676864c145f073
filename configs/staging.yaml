# Several environments on one shared model.
config_paths: [dev.yaml, base/servers/weather.yaml, base/servers/counter.yaml]
