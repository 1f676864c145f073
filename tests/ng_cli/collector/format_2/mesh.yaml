model: {responses_api_models: {mock_model: {replies: [Hello]}}}
env: {resources_servers: {sample: {entrypoint: env.py}}}
agent: {responses_api_agents: {simple_agent: {model_server: model, resources_server: env}}}
