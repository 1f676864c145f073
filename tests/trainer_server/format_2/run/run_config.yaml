model:
  responses_api_models:
    transformers_model:
      model_name: guesser
      max_new_tokens: 3
env:
  resources_servers:
    colours:
      entrypoint: env.py:Say
agent:
  responses_api_agents:
    simple_agent:
      model_server: model
      resources_server: env
      datasets:
      - type: train
        jsonl_fpath: train.jsonl
      - type: validation
        jsonl_fpath: validation.jsonl
      max_steps: 2
trainer:
  trainer_server:
    policy_trainer:
      model_server: model
      learning_rate: 0.002
      groups_per_step: 2
      validate_every: null
      max_steps: 2
      save_episodes: 1
      validation_limit: 2
      output_dir: run
      sources:
        agent:
          agent: agent
output_dir: run
