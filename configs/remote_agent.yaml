# The far side of train_solver_judge.yaml: two agent processes, on ports 5100 and 5101, and their verifier.
# Each call brings its model's URL. To serve other machines, add +solver_judge.host=0.0.0.0.
countdown:
  resources_servers:
    countdown: {}
solver_judge:
  responses_api_agents:
    solver_judge:
      model_server: null
      resources_server: countdown
      port: 5100
      replicas: 2
head_server:
  port: 5099
