cafe:
  resources_servers:
    example_simulated_user:
      # The policy plays the customer too, without being trained on that. Name another model server to change this.
      user_model_server: policy_model
cafe_agent:
  responses_api_agents:
    simple_agent:
      model_server: policy_model
      resources_server: cafe
      max_steps: 10
