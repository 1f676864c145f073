"""Read NeMo Gym's own config files, from the package that `nemo_gym_python` has installed."""
