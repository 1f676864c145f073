# The embedded model on terminal tasks. Name a folder of them with +input_jsonl_fpath.
config_paths: [base/models/policy.yaml, resources_servers/terminal_bench/configs/terminal_bench.yaml]
