# Staging with a second process for the maths servers, and more patience with crashes.
# Add +default_host=0.0.0.0 to serve other machines, which then need the mesh token.
config_paths: [staging.yaml]
math:
  replicas: 2
math_agent:
  replicas: 2
max_restarts: 20
