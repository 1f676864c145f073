# The servers of NeMo Gym's DAPO-Math-17k config, under the same keys. The data is neither shipped nor downloaded:
# pass your copy as +input_jsonl_fpath or +train_fpath. Without one, a collection runs a few example rows.
config_paths: [library_judge_math.yaml]
