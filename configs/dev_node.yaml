# A sandbox server for other machines. They set DEV_NODE_URL, and DEV_NODE_TOKEN to this machine's mesh token.
config_paths: [resources_servers/sandbox/configs/sandbox.yaml]
sandbox:
  host: 0.0.0.0
  port: 8080
