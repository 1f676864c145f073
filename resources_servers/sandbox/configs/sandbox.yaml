# Docker or bubblewrap on this machine, for every environment that runs the model's code.
sandbox:
  resources_servers:
    sandbox: {}
