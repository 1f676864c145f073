"""Start each of NeMo Gym's servers from its own config, and replay the rollouts that it ships."""
